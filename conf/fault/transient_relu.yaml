# Simulated: now and then a ReLU turns one finite value into NaN, and is fine on a second try.
_target_: amp_recipes.recipes.faults.SimulatedTransientRelu
modules: ["detector.backbone.[259]", detector.backbone.12]  # the ReLUs of VGG16's first two blocks; null: all
rate: 0.05
seed: ${seed}
