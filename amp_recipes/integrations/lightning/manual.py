"""A training step under manual optimization, with any number of backward passes and updates in it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.guard.step import Step
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.integrations.lightning.package import class_of
from amp_recipes.integrations.lightning.private import manual_step_count
from amp_recipes.integrations.lightning.training import TrainingWork
from amp_recipes.numerics import finite
from amp_recipes.numerics.gradients import parameters_of


class ManualWork(TrainingWork):
    """A failed attempt runs on to its end, with its remaining updates left out.

    An update cannot be undone. If one was applied, a replay runs on the new weights and passes over that update, so
    no optimizer steps twice for a batch. Between ``manual_backward`` and the update the gradients are unscaled, so
    that clipping by hand means what it says.
    """

    unscales_gradients = True

    def __init__(
        self, trainer: Trainer, logs: HeldLogs, method: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]
    ) -> None:
        super().__init__(trainer, logs, arguments)
        self._method, self._arguments = method, arguments
        self.spared = [*self.spared, *self.weights]
        self.output: Any = {"loss": torch.tensor(math.nan)}
        self._applied: Counter[int] = Counter()  # updates, by the id of their optimizer
        self._requested: Counter[int] = Counter()
        self._left_out_an_update = self._salvaging = False
        self._count = self._count_after = manual_step_count(trainer).state_dict()
        self._trainable = [weight.requires_grad for weight in self.weights]  # toggle_optimizer changes them

    def is_due(self, step: Step, optimizer: Optimizer) -> bool:
        """Whether this attempt may count, and the next update of ``optimizer`` was not applied in an earlier one."""
        may_count = step.trial is None and not step.current.failed
        return may_count and self._requested[id(optimizer)] >= self._applied[id(optimizer)]

    def may_update(self, step: Step, optimizer: Optimizer) -> bool:
        due = self.is_due(step, optimizer)
        self._requested[id(optimizer)] += 1
        if not due or (self._salvaging and not _has_gradients(step, optimizer)):
            return False
        self._applied[id(optimizer)] += 1
        step.has_updated, step.replays_exactly = True, False
        step.gradients.release(parameters_of([optimizer]))
        return True

    @override
    def run(self, step: Step) -> None:
        self.logs.hold()
        if not step.recovering:
            step.mark_gradients()
        output = self._method(self._arguments)
        if step.trial is not None or self._salvaging:
            return step.check_loss([])
        self.output = {key: value.detach() if isinstance(value, Tensor) else value for key, value in output.items()}
        self._count_after = manual_step_count(self.trainer).state_dict()
        self._left_out_an_update = self._requested != self._applied
        step.check_loss([])
        if not step.current.failed:
            self.output = output
            self.send_logs(step)

    @override
    def backward(self, step: Step, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = super().backward(step, original, loss, *args, **kwargs)
        step.current.recoverable = True  # the other ranks will wait in a further check
        return result

    @override
    def run_backward(self, step: Step, loss: Tensor, backward: Callable[[], None]) -> None:
        with step.backward_pass(loss):
            backward()
            # With a static graph, Lightning would average the first gradients later, when they may have become fp32.
            if ddp := class_of(self.trainer.strategy, "strategies.DDPStrategy"):
                ddp.post_backward(self.trainer.strategy, loss)

    @override
    def restore(self, step: Step) -> None:
        super().restore(step)
        self._requested.clear()
        manual_step_count(self.trainer).load_state_dict(self._count)
        for weight, trainable in zip(self.weights, self._trainable, strict=True):
            weight.requires_grad_(trainable)
        if step.abandoned:
            with suppress(ValueError):  # left running if the exception came from an optimizer's closure
                self.trainer.profiler.stop("optimizer_step")  # type: ignore[attr-defined]

    @override
    def salvage(self, step: Step) -> bool:
        """With accumulation by hand, the skipped batch may be the one that steps for all the others.

        Only the step knows whether the gradients so far are a sum or are stale, so it runs once more, adding nothing.
        """
        if not self._left_out_an_update or step.abandoned or not any(step.ranks.gather(bool(step.gradients.present()))):
            return False
        self._salvaging, applied = True, self._applied.total()
        if (error := step.attempt().error) is not None:
            raise error
        step.snapshot.restore()
        self._count_after = manual_step_count(self.trainer).state_dict()
        return self._applied.total() > applied

    def count_as_skipped(self) -> None:
        """``global_step`` advances, as after a step that a scaler skips."""
        manual_step_count(self.trainer).load_state_dict(self._count_after)


def _has_gradients(step: Step, optimizer: Optimizer) -> bool:
    gradients = [weight.grad for weight in parameters_of([optimizer]) if weight.grad is not None]
    return any(step.ranks.gather(any(finite.peak(gradient) > 0 for gradient in gradients)))
