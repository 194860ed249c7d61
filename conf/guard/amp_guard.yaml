# All four callbacks in one. It takes their options, from the files below.
defaults:
  - fp32_fallback
  - loss_scaling

_target_: amp_recipes.AmpGuard
master_weights: auto
