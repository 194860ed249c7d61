"""A training step, from its forward pass to its gradients. The update is `update.py`'s."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from amp_recipes.guard.explanations import AUDIT_GAVE_WAY
from amp_recipes.guard.step import GuardedStep
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.numerics import finite
from amp_recipes.numerics.diagnosis.inspection import Inspection
from amp_recipes.numerics.diagnosis.outcome import Outcome, Trial
from amp_recipes.numerics.diagnosis.replay import MemoryShort, tracing
from amp_recipes.numerics.gradients import Gradients, parameters_of
from amp_recipes.numerics.incident import AuditReport
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.numerics.rollback.memento import Memento


class TrainingStep(GuardedStep):
    """While it runs, the strategy's ``backward`` and the plugin's come to :meth:`backward` and :meth:`differentiate`.

    A backward pass runs even after a non-finite loss: its gradients may be useful, and DDP expects it.

    Attributes:
        trial: The trial that is running, with its inspection; None in an attempt that may count.
        auditing: Whether this batch still has to be audited.
        averages: Whether the ranks average their gradients in this step.
        loss: The sum of the ranks' latest losses.
    """

    def __init__(self, run: Run, arguments: dict[str, Any], *, averages: bool, updates: bool = False) -> None:
        name, argument = next(iter(arguments.items()))
        optimizers = run.trainer.optimizers
        gradients = Gradients(parameters_of(optimizers), in_fp32=run.precision.masters is not None)
        super().__init__(run, run.ranks, argument, gradients, gradients.weights if updates else ())
        arguments[name] = self.argument
        self._groups = Memento()  # a step may set the learning rate, or step a scheduler
        for config in run.trainer.lr_scheduler_configs:
            self._groups.keep(vars(config.scheduler), library_objects=False)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                self._groups.keep_entries(group)
                self._groups.keep(group.get("lr"))
        self._groups.seal()
        self.scale = run.precision.scale
        self.trial: tuple[Trial, Inspection] | None = None
        self.auditing = run.until_audit is not None and run.until_audit <= 0
        self.averages = averages and run.ranks.size > 1
        self.loss = math.nan
        self._in_backward = False
        self._audited: tuple[AuditReport, Mapping[str, Scope]] | None = None

    @abstractmethod
    def run_for_real(self) -> None:
        """Run the step with all its hooks."""

    @abstractmethod
    def before_backward(self, scale: float) -> None:
        """Protect the gradients so far."""

    @abstractmethod
    def after_backward(self, scale: float) -> None:
        """Merge the new gradients with them."""

    def can_recover(self) -> bool:
        """From an exception, that is. Once a rank is in a backward pass, the others cannot be told."""
        return self.ranks.size == 1 or not self._in_backward

    @override
    def attempt(self) -> bool:
        if self.recovering:
            self.roll_back()
        # Compiled code gives other numbers under the tracer, so there the audit is a replay.
        self.inspection = self.inspect(trace=self.auditing and not self.state.tree.compiled, underflow=True)
        self.try_out(self._run_observed, can_recover=self.can_recover)
        if self.failed:
            return False
        self._end_audit(self.inspection)
        if self._audited is not None and self._audited[1] == self.pins.mapping:  # a new pin outdates the figures
            self.run.journal.audit(self.number, self._audited[0])
        if self.ranks.rank in self.skipping:
            self.snapshot.restore(parameters=False, random=False)  # the ranks' weights must stay the same
        elif self.ranks.rank in self.tolerated:
            self.snapshot.restore_spoilt_metrics()
        return True

    @override
    def give_up(self) -> None:
        self.roll_back()
        if self.averages:
            self.ranks.average_gradients(self.gradients.weights)

    @override
    def outcome(self) -> Outcome:
        outcome = super().outcome()
        if outcome.out_of_memory and self.auditing:
            return self._give_up_audit()
        if outcome.ok and self.auditing:
            if self.inspection.tracer is None:
                try:
                    overflows = self.replay(Trial(backward=True, trace=True, sample=True)).overflows
                except MemoryShort:
                    return self._give_up_audit()
                outcome = replace(outcome, overflows=overflows)
            self._end_audit(self.latest)
        return outcome

    @override
    def roll_back(self, scale: float | None = None) -> None:
        super().roll_back()
        self._groups.restore()

    def loss_scale(self, on_trial: float | None = None) -> float:
        return on_trial or (self.scale.value if self.scale else 1.0)

    @contextmanager
    def trying(self, trial: Trial, inspection: Inspection) -> Iterator[None]:
        self.trial = (trial, inspection)
        try:
            yield
        finally:
            self.trial = None

    def backward(self, original: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """In place of ``strategy.backward``, which scales the loss and calls the hooks around the pass itself."""
        if self.trial is not None:
            return self._backward_on_trial(*self.trial, loss, *args, **kwargs)
        self.check_loss(loss)
        self._in_backward = True
        result = original(loss, *args, **kwargs)
        self._in_backward = False
        return result

    def check_loss(self, loss: Tensor | None) -> None:
        """Check the loss, if there is one, and the buffers."""
        with self.inspection.unobserved():
            results = [] if loss is None else [loss]
            scalars = [r.detach() if r.dim() == 0 else r.detach().sum(dtype=torch.float32) for r in results]
            total = self.check_forward(scalars, self.inspection.witnesses(()), results)
        self.loss = self.loss if loss is None else total

    def differentiate(self, original: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """In place of the plugin's ``backward``: the gradients are checked before any hook can touch them."""
        with torch.autograd.set_detect_anomaly(True, check_nan=False) if torch.is_anomaly_enabled() else nullcontext():
            if self.trial is not None:
                return original(loss, *args, **kwargs)
            scale = self.loss_scale()
            if self.scale is not None and self.scale.scaler is None:
                loss = loss.float() * scale
            with self.inspection.unobserved():
                self.before_backward(scale)
            watched = self.run.updates.underflow.watching(loss) if self.inspection.tracer is None else nullcontext()
            with watched, self.gradients.discarding() if self.ranks.rank in self.skipping else nullcontext():
                original(loss, *args, **kwargs)
        with self.inspection.unobserved():
            self._check_gradients(scale)
            if self.recovering and self.averages and not self.failed:
                self.ranks.average_gradients(self.gradients.weights)
            self.after_backward(scale)

    def audit_wants_replay(self) -> bool:
        if not self.auditing or not self.run.policy.replay:
            return False
        return self.inspection.tracer is None or bool(self.inspection.overflows())

    def send_logs(self) -> None:
        if self.skipping or self.tolerated:
            self.run.logs.send_after_failure(self.ranks, self.skipping)
        else:
            self.run.logs.send()

    def _check_gradients(self, scale: float) -> None:
        """One read from the device."""
        gradients, underflow = self.gradients.present(), self.run.updates.underflow
        total, audits, *zeros = self.ranks.poll(
            finite.witnesses(gradients), [float(self.audit_wants_replay())], *underflow.witnesses(gradients)
        )
        if underflow.judge(total, *zeros):
            self.run.journal.underflow(self.number)
        if not math.isfinite(total):
            self.inspection.gradients(self.gradients.weights)
            self.failed |= any(self.ranks.gather(bool(self.inspection.found.bad_gradients)))
        self.failed |= bool(audits)
        self.run.updates.check.gradient_size = abs(total) / scale

    def _run_observed(self) -> None:
        self._in_backward = False
        if self.inspection.tracer is None:
            return self.run_for_real()
        with tracing(self.inspection.tracer):
            self.run_for_real()

    def _backward_on_trial(self, trial: Trial, inspection: Inspection, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        inspection.forward([loss])
        scale = self.loss_scale(trial.scale)
        with inspection.unobserved():
            self.before_backward(scale)
        scaled = loss.float() * scale if self.scale else loss
        self.run.trainer.precision_plugin.backward(scaled, self.run.trainer.lightning_module, *args, **kwargs)
        if trial.backward:
            inspection.gradients(self.gradients.weights)
        with inspection.unobserved():
            self.after_backward(scale)
        return loss.detach()

    def _give_up_audit(self) -> Outcome:
        self.auditing, self.run.until_audit = False, self.run.audit_every
        self.run.journal.say(AUDIT_GAVE_WAY.format(step=self.number))
        return Outcome()

    def _end_audit(self, inspection: Inspection) -> None:
        if self.auditing:
            self.auditing, self.run.until_audit = False, self.run.audit_every
            if inspection.tracer is not None:
                self._audited = (inspection.tracer.meter.report(), self.pins.mapping)
