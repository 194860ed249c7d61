"""A training step under manual optimization, with any number of backward passes and updates in it."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.distributed.ranks import warn
from amp_recipes.engine import checks
from amp_recipes.engine.checks import ScaledLosses
from amp_recipes.engine.step import Step
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.integrations.lightning.package import class_of
from amp_recipes.integrations.lightning.private import manual_step_count
from amp_recipes.integrations.lightning.work import TrainingWork
from amp_recipes.numerics import finite
from amp_recipes.precision.masters.optimizer_state import optimizers_among, with_held
from amp_recipes.snapshot.gradients import multiply_gradients, parameters_of
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.torch_hooks.private_autograd import BackwardCall


class _Pass(Enum):
    """The kinds of backward pass. A scaler looks at the gradients of the scaled ones for itself."""

    CHECKED = auto()
    LOCAL = auto()  # on one of several ranks, outside `manual_backward`
    LOCAL_SCALED = auto()
    RETURNED = auto()  # by `autograd.grad`
    RETURNED_SCALED = auto()


class ManualWork(TrainingWork):
    """A failed attempt runs on to its end, with its remaining updates left out.

    An update cannot be undone. If one was applied, a replay runs on the new weights and passes over that update, so
    no optimizer steps twice for a batch. Between ``manual_backward`` and the update the gradients are unscaled, so
    that clipping by hand means what it says. The same holds after a backward pass that the step starts by itself.

    Attributes:
        optimizers: The Trainer's, those that the model holds, and those inside either.
        scaled: What the step itself has scaled in this run.
    """

    unscales_gradients = True

    def __init__(
        self, trainer: Trainer, logs: HeldLogs, method: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]
    ) -> None:
        super().__init__(trainer, logs, arguments)
        self._method = method
        self._arguments = arguments
        self.optimizers = _optimizers_of(trainer)
        self.weights = parameters_of(self.optimizers)
        self.scaled = ScaledLosses()
        self._in_manual_backward = False
        self._passes: set[_Pass] = set()  # in this run
        self.spared = [*self.spared, *self.weights]
        self.output: Any = {"loss": torch.tensor(math.nan)}
        self._applied: Counter[int] = Counter()  # updates, by the id of their optimizer
        self._requested: Counter[int] = Counter()
        self._left_out_an_update = False
        self._salvaging = False
        self._count = manual_step_count(trainer).state_dict()
        self._count_after = self._count
        self._trainable = [weight.requires_grad for weight in self.weights]  # toggle_optimizer changes them

    @property
    def keeps_scale(self) -> bool:
        """Whether the step has set its gradients by hand, from ``autograd.grad`` of a scaled loss."""
        return self._passes - {_Pass.RETURNED} == {_Pass.RETURNED_SCALED}

    def is_due(self, step: Step, optimizer: Optimizer) -> bool:
        """Whether this attempt may count, and the next update of ``optimizer`` was not applied in an earlier one."""
        return step.may_count and self._requested[id(optimizer)] >= self._applied[id(optimizer)]

    def may_update(self, step: Step, optimizer: Optimizer) -> bool:
        set_by_hand = self._passes == {_Pass.RETURNED}
        if set_by_hand and step.ranks.size == 1:
            checks.check_gradients(step)
        due = self.is_due(step, optimizer)
        self._requested[id(optimizer)] += 1
        if not due or (self._salvaging and not _has_gradients(step, optimizer)):
            return False
        self._applied[id(optimizer)] += 1
        unchecked = _Pass.LOCAL in self._passes or (set_by_hand and step.ranks.size > 1)
        if unchecked and _would_apply_nan(optimizer):
            warn("An update was left out, since a backward pass outside manual_backward gave non-finite gradients.")
            return False
        step.note_update(parameters_of([optimizer]))
        return True

    @override
    def run(self, step: Step) -> None:
        self.logs.hold()
        if not step.recovering:
            step.mark_gradients()
        self._passes = set()
        try:
            with (
                private_autograd.intercepting_backward(partial(_on_backward, self, step)),
                self.missing_loss.watching(),
            ):
                output = self._method(self._arguments)
        finally:
            self.scaled = ScaledLosses()
        if self._salvaging:
            return checks.check_loss(step, [])
        if step.trial is not None:
            return self._check_end(step)
        self.output = {key: value.detach() if isinstance(value, Tensor) else value for key, value in output.items()}
        self._count_after = manual_step_count(self.trainer).state_dict()
        self._left_out_an_update = self._requested != self._applied
        self._check_end(step)
        if not step.failed:
            self.output = output
            self.send_logs(step)

    @override
    def backward(self, step: Step, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._passes.add(_Pass.CHECKED)
        self._in_manual_backward = True
        try:
            return super().backward(step, original, loss, *args, **kwargs)
        finally:
            self._in_manual_backward = False

    @override
    def run_backward(self, step: Step, loss: Tensor, backward: Callable[[], None]) -> None:
        with checks.backward_pass(step, loss):
            backward()
            # With a static graph, Lightning would average the first gradients later, when they may have become fp32.
            if ddp := class_of(self.trainer.strategy, "strategies.DDPStrategy"):
                ddp.post_backward(self.trainer.strategy, loss)

    def on_backward(self, step: Step, call: BackwardCall) -> Any:
        """Check a pass that does not come through ``manual_backward``. It gets no loss scale that it did not bring."""
        if self._in_manual_backward or private_autograd.running_node() is not None:
            return call.run()
        is_scaled = self.scaled.are_behind(call)
        if not call.accumulates:
            self._passes.add(_Pass.RETURNED_SCALED if is_scaled else _Pass.RETURNED)
            return call.run()
        if step.ranks.size > 1:
            self._passes.add(_Pass.LOCAL_SCALED if is_scaled else _Pass.LOCAL)
            return self._run_on_this_rank(step, call, step.scale if is_scaled else 1.0)
        self._passes.add(_Pass.CHECKED)
        if is_scaled:
            self.scaled.check(step, call.roots)
        else:
            checks.check_loss(step, call.roots)
        with checks.backward_pass(step, *call.roots, scaled=is_scaled):
            return call.run()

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
        self._salvaging = True
        applied = self._applied.total()
        if (error := step.attempt().error) is not None:
            if step.ranks.size > 1:  # the others wait in a check
                raise error
            return False  # the step cannot do with gradients of zero
        step.snapshot.restore()
        self._count_after = manual_step_count(self.trainer).state_dict()
        return self._applied.total() > applied

    def count_as_skipped(self) -> None:
        """``global_step`` advances, as after a step that a scaler skips."""
        manual_step_count(self.trainer).load_state_dict(self._count_after)

    def _check_end(self, step: Step) -> None:
        if _Pass.CHECKED in self._passes:
            checks.check_loss(step, [])
        else:
            self.missing_loss.check(step, has_trained=bool(self._passes or self._requested))

    def _run_on_this_rank(self, step: Step, call: BackwardCall, scale: float) -> Any:
        """DDP does not see such a pass, so the other ranks need not make it, and a shared check could hang."""
        gradients = step.gradients
        with step.unobserved():
            gradients.before_backward(factor=scale)
        result = call.run()
        with step.unobserved():
            gradients.after_backward(widen=scale != 1.0)
            multiply_gradients(gradients.weights, 1 / scale)
        return result


_on_backward = torch.compiler.disable(ManualWork.on_backward)  # the step may be compiled


def _optimizers_of(trainer: Trainer) -> list[Optimizer]:
    outer = [*trainer.optimizers, *optimizers_among(vars(trainer.lightning_module).values())]
    found = dict.fromkeys(each for optimizer in outer for each in with_held(optimizer))
    return [optimizer for optimizer in found if not class_of(optimizer, "core.optimizer.LightningOptimizer")]


def _would_apply_nan(optimizer: Optimizer) -> bool:
    return not all(weight.grad is None or finite.is_finite(weight.grad) for weight in parameters_of([optimizer]))


def _has_gradients(step: Step, optimizer: Optimizer) -> bool:
    gradients = [weight.grad for weight in parameters_of([optimizer]) if weight.grad is not None]
    return any(step.ranks.gather(any(finite.peak(gradient) > 0 for gradient in gradients)))
