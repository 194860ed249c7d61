"""The way of a served model: `cure` one copy, save its pins, and load them into another."""

import copy

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from typing_extensions import override

from amp_recipes.inference.cure import cure
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.precision.pins.saving import load_pins, save_pins
from amp_recipes.recipes.errors import RecipeError, inform


class CuredCopy(Callback):
    """For a module with a ``net`` that has ``generate``. The validation itself runs with the loaded pins alone."""

    def __init__(self) -> None:
        self.fp32_modules: dict[str, str] = {}

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        served = getattr(pl_module, "net", None)
        if not isinstance(served, nn.Module) or not hasattr(served, "generate"):
            raise RecipeError("guard=cure is for a model whose `net` has `generate`, as in +recipe=t5_inference")
        model = copy.deepcopy(served)
        with trainer.precision_plugin.val_step_context():
            for inputs, _ in trainer.val_dataloaders or ():
                cure(model.generate, **inputs.to(pl_module.device))  # type: ignore[arg-type]
        if pins_of(model):
            file = save_pins(model, trainer.default_root_dir)
            load_pins(served, trainer.default_root_dir)
            inform("The pins were saved to %s, and loaded into a model that was never cured.", file)
        self.fp32_modules = dict(pins_of(served))
