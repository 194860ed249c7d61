"""The optimizer's step: whether it runs, on which weights, and whether they are finite afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_recipes.guard.journal import Journal
from amp_recipes.guard.precision import RunPrecision
from amp_recipes.guard.update_check import UpdateCheck
from amp_recipes.numerics import torch_private
from amp_recipes.numerics.gradients import multiply_gradients, parameters_of
from amp_recipes.numerics.patching import patch
from amp_recipes.numerics.precision import regions
from amp_recipes.numerics.precision.masters import match_optimizer_state
from amp_recipes.numerics.precision.underflow import UnderflowWatch


class _NoUpdate(BaseException):
    """Leaves an optimizer's ``step`` from inside its closure, with the closure's result."""


def _is_from_torch(optimizer: Optimizer) -> bool:
    """torch's own optimizers, and so their subclasses, call the closure before anything else."""
    kind: type = type(optimizer)
    return _has_base_in_torch(kind)


@functools.cache
def _has_base_in_torch(kind: type) -> bool:
    return any(base is not Optimizer and base.__module__.startswith("torch.") for base in kind.__mro__)


class Updates:
    """Takes the place of the precision plugin's ``optimizer_step``, and calls it once the gradients are known good.

    Attributes:
        counted: In automatic optimization, whether any micro-batch since the last update counted, on any rank.
        skipped: Whether the last update was left out.
        hooked: Whether any ``on_after_backward`` is overridden.
    """

    def __init__(self, trainer: Trainer, precision: RunPrecision, journal: Journal) -> None:
        self._precision, self._journal = precision, journal
        self.check = UpdateCheck(trainer, precision, journal)
        self.underflow = UnderflowWatch(enabled=torch.float16 in precision.dtypes)
        self.counted = self.skipped = False
        module = trainer.lightning_module
        self._automatic = module.automatic_optimization
        self.hooked = any(type(c).on_after_backward is not Callback.on_after_backward for c in trainer.callbacks)  # type: ignore[attr-defined]
        self.hooked |= type(module).on_after_backward is not LightningModule.on_after_backward
        # Otherwise the user's code may change the gradients after the guard's check, and the scaler must look again.
        self._gradients_stay_finite = self._automatic and not self.hooked
        self._under_ddp = isinstance(trainer.strategy, DDPStrategy)
        self._matched: dict[int, tuple[int, int]] = {}

    def keeps_stock_order(self, optimizer: Optimizer) -> bool:
        """Whether ``optimizer`` must call the closure itself: it may move the weights first, as SAM does."""
        return self._precision.scale is None and self._precision.masters is None and not _is_from_torch(optimizer)

    def step_in_stock_order(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        may_update: Callable[[], bool],
        has_failed: Callable[[], bool],
        **kwargs: Any,
    ) -> Any:
        """Leave the optimizer if its closure fails; or, if it has moved the weights already, give it zeros."""
        weights = parameters_of([optimizer])
        untouched, begun = torch_private.write_count(weights), False

        def evaluate() -> Any:
            nonlocal begun
            if not begun and torch_private.write_count(weights) != untouched:
                may_update()
                begun = True
            result = closure()
            if not begun and not may_update():
                raise _NoUpdate(result)
            begun = True
            for weight in weights if has_failed() else ():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            return result

        self.skipped = False
        try:
            self._match_state(optimizer)
            output = original(optimizer, closure=evaluate, **kwargs)
        except _NoUpdate as refusal:
            self.skipped = True
            return refusal.args[0]
        self.check.after_update(optimizer)
        return output

    def step(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        result: Any,
        uncall: Callable[[], None],
        **kwargs: Any,
    ) -> Any:
        """Update the weights from the gradients that ``closure`` has left. It returned ``result``.

        If the optimizer never asks for that result, ``uncall`` lets Lightning raise as it would without the guard.
        """
        scale, unused = self._precision.scale, [result]
        with ExitStack() as prepared:

            def evaluate() -> Any:
                if unused and (untouched is None or untouched == torch_private.write_count(parameters_of([optimizer]))):
                    return unused.pop()
                unused.clear()
                prepared.close()  # LBFGS and its like ask again, with new weights
                again = closure()
                self._prepare(prepared, optimizer)
                return again

            self._prepare(prepared, optimizer)
            untouched = None if _is_from_torch(optimizer) else torch_private.write_count(parameters_of([optimizer]))
            output = original(optimizer, closure=evaluate, **kwargs)
        if unused:
            uncall()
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
        self._match_state(optimizer)
        if masters is not None:
            stack.enter_context(regions.without_autocast())  # a manual step calls the optimizer inside it
            stack.enter_context(masters.updating(optimizer, pins.tree, keep_dtype=self._under_ddp))
        if scale is not None and scale.scaler is not None and self._may_skip_reading(scale.scaler, optimizer):
            patch(stack, scale.scaler, "step", lambda _, optimizer, **kwargs: optimizer.step(**kwargs))
        # Automatic optimization leaves the gradients scaled and manual optimization unscaled; only a scaler unscales.
        if scale is not None and self._automatic == (scale.scaler is None):
            multiply_gradients(parameters_of([optimizer]), 1 / scale.value if self._automatic else scale.value)

    def _match_state(self, optimizer: Optimizer) -> None:
        layout = (self._precision.pins.retyped, len(optimizer.param_groups))
        if self._precision.held and self._matched.get(id(optimizer)) != layout:
            self._matched[id(optimizer)] = layout
            match_optimizer_state(optimizer, with_masters=self._precision.masters is not None)

    def _may_skip_reading(self, scaler: GradScaler, optimizer: Optimizer) -> bool:
        """``scaler.step`` stalls the device to learn whether the gradients are finite, which the guard knows."""
        plain = type(scaler).step is GradScaler.step and not torch_private.unscales_by_itself(optimizer)
        return plain and self._gradients_stay_finite
