"""Enter what happens in the record, and pass it on to the reporter."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from amp_recipes.guard.record import Record
from amp_recipes.numerics.incident import Action, AuditReport, Incident, NumericsError
from amp_recipes.numerics.precision.loss_scale import LossScale
from amp_recipes.numerics.precision.underflow import underflow_warning
from amp_recipes.reporting import Reporter

_MOST_SCALE_CHANGES = 10_000


class Journal:
    """The guard's voice during one run.

    Args:
        callback: One of the guard's callbacks.
    """

    def __init__(self, trainer: Trainer, record: Record, callback: Callback, *, save_batches: int) -> None:
        self.record = record
        self._trainer, self._callback = trainer, callback
        self._reporter = Reporter(trainer, save_batches=save_batches)
        self._unshared: list[Incident] = []
        self._last_status: int | None = None
        self._warned_of_underflow = False

    @property
    def tuning(self) -> bool:
        """The Tuner puts the callbacks aside for its trial runs, which are meant to diverge and are then undone."""
        return not any(callback is self._callback for callback in self._trainer.callbacks)  # type: ignore[attr-defined]

    def publish(self, incident: Incident, batch: Any = None, *, shared: bool = True) -> None:
        """Enter an incident, and raise if it is a stop. One that other ranks do not know of waits until they do."""
        if self.tuning:
            return
        if batch is not None and incident.rank == self._trainer.global_rank:
            self._reporter.save_batch(incident, batch)
        if shared:
            self.publish_shared([incident])
        else:
            self._unshared.append(incident)

    def take_unshared(self) -> list[Incident]:
        incidents, self._unshared = self._unshared, []
        return incidents

    def publish_shared(self, incidents: list[Incident]) -> None:
        for incident in incidents:
            self.record.incidents.append(incident)
            self.record.causes[incident.cause] += 1
            self.record.retried_steps += incident.stage != "train" and incident.action in (
                Action.PINNED,
                Action.RETRIED,
            )
            self._reporter.incident(incident, self.record.status())
        for incident in incidents:
            if incident.action is Action.STOPPED:
                raise NumericsError(incident)

    def begin_scale(self, scale: LossScale) -> None:
        if collapse := scale.begin(self.record.scale_history):
            rank_zero_warn(collapse)
        self.record.loss_scale = scale.state_dict()
        self.note_scale(scale)

    def underflow(self, step: int) -> None:
        """Warn, once in a run, that the gradients are lost."""
        if not self.tuning and not self._warned_of_underflow:
            self._warned_of_underflow = True
            rank_zero_warn(underflow_warning(step, self.record.status().loss_scale))

    def note_scale(self, scale: LossScale) -> None:
        history = self.record.scale_history
        if not history or history[-1][1] != scale.value:
            self.record.loss_scale = scale.state_dict()
            history.append((self._trainer.global_step, scale.value))
            del history[:-_MOST_SCALE_CHANGES]
            self.status()

    def begin_step(self) -> None:
        """Log the totals at the first step, and at those at which Lightning logs."""
        step, every = self._trainer.global_step, self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step != self._last_status and (self._last_status is None or (every and (step + 1) % every == 0)):
            self.status()

    def status(self, step: int | None = None) -> None:
        if not self.tuning:
            self._last_status = self._trainer.global_step if step is None else step
            self._reporter.status(self._last_status, self.record.status())

    def say(self, text: str) -> None:
        if not self.tuning and self._trainer.is_global_zero:
            self._reporter.say(text)

    def audit(self, step: int, report: AuditReport) -> None:
        if not self.tuning:
            self._reporter.audit(step, report)
        if report.grad_underflow == 1:
            self.underflow(step)

    def close(self) -> None:
        self._reporter.close()
