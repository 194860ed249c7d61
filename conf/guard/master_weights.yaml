# fp32 master weights for a model held in fp16 or bf16.
_target_: amp_recipes.MasterWeights
