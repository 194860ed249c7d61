"""A training step under manual optimization, with any number of backward passes and updates in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.integrations.lightning.private import manual_step_count
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.integrations.lightning.training_step import TrainingStep
from amp_recipes.numerics import finite
from amp_recipes.numerics.diagnosis.inspection import Inspection
from amp_recipes.numerics.diagnosis.outcome import Trial
from amp_recipes.numerics.gradients import multiply_gradients, parameters_of


class ManualStep(TrainingStep):
    """A failed attempt runs on to its end, with its remaining updates left out.

    An update cannot be undone. If one has landed, a replay runs on the new weights and passes over that update, so
    no optimizer steps twice for a batch. Between ``manual_backward`` and the update the gradients are unscaled, so
    that clipping by hand means what it says.
    """

    def __init__(self, run: Run, method: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> None:
        super().__init__(run, arguments, averages=True, updates=True)
        self._method, self._arguments = method, arguments
        self.output: Any = {"loss": torch.tensor(math.nan)}
        self.landed: Counter[int] = Counter()  # updates, by the id of their optimizer
        self._requested: Counter[int] = Counter()
        self._left_out_an_update = False
        self.replays_exactly = not run.ddp.compresses
        self.gradients.mark()
        trainer = run.trainer
        self._count = self._count_after = manual_step_count(trainer).state_dict()
        self._trainable = [weight.requires_grad for weight in self.gradients.weights]  # toggle_optimizer changes them

    def is_due(self, optimizer: Optimizer) -> bool:
        """Whether this attempt may count, and the next update of ``optimizer`` has not landed in an earlier one."""
        return self.trial is None and not self.failed and self._requested[id(optimizer)] >= self.landed[id(optimizer)]

    def may_update(self, optimizer: Optimizer) -> bool:
        due = self.is_due(optimizer)
        self._requested[id(optimizer)] += 1
        if not due:
            return False
        if len(self.skipping) == self.ranks.size and not self._has_gradients(optimizer):
            return False
        self.landed[id(optimizer)] += 1
        self.has_updated, self.replays_exactly = True, False
        self.gradients.release(parameters_of([optimizer]))
        return True

    @override
    def run_for_real(self) -> None:
        output = self._method(self._arguments)
        self.output = {key: value.detach() if isinstance(value, Tensor) else value for key, value in output.items()}
        self._count_after = manual_step_count(self.run.trainer).state_dict()
        self._left_out_an_update = self._requested != self.landed
        self.check_loss(None)
        if not self.failed:
            self.output = output
            self.send_logs()

    @override
    def execute(self, trial: Trial, inspection: Inspection) -> None:
        with self.trying(trial, inspection):
            self._method(self._arguments)
            inspection.forward([])

    @override
    def differentiate(self, original: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        def averaging(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            original(loss, *args, **kwargs)
            self.run.ddp.finish_backward(loss)

        super().differentiate(averaging, loss, *args, **kwargs)

    @override
    def before_backward(self, scale: float) -> None:
        self.gradients.before_backward(factor=scale, reduced=self.averages)

    @override
    def after_backward(self, scale: float) -> None:
        self.gradients.after_backward(widen=scale != 1.0)
        multiply_gradients(self.gradients.weights, 1 / scale)

    @override
    def give_up(self) -> None:
        if self._left_out_an_update and self._update_from_earlier_batches():
            return
        super().give_up()
        manual_step_count(self.run.trainer).load_state_dict(self._count_after)  # as after a step that a scaler skips

    @override
    def roll_back(self, scale: float | None = None) -> None:
        super().roll_back()
        self.gradients.restore()
        self._requested.clear()
        manual_step_count(self.run.trainer).load_state_dict(self._count)
        for weight, trainable in zip(self.gradients.weights, self._trainable, strict=True):
            weight.requires_grad_(trainable)
        if self.abandoned:
            with suppress(ValueError):  # left running if the exception came from an optimizer's closure
                self.run.trainer.profiler.stop("optimizer_step")  # type: ignore[attr-defined]

    def _update_from_earlier_batches(self) -> bool:
        """With accumulation by hand, the skipped batch may be the one that steps for all the others.

        Only the step knows whether the gradients so far are a sum or are stale, so it runs once more, adding nothing.
        """
        self.roll_back()
        if not self.run.policy.replay or self.abandoned or not any(self.ranks.gather(bool(self.gradients.present()))):
            return False
        landed, self.inspection, self.failed = self.landed.total(), self.inspect(), False
        self.run.logs.hold()
        try:
            self._method(self._arguments)
        finally:
            self.run.logs.drop()
        self.snapshot.restore()
        return self.landed.total() > landed

    def _has_gradients(self, optimizer: Optimizer) -> bool:
        gradients = [weight.grad for weight in parameters_of([optimizer]) if weight.grad is not None]
        return any(self.ranks.gather(any(finite.peak(gradient) > 0 for gradient in gradients)))
