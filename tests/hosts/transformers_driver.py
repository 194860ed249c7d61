"""transformers' Trainer, with `attach` or without."""

import math
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainerState, TrainingArguments

from tests.hosts.accelerate_driver import force_fp16, fresh_state
from tests.hosts.attached import Attached
from tests.hosts.hugging_face import ON_CPU


class Model(nn.Module):
    """It computes its own loss, as the Trainer expects."""

    def __init__(self, net, loss):
        super().__init__()
        self.net, self._loss = net, loss

    def forward(self, batch):
        return {"loss": self._loss(self.net, batch)} if self.training else {"logits": self.net(batch[0])}


class Transformers(Attached):
    prefix = "net."
    first_input = "inputs['batch'][0]"

    def train(self, batches, *, resume_from=None, save_to=None):
        done = TrainerState.load_from_json(resume_from / "trainer_state.json").global_step if resume_from else 0
        last = done + math.ceil(len(batches) / self.accumulate)
        self.optimizer = self.make_optimizer(self.net.to(self.weight_dtype).parameters())
        saving = {"save_strategy": "steps" if save_to else "no", "save_steps": last}
        optimizers = (self.optimizer, self.scheduler and self.scheduler(self.optimizer))
        with self._trainer(batches, optimizers, max_steps=last, **saving) as trainer:
            trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
            for group in () if self.scheduler else self.optimizer.param_groups:
                del group["initial_lr"]  # of the constant schedule, since a Trainer must have one
            if self.precision == "16-mixed":
                self.final_scale = trainer.accelerator.scaler.get_scale()
            if save_to:
                shutil.copytree(Path(trainer.args.output_dir, f"checkpoint-{last}"), save_to, dirs_exist_ok=True)
        return self

    def evaluate(self, batches):
        self.net.to(self.weight_dtype)
        with self._trainer(batches, (None, None)) as trainer:
            return list(torch.from_numpy(trainer.predict(batches).predictions).chunk(len(batches)))

    @contextmanager
    def _trainer(self, batches, optimizers, **settings):
        with fresh_state(), tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                use_cpu=ON_CPU,
                dataloader_pin_memory=False,
                fp16=self.precision == "16-mixed",
                bf16=self.precision == "bf16-mixed",
                per_device_train_batch_size=1,  # each item of the data is a whole batch
                per_device_eval_batch_size=1,
                train_sampling_strategy="sequential",
                ignore_data_skip=True,
                remove_unused_columns=False,
                gradient_accumulation_steps=self.accumulate,
                max_grad_norm=self.clip or 0,
                lr_scheduler_type="constant",
                logging_nan_inf_filter=False,  # it reads from the device, and the tests count reads
                seed=0,
                disable_tqdm=True,
                **settings,
            )
            trainer = Trainer(
                Model(self.net, self.loss),
                arguments,
                lambda items: {"batch": self.in_weight_dtype(items[0])},
                batches,
                optimizers=optimizers,
            )
            trainer.remove_callback(PrinterCallback)
            if arguments.fp16:
                force_fp16(trainer.accelerator, self.own_scaler())
            with self.attached(trainer):
                yield trainer
