"""Hands each record to every output, and keeps an output's failure away from the run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from amp_recipes.callbacks.reporting.console import Console
from amp_recipes.callbacks.reporting.incident_log import IncidentLog
from amp_recipes.callbacks.reporting.saved_batches import SavedBatches
from amp_recipes.callbacks.reporting.scalars import Row, Scalars, audit_scalars
from amp_recipes.callbacks.reporting.tensorboard import Dashboard
from amp_recipes.numerics.incident import AuditReport, Incident, Status


class Reporter:
    """The console, the loggers and the files of one ``fit``, ``validate``, ``test`` or ``predict``.

    Build it on every rank, since finding the log directory is a collective. After that no method communicates or
    raises: an output that fails is named once, and tried again with the next record. Only global rank zero
    writes, except that each rank saves its own batches.

    Args:
        trainer: Gives the loggers and the log directory.
        save_batches: How many failed batches of this rank the log directory may hold.
    """

    def __init__(self, trainer: Trainer, *, save_batches: int = 0) -> None:
        self._trainer = trainer
        self._writes = trainer.is_global_zero
        self._console = Console(name_ranks=trainer.world_size > 1)
        self._failed: set[str] = set()

        directory = trainer.default_root_dir
        with self._surviving("to the log directory"):
            directory = str(trainer.log_dir or directory)  # a logger that keeps nothing on disk has none
        self._log = IncidentLog(directory)
        self._batches = SavedBatches(directory, rank=trainer.global_rank, limit=save_batches)
        self._batch_note: tuple[Incident, str] | None = None
        self._scalars = Scalars()

        self._dashboards: list[Dashboard] = []
        for logger in trainer.loggers:
            if self._writes and isinstance(logger, TensorBoardLogger):
                with self._surviving("to TensorBoardLogger"):
                    self._dashboards.append(Dashboard(logger.experiment))

    def status(self, step: int, status: Status) -> None:
        """Log the totals. This runs in healthy steps, so it does not flush."""
        if not self._writes:
            return
        self._log_rows(self._scalars.rows(step, status))
        for dashboard in self._dashboards:
            with self._surviving("to TensorBoardLogger"):
                dashboard.pins(step, status)

    def incident(self, incident: Incident, status: Status) -> None:
        """Write the incident everywhere and flush, since the run may end with it."""
        if self._writes:
            with suppress(Exception):  # a broken console leaves nowhere to say so
                self._console.incident(incident)
            with self._surviving(self._log.path):
                self._log.append(incident)
            for dashboard in self._dashboards:
                with self._surviving("to TensorBoardLogger"):
                    dashboard.incident(incident, number=status.nonfinite_events)
            self.status(incident.step, status)
            self._flush()
        if self._batch_note and self._batch_note[0] == incident:
            self._say(self._batch_note[1])
            self._batch_note = None

    def save_batch(self, incident: Incident, batch: Any) -> None:
        """Keep the batch beside the incident log, while the limit allows."""
        with self._surviving("the failed batch"):
            if note := self._batches.save(incident, batch):
                self._batch_note = (incident, note)  # it reads best under the incident's message

    def audit(self, step: int, report: AuditReport) -> None:
        """Log an audit's figures, and warn of the modules that are newly near the limit."""
        if not self._writes:
            return
        with suppress(Exception):
            self._console.audit(step, report)
        if scalars := audit_scalars(report):
            self._log_rows([(step, scalars)])
        for dashboard in self._dashboards:
            with self._surviving("to TensorBoardLogger"):
                dashboard.headroom(step, report)

    def close(self) -> None:
        """Sum up what the console held back, and flush. A second call adds nothing."""
        if not self._writes:
            return
        with suppress(Exception):
            self._console.summarise(self._log.path if self._log.path not in self._failed else None)
        if rows := self._scalars.last_rows():
            self._log_rows(rows)
        self._flush()

    def _log_rows(self, rows: list[Row]) -> None:
        for logger in self._trainer.loggers:
            with self._surviving(f"to {type(logger).__name__}"):
                for step, scalars in rows:
                    logger.log_metrics(dict(scalars), step=step)  # a copy, as some loggers add to it

    def _flush(self) -> None:
        for logger in self._trainer.loggers:
            with self._surviving(f"to {type(logger).__name__}"):
                logger.save()

    def _say(self, text: str) -> None:
        with suppress(Exception):
            self._console.say(text)

    @contextmanager
    def _surviving(self, output: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if output not in self._failed:
                self._failed.add(output)
                self._say(
                    f"amp-recipes could not write {output}: {type(error).__name__}: {error}\n"
                    "  The run goes on, still guarded, and guard.incidents is complete. This is said only once."
                )
