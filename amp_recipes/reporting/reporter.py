"""Hands each record to every output, and keeps an output's failure away from the run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from amp_recipes.numerics.incident import AuditReport, Incident, Status
from amp_recipes.reporting.console import Console
from amp_recipes.reporting.incident_log import IncidentLog
from amp_recipes.reporting.saved_batches import SavedBatches
from amp_recipes.reporting.scalars import Row, Scalars, audit_scalars, is_own_row
from amp_recipes.reporting.tensorboard import Dashboard


class Reporter:
    """The console, the loggers and the files of one ``fit``, ``validate``, ``test`` or ``predict``.

    Build it on every rank, since finding the log directory is a collective. After that no method communicates or
    raises: an output that fails is named once, and the others go on. Only global rank zero writes,
    except that each rank saves its own batches.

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
        self._batch_notes: dict[Incident, str] = {}
        self._scalars = Scalars()

        self._given_up: list[Logger] = []
        self._dashboards: dict[int, Dashboard] = {}  # by the id of their logger
        if self._writes:
            self._to_loggers(self._open_dashboard)

    def status(self, step: int, status: Status) -> None:
        """Log the totals. This runs in healthy steps, so it does not flush."""
        if not self._writes:
            return
        self._log_rows(self._scalars.rows(step, status))
        self._to_dashboards(lambda dashboard: dashboard.pins(step, status))

    def incident(self, incident: Incident, status: Status) -> None:
        """Write the incident everywhere and flush, since the run may end with it."""
        if self._writes:
            with suppress(Exception):  # a broken console leaves nowhere to say so
                self._console.incident(incident)
            with self._surviving(self._log.path):
                self._log.append(incident)
            self._to_dashboards(lambda dashboard: dashboard.incident(incident, number=status.nonfinite_events))
            self.status(incident.step, status)
            self._flush()
        if note := self._batch_notes.pop(incident, None):
            self.say(note)

    def save_batch(self, incident: Incident, batch: Any) -> None:
        """Keep the batch beside the incident log, while the limit allows."""
        with self._surviving("the failed batch"):
            if note := self._batches.save(incident, batch):
                self._batch_notes[incident] = note  # it reads best under the incident's message

    def audit(self, step: int, report: AuditReport) -> None:
        """Log an audit's figures, and warn of the modules that are newly near the limit."""
        if not self._writes:
            return
        with suppress(Exception):
            self._console.audit(step, report)
        if scalars := audit_scalars(report):
            self._log_rows([(step, scalars)])
        self._to_dashboards(lambda dashboard: dashboard.headroom(step, report))

    def close(self) -> None:
        """Sum up what the console held back, and flush. A second call adds nothing."""
        if not self._writes:
            return
        with suppress(Exception):
            self._console.summarise(self._log.path if self._log.path not in self._failed else None)
        if rows := self._scalars.last_rows():
            self._log_rows(rows)
        self._flush()

    def _open_dashboard(self, logger: Logger) -> None:
        if isinstance(logger, TensorBoardLogger):
            self._dashboards[id(logger)] = Dashboard(logger.experiment)

    def _log_rows(self, rows: list[Row]) -> None:
        def write(logger: Logger) -> None:
            for step, scalars in rows:
                logger.log_metrics(dict(scalars), step=step)  # a copy, as some loggers add to it

        self._to_loggers(write)

    def _flush(self) -> None:
        self._to_loggers(lambda logger: logger.save())

    def _to_dashboards(self, draw: Callable[[Dashboard], None]) -> None:
        self._to_loggers(lambda logger: draw(self._dashboards[id(logger)]) if id(logger) in self._dashboards else None)

    def _to_loggers(self, write: Callable[[Logger], None]) -> None:
        for logger in self._trainer.loggers:
            if logger in self._given_up:
                continue
            with self._surviving(f"to {type(logger).__name__}"):
                try:
                    write(logger)
                except Exception as error:
                    if isinstance(error.__cause__ or error, OSError):
                        self._take_back(logger)
                    raise

    def _take_back(self, logger: Logger) -> None:
        """Clear a logger of records that the disk refused, or Lightning's own next flush would raise for them."""
        if isinstance(logger, CSVLogger):
            unwritten = logger.experiment.metrics
            unwritten[:] = [row for row in unwritten if not is_own_row(row)]
        elif isinstance(logger, TensorBoardLogger):
            # Its writing thread is dead for good. This is the state that close() leaves, were it not to raise.
            self._given_up.append(logger)
            logger.experiment.file_writer = logger.experiment.all_writers = None

    def say(self, text: str) -> None:
        with suppress(Exception):
            self._console.say(text)

    @contextmanager
    def _surviving(self, output: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if output not in self._failed:
                self._failed.add(output)
                reason = error.__cause__ or error  # TensorBoardLogger wraps it in one that blames the value
                self.say(
                    f"amp-recipes could not write {output}: {type(reason).__name__}: {reason}\n"
                    "  The run goes on, still guarded, and guard.incidents is complete. This is said only once."
                )
