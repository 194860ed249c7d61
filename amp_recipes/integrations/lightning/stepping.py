"""Put each of Lightning's steps, backward passes and updates under the guard."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.guard.recovery import Recovery
from amp_recipes.integrations.lightning import private as lightning_private
from amp_recipes.integrations.lightning.automatic import AutomaticStep
from amp_recipes.integrations.lightning.evaluation_step import EvaluationStep
from amp_recipes.integrations.lightning.manual import ManualStep
from amp_recipes.integrations.lightning.private import ClosureParts
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.integrations.lightning.training_step import TrainingStep
from amp_recipes.numerics.device_asserts import keeping_first_error
from amp_recipes.numerics.gradients import Gradients, multiply_gradients, parameters_of
from amp_recipes.numerics.patching import patch


class Stepping:
    """Each method stands in for the one of Lightning's that it gets as ``original``."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._automatic = run.trainer.lightning_module.automatic_optimization
        self._step: TrainingStep | None = None

    def install(self, stack: ExitStack, *, training: bool) -> None:
        trainer = self._run.trainer
        for name in ("validation_step", "test_step", "predict_step"):
            patch(stack, trainer.strategy, name, self._evaluation_step)
        if training:
            lightning_private.guard_closures(stack, trainer, self._automatic_step)
            lightning_private.guard_manual_steps(stack, trainer, self._manual_step)
            lightning_private.guard_schedulers(stack, trainer, self._update_schedulers)
            patch(stack, trainer.strategy, "training_step", self._forward)
            patch(stack, trainer.strategy, "backward", self._backward)
            patch(stack, trainer.precision_plugin, "backward", self._differentiate)
            patch(stack, trainer.precision_plugin, "optimizer_step", self._optimizer_step)

    @keeping_first_error
    def _evaluation_step(self, original: Callable[..., Any], *arguments: Any) -> Any:
        self._run.updates.check.force()
        step = EvaluationStep(self._run, original, arguments)
        try:
            if not step.attempt():
                Recovery(step).see_through()
        finally:
            self._run.logs.drop()
            step.snapshot.release()
        return step.output

    def _automatic_step(self, closure: ClosureParts) -> Any:
        run = self._run
        self._begin_batch()
        step = AutomaticStep(run, closure)
        counted = self._train(step)
        run.updates.counted = counted or (run.updates.counted and closure.zero_grad is None)
        if counted and not step.skipping:
            run.record.trend.note(step.loss * run.trainer.accumulate_grad_batches / run.ranks.size)
        return step.result

    def _manual_step(self, original: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
        self._begin_batch()
        step = ManualStep(self._run, original, arguments)
        self._train(step)
        return step.output

    def _begin_batch(self) -> None:
        run = self._run
        if not run.has_trained:
            run.has_trained = True
            run.updates.check.before_training()
            if run.precision.scale is not None:
                run.journal.begin_scale(run.precision.scale)  # Lightning restores a scaler after the strategy is set up
        run.journal.begin_step()

    @keeping_first_error
    def _train(self, step: TrainingStep) -> bool:
        run, self._step = self._run, step
        try:
            counted = step.attempt() or Recovery(step).see_through()
        except BaseException:
            run.logs.drop()
            raise
        finally:
            self._step = None
            step.snapshot.release()
        if run.until_audit is not None:
            run.until_audit -= 1
        if counted and run.record.skipped_in_a_row:
            run.record.skipped_in_a_row = {r: n for r, n in run.record.skipped_in_a_row.items() if r in step.skipping}
        if step.recovering:
            if not counted:
                lightning_private.forget_step_values(run.trainer)
            run.logs.screen_batch_end()
            if run.ddp.worn_out:
                run.ddp.rebuild()
        return counted

    def _forward(self, original: Callable[..., Any], *arguments: Any) -> Any:
        return original(*self._run.precision.step_arguments(arguments))

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if self._step is None else self._step.backward(original, *args, **kwargs)

    def _differentiate(self, original: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._step is not None:
            return self._step.differentiate(original, loss, *args, **kwargs)
        # A manual backward pass in some other hook is not guarded, but its gradients must be unscaled like the rest.
        precision = self._run.precision
        scale = precision.scale.value if precision.scale and precision.scale.scaler and not self._automatic else 1.0
        gradients = Gradients(parameters_of(self._run.trainer.optimizers), in_fp32=precision.masters is not None)
        gradients.before_backward(factor=scale, reduced=self._run.ranks.size > 1)
        original(loss, *args, **kwargs)
        gradients.after_backward(widen=True)
        multiply_gradients(gradients.weights, 1 / scale)

    @keeping_first_error
    def _optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """The closure runs first, so that the optimizer is not called at all if nothing counted."""
        step, updates = self._step, self._run.updates
        manual = step if isinstance(step, ManualStep) else None

        def may_update() -> bool:
            return manual.may_update(optimizer) if manual else updates.counted or not self._automatic

        def has_failed() -> bool:
            return manual.failed if manual else self._automatic and not updates.counted

        if updates.keeps_stock_order(optimizer) and (manual is None or manual.is_due(optimizer)):
            return updates.step_in_stock_order(original, optimizer, closure, may_update, has_failed, **kwargs)
        uncall = lightning_private.undoing_calls(closure)
        result = closure()
        updates.skipped = not may_update()
        if updates.skipped:
            return result
        with nullcontext() if step is None else step.inspection.unobserved():
            return updates.step(original, optimizer, closure, result, uncall, **kwargs)

    def _update_schedulers(self, original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not self._run.updates.skipped:
            original(interval, *args, **kwargs)
