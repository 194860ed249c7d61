"""Hand each of Lightning's steps, backward passes and updates to the session."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.engine.session import Session
from amp_recipes.engine.step import Step
from amp_recipes.integrations.lightning import private
from amp_recipes.integrations.lightning.automatic import AutomaticWork
from amp_recipes.integrations.lightning.by_hand import ByHand
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.integrations.lightning.host import TrainerHost
from amp_recipes.integrations.lightning.manual import ManualWork
from amp_recipes.integrations.lightning.optimizer import OptimizerSteps, Route
from amp_recipes.integrations.lightning.work import EvaluationWork, TrainingWork
from amp_recipes.numerics import finite
from amp_recipes.snapshot.gradients import Gradients, multiply_gradients, parameters_of
from amp_recipes.snapshot.zero_gradients import ZeroGradients
from amp_recipes.torch_hooks.device_asserts import keeping_first_error


class Stepping:
    """Each public method stands in for the one of Lightning's that it gets as ``original``."""

    def __init__(self, trainer: Trainer, session: Session, *, host: TrainerHost, patches: ExitStack) -> None:
        self._trainer = trainer
        self._session = session
        self._host = host
        self._patches = patches
        self._automatic = trainer.lightning_module.automatic_optimization
        self._optimizers = OptimizerSteps(trainer, session)
        self._by_hand = None if self._automatic else ByHand(session, self._optimizers, patches)
        self._zeros = ZeroGradients()
        self.logs = HeldLogs(trainer)

    def evaluation_step(self, original: Callable[..., Any], *arguments: Any) -> Any:
        self._session.check_weights()
        self._host.batch_index = next((index for index in arguments[1:2] if isinstance(index, int)), None)
        work = EvaluationWork(self._trainer, self.logs, self._session.precision, original, arguments)
        try:
            self._session.evaluate(work)
            if work.is_void:
                self.logs.send_void()
            else:
                self.logs.send()
        finally:
            self.logs.drop()
        return work.output

    def automatic_step(self, closure: private.ClosureParts) -> Any:
        trainer = self._trainer
        work = AutomaticWork(trainer, self.logs, closure, has_backward_hook=self._optimizers.has_backward_hook)
        step = self._train(work)
        earlier_counted = self._optimizers.counted and closure.zero_grad is None
        if earlier_counted and step.averages and not step.counted:  # each rank may have skipped those by itself
            earlier_counted = any(map(finite.peak, step.gradients.present()))
        self._optimizers.counted = step.counted or earlier_counted
        return work.result

    def manual_step(self, original: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
        work = ManualWork(self._trainer, self.logs, original, arguments)
        if self._by_hand is None:  # a hook has switched to manual optimization
            self._by_hand = ByHand(self._session, self._optimizers, self._patches)
        by_hand = self._by_hand
        with by_hand.stepping(work):
            step = self._train(work)
        if step.abandoned:
            by_hand.end_abandoned_step()
        if not step.counted:
            work.count_as_skipped()
        return work.output

    def training_step(self, original: Callable[..., Any], *arguments: Any) -> Any:
        return original(*self._session.precision.step_arguments(arguments))

    def backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if self._by_hand is None else self._by_hand.manual_backward():
            if (step := self._session.current) is not None and isinstance(step.work, TrainingWork):
                return step.work.backward(step, original, *args, **kwargs)
            return original(*args, **kwargs)

    def differentiate(self, original: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if (step := self._session.current) is not None and isinstance(step.work, TrainingWork):
            return step.work.differentiate(step, original, loss, *args, **kwargs)
        # A manual backward pass in some other hook is not guarded, but its gradients must be unscaled like the rest.
        precision = self._session.precision
        scale = precision.scale.value if precision.scale and precision.scale.scaler and not self._automatic else 1.0
        in_fp32 = self._session.updates.accumulation.sums_in_fp32
        gradients = Gradients(parameters_of(self._trainer.optimizers), in_fp32=in_fp32)
        gradients.before_backward(factor=scale, reduced=self._trainer.world_size > 1)
        original(loss, *args, **kwargs)
        gradients.after_backward(widen=True)
        multiply_gradients(gradients.weights, 1 / scale)

    @keeping_first_error
    def optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        return self._optimizers.update(original, optimizer, closure, Route.PLUGIN, **kwargs)

    def update_schedulers(self, original: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step" or not self._optimizers.skipped:
            original(interval, *args, **kwargs)

    def _train(self, work: TrainingWork) -> Step:
        self._host.batch_index = self._trainer.fit_loop.epoch_loop.batch_idx
        self.logs.begin_step()
        self._zeros.take_back()
        try:
            step = self._session.train(work)
        except BaseException:
            self.logs.drop()
            raise
        if step.is_alone and step.is_dropped:
            self.logs.send_after_lone_skip()
        if step.is_dropped and not step.gradients.present():  # so no update follows, but the user's hooks do
            self._zeros.give(step.gradients.weights)
        if step.recovering:
            if not step.counted or (step.is_alone and step.is_dropped):
                private.forget_step_values(self._trainer)
            self.logs.screen_batch_end()
        return step
