"""A training step under automatic optimization: one micro-batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from typing_extensions import override

from amp_recipes.engine import checks
from amp_recipes.engine.step import Abandon, Step
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.integrations.lightning.private import ClosureParts, is_accumulating, result_without_graph
from amp_recipes.integrations.lightning.work import TrainingWork
from amp_recipes.numerics.nested import map_tensors
from amp_recipes.torch_hooks.private_tensors import write_count


class AutomaticWork(TrainingWork):
    """The gradients carry the loss scale until the update, as they do without the guard.

    Attributes:
        result: What Lightning's closure would have returned.
    """

    may_run_alone = True

    def __init__(self, trainer: Trainer, logs: HeldLogs, closure: ClosureParts, *, has_backward_hook: bool) -> None:
        super().__init__(trainer, logs, closure.arguments)
        self._closure = closure
        self._has_backward_hook = has_backward_hook
        self.syncs_gradients = not is_accumulating(trainer)
        self.loss_factor = trainer.accumulate_grad_batches
        self._writes: int | None = None
        self.result: Any = None

    @override
    def run(self, step: Step) -> None:
        closure = self._closure
        self.logs.hold()
        if step.trial is None and closure.zero_grad is None and not step.recovering:
            step.mark_gradients()
        with self.missing_loss.watching():
            result = closure.forward()
        loss = result.closure_loss
        if step.trial is not None:
            if loss is None:
                return self.missing_loss.check(step)
            if step.trial.backward and closure.backward is not None:
                return closure.backward(loss)
            return checks.check_loss(step, [loss])
        self.result = result
        if loss is None:
            self.missing_loss.check(step)
            if step.failed:
                return
            closure.warn_of_no_loss()
        if closure.zero_grad is not None:
            closure.zero_grad()
            step.mark_gradients()
        if loss is not None and closure.backward is not None:
            closure.backward(loss)
            return self._warn_if_scaled_gradients_changed(step)
        if loss is not None:
            checks.check_loss(step, [loss])
        if not step.failed:
            step.commit()
            self.send_logs(step)

    @override
    def run_backward(self, step: Step, loss: Tensor, backward: Callable[[], None]) -> None:
        with checks.backward_pass(step, loss, last=True, widen=not self.syncs_gradients):
            backward()
        if step.trial is not None:
            return
        if step.failed:
            raise Abandon  # the hooks that follow must not see these gradients
        if self._has_backward_hook and step.loss_scale is not None and step.loss_scale.scaler is None:
            self._writes = write_count(step.gradients.present())
        with step.unobserved():
            self.send_logs(step)

    @override
    def restore(self, step: Step) -> None:
        """The failed attempt's graph is freed; callbacks still get its loss if the batch is skipped."""
        super().restore(step)
        loss = None if self.result is None else self.result.loss
        extra = {} if self.result is None else map_tensors(self.result.extra, Tensor.detach)
        self.result = result_without_graph(torch.tensor(math.nan) if loss is None else loss, extra)

    def _warn_if_scaled_gradients_changed(self, step: Step) -> None:
        """Lightning gives fp16 weights no loss scale, so a hook that was written for them expects none."""
        if self._writes is not None and self._writes != write_count(step.gradients.present()):
            rank_zero_warn(
                "on_after_backward changed gradients that carry the guard's loss scale, so a threshold there is off by "
                "that factor. Move the code to on_before_optimizer_step, where the gradients are unscaled."
            )
