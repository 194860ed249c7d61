# The usual forum remedy for model.half(): model.float() before the optimizer's step, and model.half() after it.
_target_: amp_recipes.recipes.float_step.FloatStep
