"""A training step under automatic optimization: one micro-batch."""

from __future__ import annotations

import math
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from typing_extensions import override

from amp_recipes.guard.step import Abandon
from amp_recipes.integrations.lightning.private import ClosureParts, is_accumulating, result_without_graph
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.integrations.lightning.training_step import TrainingStep
from amp_recipes.numerics.diagnosis.inspection import Inspection
from amp_recipes.numerics.diagnosis.outcome import Outcome, Trial
from amp_recipes.numerics.torch_private import write_count


class AutomaticStep(TrainingStep):
    """The gradients carry the loss scale until the update, as they do without the guard.

    Attributes:
        result: What Lightning's closure would have returned.
    """

    def __init__(self, run: Run, closure: ClosureParts) -> None:
        self._accumulating = is_accumulating(run.trainer)
        super().__init__(run, closure.arguments, averages=not self._accumulating)
        self._closure = closure
        self._marked_at = self.loss_scale()
        self._settled = False
        self._writes: int | None = None
        self.replays_exactly = not run.ddp.compresses
        self.result: Any = None
        if closure.zero_grad is None:
            self.gradients.mark()

    @override
    def run_for_real(self) -> None:
        self.result = self._closure.forward()
        loss = self.result.closure_loss
        if loss is None:
            self._closure.warn_of_no_loss()
        if self._closure.zero_grad is not None:
            self._closure.zero_grad()
            self.gradients.mark()
            self._marked_at = self.loss_scale()
        if loss is not None and self._closure.backward is not None:
            self._closure.backward(loss)
            return self._warn_if_scaled_gradients_changed()
        self.check_loss(loss)
        if not self.failed:
            self._settle()

    @override
    def execute(self, trial: Trial, inspection: Inspection) -> None:
        with self.trying(trial, inspection):
            loss = self._closure.forward().closure_loss
            if trial.backward and loss is not None and self._closure.backward is not None:
                self._closure.backward(loss)
            else:
                inspection.forward([] if loss is None else [loss])

    @override
    def scale_of_gradients(self, trial: Trial) -> float:
        return self.loss_scale(trial.scale)

    @override
    def can_recover(self) -> bool:
        return not self._settled and super().can_recover()

    @override
    def before_backward(self, scale: float) -> None:
        self.gradients.before_backward(reduced=self.averages)

    @override
    def after_backward(self, scale: float) -> None:
        if self.trial is not None:
            return
        if self.failed:
            raise Abandon  # the hooks that follow must not see these gradients
        self.gradients.release(self.gradients.weights)
        self.gradients.after_backward(widen=self._accumulating)
        if self.run.updates.hooked and self.scale is not None and self.scale.scaler is None:
            self._writes = write_count(self.gradients.present())
        self._settle()

    @override
    def outcome(self) -> Outcome:
        """The failed attempt's graph is freed first; callbacks still get its loss if the batch is skipped."""
        loss = None if self.result is None else self.result.loss
        extra = {} if self.result is None else self.result.extra
        extra = apply_to_collection(extra, Tensor, Tensor.detach, allow_frozen=True)
        self.result = result_without_graph(torch.tensor(math.nan) if loss is None else loss, extra)
        return super().outcome()

    @override
    def roll_back(self, scale: float | None = None) -> None:
        super().roll_back()
        self.gradients.restore(self.loss_scale(scale) / self._marked_at)

    def _warn_if_scaled_gradients_changed(self) -> None:
        """Lightning gives fp16 weights no loss scale, so a hook that was written for them expects none."""
        if self._writes is not None and self._writes != write_count(self.gradients.present()):
            rank_zero_warn(
                "on_after_backward changed gradients that carry the guard's loss scale, so a threshold there is off by "
                "that factor. Move the code to on_before_optimizer_step, where the gradients are unscaled."
            )

    def _settle(self) -> None:
        self._settled = True
        self.send_logs()
