"""A validation, test or predict step."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from typing_extensions import override

from amp_recipes.engine.evaluation import Evaluation
from amp_recipes.engine.step import Step
from amp_recipes.integrations.lightning.batch_iterator import Batches
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.run.precision import Precision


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
        self.spared = batches.spared

    @override
    def restore(self, step: Step) -> None:
        self._batches.rewind()
