"""Hands each record to every output, and keeps an output's failure away from the run."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from amp_recipes.incident import Action, AuditReport, Incident, Status
from amp_recipes.reporting.console import Console
from amp_recipes.reporting.history import MODEL, History
from amp_recipes.reporting.incident_log import IncidentLog, SavedBatches
from amp_recipes.reporting.messages.phrases import as_text, message_of
from amp_recipes.reporting.outputs import Dashboard, Output
from amp_recipes.reporting.scalars import Row, Scalars, audit_scalars
from amp_recipes.reporting.summary import Skips, Usage
from amp_recipes.tracing.origin import Origin

_SAVE_EVERY = 60.0  # seconds; a kill loses at most so much of the history
_HISTORY = "the history of the run"


class Reporter:
    """The console, the charts and the files of one run.

    No method communicates or raises: an output that fails is named once, and the others go on. Only rank zero
    writes, except that each rank saves its own batches.

    Args:
        directory: For ``incidents.jsonl``, the history and the saved batches; None for none of them.
        save_batches: How many failed batches of this rank the directory may hold.
        silent: Whether to write nothing at all.
        only_incidents: Whether the directory is left alone until there is an incident.

    Attributes:
        history: What the report needs beside the incidents.
        usage: For the lines that the summary offers.
        last_check: Called once, before the next summary.
    """

    def __init__(
        self,
        directory: str | None = None,
        outputs: Sequence[Output] = (),
        *,
        rank: int = 0,
        ranks: int = 1,
        save_batches: int = 0,
        silent: bool = False,
        only_incidents: bool = False,
    ) -> None:
        self.history = History(rank=rank, ranks=ranks)
        self._directory = directory
        self._only_incidents = only_incidents
        self._news = 0  # incidents and measured steps so far
        self._save_at = time.monotonic() + _SAVE_EVERY
        self._writes = rank == 0 and not silent
        self.has_charts = bool(outputs)  # on every rank, since they measure together
        self._ranks = ranks
        self._batches_begun = 0  # the totals never count a batch that stops the run
        self._skips_seen = 0
        self._skips_without_total = 0
        self._outputs = list(outputs) if self._writes else []
        self._console = Console(name_ranks=ranks > 1)
        self._failed: set[str] = set()
        self._log = None if directory is None else IncidentLog(directory)
        self._batches = None if directory is None else SavedBatches(directory, rank=rank, limit=save_batches)
        self._batch_notes: dict[Incident, str] = {}
        self._scalars = Scalars()
        self._status = Status()
        self.usage = Usage()
        self.last_check: Callable[[], None] | None = None
        self._to_outputs(lambda output: output.open())

    def add_output(self, output: Output) -> None:
        """Add one that wants no scalars measured for it."""
        if self._writes:
            output.open()
            self._outputs.append(output)

    def setup(self, name: str, model: nn.Module, device: torch.device, dtypes: Collection[str]) -> None:
        if self._writes and self._directory is not None:
            with self.surviving(_HISTORY):
                self.history.note_dtypes(dtypes)
                self.history.note_setup(name, model, device)

    def loss(self, step: int, loss: float) -> None:
        """Take the loss of an update. This runs in every healthy step."""
        self.history.note_loss(step, loss)
        self.history.ended = False
        self.history.error = None
        if time.monotonic() > self._save_at:
            self.draw()
            self.save_history()

    def range(self, step: int, name: str, report: AuditReport, origins: Collection[Origin] = ()) -> None:
        """Take what a traced step of the model ``name`` showed. If it failed, it did so at ``origins``."""
        if self._writes and (self._directory is not None or self._outputs):
            with self.surviving(_HISTORY):
                self.history.note_range(step, name, report, origins)
            self._note_news()

    def draw(self) -> None:
        """Bring the dashboards' maps up to date. It takes a while, so it is not done at every audit."""
        self._to_dashboards(lambda dashboard: dashboard.range_map(self.history))

    def ended_by(self, error: BaseException | None) -> None:
        self.history.error = None if error is None else type(error).__name__

    def save_history(self) -> None:
        self._save_at = time.monotonic() + _SAVE_EVERY
        if self._only_incidents or not self._writes or self._directory is None:
            return
        history = self.history
        skips = self._skips_so_far()
        history.batches = skips.total
        history.skipped_batches = skips.skipped
        history.loss_scale = self._status.loss_scale
        history.fp32_share = self._status.fp32_share
        with self.surviving(_HISTORY):
            history.save(self._directory)

    def status(self, step: int, status: Status) -> None:
        """Log the totals. This runs in healthy steps, so it does not flush."""
        self._status = status
        if self._outputs:
            self.log(self._scalars.rows(step, status))
            self._to_dashboards(lambda dashboard: dashboard.pins(step, status))

    def resume(self, incidents: Sequence[Incident], status: Status) -> None:
        self._status = status
        self._batches_begun = 0
        # A checkpoint of format 1 holds the number of skipped batches, but not that of all batches.
        self._skips_without_total = 0 if status.batches else status.skipped_batches
        self._console.resume(incidents)

    def incident(self, incident: Incident, status: Status) -> None:
        """Write the incident everywhere and flush, since the run may end with it."""
        if self._writes:
            with suppress(Exception):  # a broken console leaves nowhere to say so
                self._console.incident(incident)
            if self._log is not None:
                with self.surviving(self._log.path):
                    self._log.append(incident)
            self._to_dashboards(lambda dashboard: dashboard.incident(incident, number=status.nonfinite_events))
            self.status(incident.step, status)
            self._to_outputs(lambda output: output.flush())
            self._only_incidents = False
            self.history.incidents += 1
            self._note_news(urgent=incident.action in (Action.PINNED, Action.STOPPED, Action.ROLLED_BACK))
        if note := self._batch_notes.pop(incident, None):
            self._say(note)

    def save_batch(self, incident: Incident, batch: Any) -> None:
        """Keep the batch beside the incident log, while the limit allows."""
        with self.surviving("the failed batch"):
            if self._batches is not None and (note := self._batches.save(incident, batch)):
                self._batch_notes[incident] = as_text(note)  # it reads best under the incident's message

    def audit(self, step: int, report: AuditReport) -> None:
        """Log an audit's figures, and warn of the modules that are newly near the limit."""
        if not self._writes:
            return
        with suppress(Exception):
            self._console.audit(step, report)
        if scalars := audit_scalars(report):
            self.log([(step, scalars)])
        self._to_dashboards(lambda dashboard: dashboard.headroom(step, report))
        self.history.grad_underflow = report.grad_underflow
        self.range(step, MODEL, report)

    def begin_batch(self, step: int, *, batches: int, skipped: int) -> None:
        """Take the totals of the training batches before this one, and give the skipped share if it is newly large."""
        self._batches_begun = batches + 1
        if self._writes and skipped != self._skips_seen:
            self._skips_seen = skipped
            with suppress(Exception):
                self._console.skips(step, self._skips(skipped, batches))

    def notice(self, text: str) -> None:
        """Say something that is no incident."""
        if self._writes:
            self._say(text)

    def log(self, rows: Sequence[Row]) -> None:
        def write(output: Output) -> None:
            for step, scalars in rows:
                output.log(step, scalars)

        self._to_outputs(write)

    def summarise(self) -> None:
        """Sum up the incidents since the last summary."""
        check = self.last_check
        self.last_check = None
        if self._writes and check is not None:
            with suppress(Exception):  # the run may be ending with a lost device
                check()
        if self._writes:
            with suppress(Exception):
                path = self._log.path if self._log and self._log.path not in self._failed else None
                self._console.summarise(self._status, self._skips_so_far(), self.usage, path)
        self.end_history()

    def end_history(self) -> None:
        if not self.history.ended:
            self.history.ended = True
            self.draw()
            self.save_history()

    def close(self) -> None:
        """Sum up the incidents, and flush. A second call adds nothing."""
        self.summarise()
        self.log(self._scalars.last_rows())
        self._to_outputs(lambda output: output.close())

    def complain(self, output: str, error: Exception) -> None:
        if output not in self._failed:
            self._failed.add(output)
            reason = error.__cause__ or error  # TensorBoardLogger wraps it in one that blames the value
            self._say(
                message_of(
                    f"amp-recipes could not write {output}: {type(reason).__name__}: {reason}",
                    "The run goes on, still guarded, and guard.incidents is complete. This is said only once.",
                )
            )

    def _note_news(self, *, urgent: bool = False) -> None:
        """In a flood the history is written ever more rarely."""
        self._news += 1
        self.history.ended = False
        if urgent or self._news.bit_count() == 1 or time.monotonic() > self._save_at:
            self.save_history()

    def _skips_so_far(self) -> Skips:
        skipped = max(self._status.skipped_batches, self._skips_seen)
        return self._skips(skipped, max(self._status.batches, self._batches_begun))

    def _skips(self, skipped: int, batches: int) -> Skips:
        """Return the skipped share. The totals count a step once, but a skip once for each rank that made it."""
        total = batches * self._ranks
        return Skips(min(skipped - self._skips_without_total, total), total)

    def _to_dashboards(self, draw: Callable[[Dashboard], None]) -> None:
        self._to_outputs(lambda output: None if output.dashboard is None else draw(output.dashboard))

    def _to_outputs(self, write: Callable[[Output], None]) -> None:
        for output in self._outputs:
            if output.dead:
                continue
            with self.surviving(f"to {output.name}"):
                try:
                    write(output)
                except Exception as error:
                    if isinstance(error.__cause__ or error, OSError):
                        output.after_disk_error()
                    raise

    def _say(self, text: str) -> None:
        with suppress(Exception):
            self._console.say(text)

    @contextmanager
    def surviving(self, output: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.complain(output, error)
