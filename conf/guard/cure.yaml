_target_: amp_recipes.recipes.cured_copy.CuredCopy
