# One device. Add any other argument of the Trainer with a plus: +trainer.val_check_interval=0.5
accelerator: auto  # a CUDA GPU where there is one, and the CPU otherwise
devices: 1
max_epochs: 1
max_steps: -1
limit_train_batches: null
limit_val_batches: null
check_val_every_n_epoch: 1
accumulate_grad_batches: 1
gradient_clip_val: null
num_sanity_val_steps: 0
log_every_n_steps: 5
enable_progress_bar: true
enable_model_summary: false
