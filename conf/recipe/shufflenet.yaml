# @package _global_
# python train.py +recipe=shufflenet
description: A ShuffleNet's forward pass turns NaN part-way through training (real; one cause that fits the report).
metric: val/mIoU

model:
  _target_: amp_recipes.recipes.models.shufflenet.ShuffleNetSegmenter
  num_classes: null  # null: as many as the data has
  lr: 1e-2

data:
  _target_: amp_recipes.recipes.data.segmentation.SegmentationData
  images: null  # a folder of 8-bit or 16-bit frames; null: digits on photographs
  masks: null  # a folder with a mask of the same name for each frame
  sixteen_bit_from_epoch: 2  # for the sample frames only; null: 8-bit throughout
  image_size: 64
  batch_size: 8
  val_share: 0.2
  num_workers: 0

trainer:
  max_epochs: 6
