"""What automatic and manual optimization have in common: the batch, the logs and the backward pass."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from amp_recipes.engine import checks
from amp_recipes.engine.missing_loss import MissingLoss
from amp_recipes.engine.step import Step, Work
from amp_recipes.integrations.lightning.batch_iterator import Batches
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.snapshot.gradients import parameters_of


class TrainingWork(Work):
    """The strategy's ``backward`` and the plugin's come to :meth:`backward` and :meth:`differentiate`."""

    def __init__(self, trainer: Trainer, logs: HeldLogs, arguments: dict[str, Any]) -> None:
        self.trainer = trainer
        self.logs = logs
        name, argument = next(iter(arguments.items()))
        self._batches = Batches(argument, trainer.strategy.root_device)
        arguments[name] = self._batches.argument
        self.inputs = self._batches.inputs
        self.spared = self._batches.spared
        self.weights = parameters_of(trainer.optimizers)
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
        if step.trial is None and step.loss_scale is not None and step.loss_scale.scaler is None:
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
