"""Report to a Trainer's loggers and its log directory."""

import os
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from typing_extensions import override

from amp_recipes.integrations.lightning.package import class_of
from amp_recipes.reporting.outputs import Output
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.reporting.scalars import is_own_row


class TrainerReporter(Reporter):
    """Build it on every rank, since finding the log directory is a collective."""

    def __init__(self, trainer: Trainer, *, save_batches: int = 0) -> None:
        directory = trainer.default_root_dir
        error = None
        try:
            directory = str(trainer.log_dir or directory)  # a logger that keeps nothing on disk has none
        except Exception as caught:
            error = caught
        outputs = [_LoggerOutput(logger) for logger in trainer.loggers]
        super().__init__(
            directory,
            outputs,
            rank=trainer.global_rank,
            ranks=trainer.world_size,
            save_batches=save_batches,
            # No file for each call of predict, and none in the working directory of a Trainer without a logger.
            only_incidents=trainer.state.fn != "fit" or os.path.abspath(directory) == os.getcwd(),
        )
        if error is not None:
            self.complain("to the log directory", error)


class _LoggerOutput(Output):
    def __init__(self, logger: Logger) -> None:
        self._logger: Any = logger
        self.name = type(logger).__name__

    @override
    def open(self) -> None:
        if class_of(self._logger, "loggers.TensorBoardLogger"):
            self.show_dashboard(self._logger.experiment)

    @override
    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._logger.log_metrics(dict(scalars), step=step)  # a copy, as some loggers add to it

    @override
    def flush(self) -> None:
        self._logger.save()

    @override
    def after_disk_error(self) -> None:
        """Clear the logger of records that the disk refused, or Lightning's own next flush would raise for them."""
        if class_of(self._logger, "loggers.CSVLogger"):
            unwritten = self._logger.experiment.metrics
            unwritten[:] = [row for row in unwritten if not is_own_row(row)]
        super().after_disk_error()
