# All four callbacks in one. It takes the options of those that it lists here.
defaults:
  - fp32_fallback
  - loss_scaling

_target_: amp_recipes.AmpGuard
master_weights: true
