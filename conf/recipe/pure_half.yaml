# @package _global_
# python train.py +recipe=pure_half
description: After model.half(), the first batch is fine and every later one is NaN (real).
metric: val/mse
precision: 16-true  # Lightning's way to call model.half(), and to cast each batch

model:
  _target_: amp_recipes.recipes.models.pure_half.MlpRegressor
  image_size: ${data.image_size}
  lr: 1e-3
  weight_decay: 1e-4

data:
  _target_: amp_recipes.recipes.data.labelled.LabelledData
  images: null  # a folder with a subfolder for each value to predict; null: digits
  numeric_labels: true
  image_size: 70
  batch_size: 36
  val_share: 0.2
  num_workers: 0

trainer:
  max_epochs: 10

variants:
  float_step:
    guard: {_target_: amp_recipes.recipes.float_step.FloatStep}
