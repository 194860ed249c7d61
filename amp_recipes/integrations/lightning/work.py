"""The work of an evaluation step, and what those of automatic and manual optimization have in common."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from amp_recipes.engine import checks
from amp_recipes.engine.evaluation import Evaluation
from amp_recipes.engine.missing_loss import MissingLoss
from amp_recipes.engine.step import Step, Work
from amp_recipes.integrations.lightning.deepspeed import zero_engine_of
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.integrations.lightning.private import is_batch_iterator
from amp_recipes.run.precision import Precision
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.snapshot.iterators import RewindableIterator


class BatchIterator(RewindableIterator):
    """In a replay it also tells the progress that it told the first time.

    Attributes:
        batches: Those that the step has taken so far, without their indices.
    """

    def __init__(self, source: Any, device: torch.device) -> None:
        super().__init__(source, device)
        self._progress = [(source.done, source.fetched)]
        self.batches: list[Any] = []

    @property
    def done(self) -> bool:
        return self.source.done if self.position == len(self.items) else self._progress[self.position][0]

    @property
    def fetched(self) -> int:
        return self._progress[self.position][1]

    @override
    def __next__(self) -> Any:
        item = super().__next__()
        if self.position > len(self.batches):
            self.batches.append(item[0])
            self._progress.append((self.source.done, self.source.fetched))
        return item


class Batches:
    """A step's first argument, which is its batch or an iterator over batches, in the terms of :class:`Work`."""

    def __init__(self, argument: Any, device: torch.device) -> None:
        self._iterator = BatchIterator(argument, device) if is_batch_iterator(argument) else None
        self.argument = argument if self._iterator is None else self._iterator
        self.inputs = {"batch": argument if self._iterator is None else self._iterator.batches}
        self.spared: list[Any] = [] if self._iterator is None else [self._iterator.batches]

    def rewind(self) -> None:
        if self._iterator is not None:
            self._iterator.rewind()


class EvaluationWork(Evaluation):
    """What it logs is among its results."""

    def __init__(
        self,
        trainer: Trainer,
        logs: HeldLogs,
        precision: Precision,
        method: Callable[..., Any],
        arguments: tuple[Any, ...],
    ) -> None:
        batches = Batches(arguments[0], trainer.strategy.root_device)
        self._batches = batches

        def call() -> Any:
            logs.hold()
            return method(*precision.step_arguments((batches.argument, *arguments[1:])))

        stage = trainer.state.stage.value if trainer.state.stage else "validate"
        super().__init__(stage, call, batches.inputs, arguments[2:], further_results=logs.values)
        name = {"test": "test_step", "predict": "predict_step"}.get(stage, "validation_step")
        self.function = getattr(trainer.lightning_module, name)
        self.spared = batches.spared

    @override
    def restore(self, step: Step) -> None:
        self._batches.rewind()


class TrainingWork(Work):
    """The strategy's ``backward`` and the plugin's come to :meth:`backward` and :meth:`differentiate`."""

    def __init__(self, trainer: Trainer, logs: HeldLogs, arguments: dict[str, Any]) -> None:
        self.trainer = trainer
        self.logs = logs
        self.function = trainer.lightning_module.training_step
        name, argument = next(iter(arguments.items()))
        self._batches = Batches(argument, trainer.strategy.root_device)
        arguments[name] = self._batches.argument
        self.inputs = self._batches.inputs
        self.spared = self._batches.spared
        engine = zero_engine_of(trainer)  # whose optimizer holds only masters
        self.weights = parameters_of(trainer.optimizers) if engine is None else list(engine.parameters())
        self.missing_loss = MissingLoss()

    @override
    def restore(self, step: Step) -> None:
        self._batches.rewind()

    def backward(self, step: Step, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The strategy's scales the loss and calls the hooks around the pass itself. A trial goes without the hooks."""
        checks.check_loss(step, [loss])
        if step.trial is None:
            return original(loss, *args, **kwargs)
        scaled = loss.float() * step.scale if step.loss_scale else loss
        self.trainer.precision_plugin.backward(scaled, self.trainer.lightning_module, *args, **kwargs)
        return loss.detach()

    def differentiate(self, step: Step, original: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Here the gradients are checked, before any hook can touch them."""
        has_own_scale = step.loss_scale is not None and step.loss_scale.scaler is None
        if step.trial is None and has_own_scale and not step.setup.parallel.holds_gradients:
            loss = loss.float() * step.scale
        self.run_backward(step, loss, lambda: original(loss, *args, **kwargs))

    @abstractmethod
    def run_backward(self, step: Step, loss: Tensor, backward: Callable[[], None]) -> None:
        """Call ``backward`` inside ``checks.backward_pass``."""

    def send_logs(self, step: Step) -> None:
        if step.skipping or step.tolerated:
            self.logs.send_after_failure(step.ranks, step.skipping)
        else:
            self.logs.send()
