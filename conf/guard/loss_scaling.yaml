# Manages the loss scale. null keeps the scaler's own value, or the default.
_target_: amp_recipes.LossScaling
init_scale: null
growth_factor: null
backoff_factor: null
growth_interval: null
max_scale: null
min_scale: null
