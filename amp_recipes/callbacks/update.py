"""The optimizer's step: whether it runs, on which weights, and whether they are finite afterwards."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_recipes.callbacks.journal import Journal
from amp_recipes.callbacks.patching import patch
from amp_recipes.callbacks.precision import RunPrecision
from amp_recipes.callbacks.update_check import UpdateCheck
from amp_recipes.numerics import regions, torch_private
from amp_recipes.numerics.gradients import multiply_gradients, parameters_of
from amp_recipes.numerics.masters import match_optimizer_state


class Updates:
    """Takes the place of the precision plugin's ``optimizer_step``, and calls it once the gradients are known good.

    Attributes:
        counted: In automatic optimization, whether any micro-batch since the last update counted, on any rank.
        skipped: Whether the last update was left out.
    """

    def __init__(self, trainer: Trainer, precision: RunPrecision, journal: Journal) -> None:
        self._precision, self._journal = precision, journal
        self.check = UpdateCheck(trainer, precision, journal)
        self.counted = self.skipped = False
        module = trainer.lightning_module
        self._automatic = module.automatic_optimization
        hooked = any(type(c).on_after_backward is not Callback.on_after_backward for c in trainer.callbacks)  # type: ignore[attr-defined]
        hooked |= type(module).on_after_backward is not LightningModule.on_after_backward
        # Otherwise the user's code may change the gradients after the guard's check, and the scaler must look again.
        self._gradients_stay_finite = self._automatic and not hooked
        self._matched: dict[int, tuple[int, int]] = {}

    def step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], result: Any, **kwargs: Any
    ) -> Any:
        """Update the weights from the gradients that ``closure`` has left. It returned ``result``."""
        scale, unused = self._precision.scale, [result]
        with ExitStack() as stack, ExitStack() as prepared:

            def evaluate() -> Any:
                if unused:
                    return unused.pop()
                prepared.close()  # LBFGS and its like ask again, with new weights
                again = closure()
                self._prepare(prepared, optimizer)
                return again

            if scale is not None and scale.scaler is not None and self._may_skip_reading(scale.scaler, optimizer):
                patch(stack, scale.scaler, "step", lambda _, optimizer, **kwargs: optimizer.step(**kwargs))
            self._prepare(prepared, optimizer)
            output = original(optimizer, closure=evaluate, **kwargs)
        self.check.after_update(optimizer)
        if scale is not None and (result is not None or not self._automatic):
            before = scale.value
            scale.count_update(surely_finite=self._gradients_stay_finite)
            self.skipped = scale.value < before
            self._journal.note_scale(scale)
        return output

    def _prepare(self, stack: ExitStack, optimizer: Optimizer) -> None:
        """Bring the gradients into the form that the plugin expects."""
        masters, pins, scale = self._precision.masters, self._precision.pins, self._precision.scale
        if self._precision.held and self._matched.get(id(optimizer)) != (pins.retyped, len(optimizer.param_groups)):
            self._matched[id(optimizer)] = (pins.retyped, len(optimizer.param_groups))
            match_optimizer_state(optimizer, with_masters=masters is not None)
        if masters is not None:
            stack.enter_context(regions.without_autocast())  # a manual step calls the optimizer inside it
            stack.enter_context(masters.updating(optimizer, pins.tree))
        # Automatic optimization leaves the gradients scaled and manual optimization unscaled; only a scaler unscales.
        if scale is not None and self._automatic == (scale.scaler is None):
            multiply_gradients(parameters_of([optimizer]), 1 / scale.value if self._automatic else scale.value)

    def _may_skip_reading(self, scaler: GradScaler, optimizer: Optimizer) -> bool:
        """``scaler.step`` stalls the device to learn whether the gradients are finite, which the guard knows."""
        plain = type(scaler).step is GradScaler.step and not torch_private.unscales_by_itself(optimizer)
        return plain and self._gradients_stay_finite
