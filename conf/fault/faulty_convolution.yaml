# Simulated, after the reports on GTX 16xx cards: fp16 convolutions give whole channels of NaN at some input shapes.
_target_: amp_recipes.recipes.faults.SimulatedFaultyConvolution
shapes:
  - [124, 3, 32, 32]  # resnet_eval's first convolution
  - [4, 128, 64, 64]  # super_resolution's second
  - [4, 128, 16, 16]  # the same, on the smaller patches that a CPU trains on
channel_share: 0.25
seed: ${seed}
