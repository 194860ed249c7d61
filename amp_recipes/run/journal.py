"""Enter what happens in the record, and pass it on to the reporter."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.ranks import warn
from amp_recipes.incident import Action, AuditReport, Cause, Incident, NumericsError
from amp_recipes.numerics.finite import dtype_name
from amp_recipes.precision.loss_scale import LossScale
from amp_recipes.precision.underflow import underflow_warning
from amp_recipes.reporting.history import MODEL, timestamp
from amp_recipes.reporting.messages.phrases import as_text
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.reporting.scalars import gauge_scalars
from amp_recipes.run.host import Host
from amp_recipes.run.run_state import RunState

_OF_A_MODULE = (Cause.PRECISION, Cause.KERNEL, Cause.ROUNDING, Cause.MATH, Cause.TRANSIENT)


class Journal:
    """The guard's voice during one run. It is silent while the host tunes.

    Attributes:
        unshared: Incidents that the other ranks do not know of yet.
        label: What messages call the running batch, if not by its step's number.
        model_name: What the report calls the model.
    """

    def __init__(self, host: Host, record: RunState, reporter: Reporter) -> None:
        self.record = record
        self._host = host
        self.reporter = reporter
        self.unshared: list[Incident] = []
        self.label: str | None = None
        self._last_status: int | None = None
        self._warned_of_underflow = False
        self._said: set[str] = set()
        self.model_name = MODEL

    @property
    def has_charts(self) -> bool:
        return self.reporter.has_charts

    def note_usage(self, **how: Any) -> None:
        """Fields of :class:`Usage`, for the summary."""
        self.reporter.usage = replace(self.reporter.usage, **how)

    def note_setup(self, model: nn.Module, device: torch.device, dtypes: Collection[torch.dtype]) -> None:
        if not self._host.tuning:
            self.reporter.setup(self.model_name, model, device, [dtype_name(dtype) for dtype in dtypes])
            self.record.history = self.reporter.history
            self._note_past()

    def note_range(self, step: int, report: AuditReport) -> None:
        if not self._host.tuning:
            self.reporter.range(step, self.model_name, report)

    def note_diagnosis(self, step: int, verdict: Verdict, traced: Sequence[Outcome]) -> None:
        """Keep what the replays behind an incident have measured. Bad data or weights spoil every measure."""
        report = next((each.ranges for each in (*traced, verdict.failure) if each.ranges), AuditReport({}))
        if verdict.cause is Cause.DIVERGENCE:
            self.note_range(step, report)
        elif verdict.cause in _OF_A_MODULE and verdict.origin and not self._host.tuning:
            further = [each.origin for each in traced if each.origin and each.origin.site.module in verdict.pins]
            origins = [origin for origin in (verdict.origin, *further) if origin.site.module is not None]
            self.reporter.range(step, self.model_name, report, origins)

    def resume(self) -> None:
        """The record has just been loaded. The summary covers its incidents too, since their pins still hold."""
        if not self._host.tuning:
            self.reporter.resume(self.record.incidents, self.record.status())
            self._note_past()

    def publish(self, incident: Incident, batch: Any = None, *, shared: bool = True) -> None:
        """Enter an incident, and raise if it is a stop. One that other ranks do not know of waits until they do."""
        if self._host.tuning:
            return
        incident = replace(incident, time=timestamp())
        if batch is not None:
            self.reporter.save_batch(incident, batch)
        if shared:
            self.publish_shared([incident])
        else:
            self.unshared.append(incident)

    def take_unshared(self) -> list[Incident]:
        incidents = self.unshared
        self.unshared = []
        return incidents

    def publish_shared(self, incidents: list[Incident]) -> None:
        incidents = [replace(incident, run=self.reporter.history.run) for incident in incidents]
        for incident in incidents:
            self._note_pins()
            self.record.add_incident(incident)
            self.reporter.incident(incident, self.record.status())
        for incident in incidents:
            if incident.action is Action.STOPPED:
                raise NumericsError(incident)

    def say(self, step: int, text: str) -> None:
        if not self._host.tuning:
            self.reporter.notice(as_text(f"{self.label or f'step {step}'}: {text}"))

    def say_once(self, topic: str, text: str) -> None:
        if not self._host.tuning and topic not in self._said:
            self._said.add(topic)
            self.reporter.notice(text)

    def at_summary(self, check: Callable[[], None]) -> None:
        """Have the next summary begin with ``check``."""
        self.reporter.last_check = check

    def begin_scale(self, scale: LossScale) -> None:
        """At the first batch, since a host may restore its scaler at any time before."""
        if collapse := scale.begin(self.record.scale_history):
            warn(collapse)
        self.record.loss_scale = scale.state_dict()
        self.note_scale(scale)

    def note_scale(self, scale: LossScale) -> None:
        if self.record.note_scale(self._host.step, scale):
            self.status()

    def note_loss(self, loss: float) -> None:
        """For a host that does not chart its loss itself."""
        if self._last_status == self._host.step:
            self.reporter.log([(self._host.step, {"train_loss": loss})])

    def gauges(self, step: int, readings: Mapping[str, float]) -> None:
        if readings and not self._host.tuning:
            self.reporter.log([(step, gauge_scalars(readings))])

    def surviving(self, output: str) -> AbstractContextManager[None]:
        """Have a failure to write ``output`` named, and the run go on."""
        return self.reporter.surviving(output)

    def underflow(self, step: int) -> None:
        """Warn, once in a run, that the gradients are lost."""
        if not self._host.tuning and not self._warned_of_underflow:
            self._warned_of_underflow = True
            warn(underflow_warning(step, self.record.status().loss_scale))

    def begin_step(self) -> None:
        """Log the totals at the first step, and at those at which the host logs."""
        step = self._host.step
        every = self._host.log_every
        if not self._host.tuning:
            self.reporter.begin_batch(step, batches=self.record.batches, skipped=self.record.skipped_batches)
        if step != self._last_status and (self._last_status is None or (every and (step + 1) % every == 0)):
            self.status()

    def status(self, step: int | None = None) -> None:
        if not self._host.tuning:
            self._last_status = self._host.step if step is None else step
            self._note_pins()
            self.reporter.status(self._last_status, self.record.status())

    def audit(self, step: int, report: AuditReport) -> None:
        if not self._host.tuning:
            self.reporter.audit(step, report)
        if report.grad_underflow == 1:
            self.underflow(step)

    def summarise(self) -> None:
        self.reporter.summarise()

    def _note_past(self) -> None:
        """A host may start its session again in the midst of a run, which is no resume."""
        history = self.reporter.history
        has_past = self.record.batches or any(incident.run != history.run for incident in self.record.incidents)
        if has_past and self._last_status is None:
            history.continues = True
        self._note_pins()

    def _note_pins(self) -> None:
        history = self.reporter.history
        if self.record.fp32_modules or self.model_name == MODEL:  # a launched model may have pins from elsewhere
            history.pins[self.model_name] = dict(self.record.fp32_modules)
        history.companion_pins = dict(self.record.companion_pins)
