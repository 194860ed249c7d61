"""Faults in the loss or in the backward pass of a loop that is not edited.

No such step can be run again. So the steps after a failed one are traced, and what they show is pinned for the next.
"""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from amp_recipes.audit.schedule import sparing_other_formulas
from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import Action, AuditReport, Cause, Incident, NumericsError, Phase, Position, Status
from amp_recipes.launch.models import LaunchedModel, Models
from amp_recipes.launch.reporter import ProcessReporter, rank
from amp_recipes.numerics import finite
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.pins import regions
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.reporting.history import MODEL, timestamp
from amp_recipes.reporting.messages.incidents import write_incident
from amp_recipes.reporting.messages.phrases import message_of
from amp_recipes.run.options import Options
from amp_recipes.torch_hooks import private_autograd, private_compile, private_modules
from amp_recipes.torch_hooks.process_settings import without_compiling
from amp_recipes.tracing.meter import Meter
from amp_recipes.tracing.origin import Origin, OriginKind, blame
from amp_recipes.tracing.tracer import Tracer, tracing

_FEWEST_TRACED = 8  # updates after a fault
_MOST_TRACED = 256
_MOST_CALLS = 256  # in one trace; a program may never come to a backward pass
_CALLS_WITHOUT_BACKWARD = 8  # then the loop may be leaving out every batch, for its loss
_ROUTINE_IN_A_ROW = 3  # overflows that a scaler may have before one is looked into
_CAUSES = {OriginKind.DATA: Cause.DATA, OriginKind.STATE: Cause.STATE}
_UNPROVEN = "No replay has shown that this cures it. If it fails there again, it fails in fp32 too."
_MAY_BE_ROUNDED = "That is, unless half precision had rounded its input: then pin the module that makes that input."
_FOR_THE_LOSS = "No pin holds that without the launcher: compute the loss from .float() outputs, outside autocast."


class StepTracing:
    """Decides which steps are traced, and acts on what they show.

    Attributes:
        updates: How many have ended, skipped ones included.
        is_explained: Whether the fault of the running update has had its incident.
        scaler: The program's own, once it has been seen.
    """

    def __init__(self, options: Options, models: Models, reporter: ProcessReporter) -> None:
        self._options = options
        self._models = models
        self._reporter = reporter
        self.updates = 0
        self.is_explained = False
        self.scaler: GradScaler | None = None
        self._faults = 0  # since the last cure
        self._last_fault = 0
        self._overflows_in_a_row = 0
        self._calls_without_backward = 0
        self._usual_calls = _CALLS_WITHOUT_BACKWARD
        self._trace_until = 0
        self._trace: _Trace | None = None
        self._widens_loss = False
        self._loss_block = threading.local()  # .autocast: the one that the last call has switched to fp32

    def before_call(self, *, trains: bool) -> None:
        """Before an outermost call of a model."""
        if trains and self._models.has_optimizer:
            self._look_for_dropped_loss()
        if self._widens_loss and (now := regions.active_autocast()) and now[1] == torch.float32:
            torch.set_autocast_dtype(*getattr(self._loss_block, "autocast", now))
        if self._trace is not None:
            self._trace.calls += 1
            if self._trace.calls > _MOST_CALLS:
                self._trace_until = 0
                self.end()
        elif self.updates < self._trace_until and torch.is_grad_enabled() and not private_modules.has_dispatch_mode():
            self._trace = _Trace(self._models.all())

    def after_call(self, output: Any) -> Any:
        """Once the loop's own code has failed, it gets fp32 outputs, and fp32 for the rest of its autocast block."""
        if not (self._widens_loss and torch.is_grad_enabled()):
            return output
        if (autocast := regions.active_autocast()) is not None:
            self._loss_block.autocast = autocast
            torch.set_autocast_dtype(autocast[0], torch.float32)  # the end of the block sets it back
        return regions.cast(output)

    def end(self) -> None:
        """End this thread's trace, if it has one."""
        trace = self._trace
        if trace is not None and trace.thread == threading.get_ident():
            self._trace = None
            trace.stack.close()

    def run_backward(self, call: private_autograd.BackwardCall) -> None:
        self._calls_without_backward = 0
        trace = self._trace
        if trace is None or trace.thread != threading.get_ident():
            call.run()
            return
        try:
            sparing_other_formulas(trace.tracer, call)
        finally:
            self.end()
        origin = None if self.is_explained else trace.origin(call.roots)
        if origin is None:
            return
        self._trace_until = 0
        is_routine = origin.backward and origin.in_half and origin.overflowed and self._scale() > 1
        if not is_routine and origin.kind is not OriginKind.RECEIVED:  # the rank that has sent it explains it
            self.is_explained = True
            self._act_on(origin, trace)

    def end_update(self, *, loss_ok: bool, gradients_ok: bool, by_scaler: bool) -> None:
        self.end()
        may_be_routine = by_scaler and loss_ok and not gradients_ok and self._scale() > 1
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if may_be_routine else 0
        if self._overflows_in_a_row == _ROUTINE_IN_A_ROW and not private_compile.has_compiled_anything():
            self._trace_until = self.updates + 2  # a trace would change the numbers of compiled code
        try:
            if not (self.is_explained or may_be_routine or (loss_ok and gradients_ok)):
                self._note_fault(loss_ok=loss_ok, gradients_ok=gradients_ok)
        finally:
            self.is_explained = False
            self.updates += 1

    def report(self, phase: Phase, cause: Cause, action: Action, headline: str, *lines: str) -> None:
        """Report a fault that has no place in a model. By the time of the update, its step has been counted."""
        step = self.updates - 1 if phase == "update" else self.updates
        message = message_of(f"step {step}: {headline}", *lines)
        self._publish(Incident(step, "train", phase, cause, None, None, None, action, message, rank()))

    def _look_for_dropped_loss(self) -> None:
        """A loop that tests its loss for NaN never starts a backward pass with it. So a few calls are traced."""
        self._calls_without_backward += 1
        overdue = self._calls_without_backward - self._usual_calls
        if overdue <= 0 or private_compile.has_compiled_anything():  # a trace would change compiled code's numbers
            return
        trace = self._trace
        if trace is None:
            self._trace_until = self.updates + 1
            self._usual_calls = self._calls_without_backward
            return
        origin = trace.overflow_outside_models()
        if origin is not None or overdue >= _CALLS_WITHOUT_BACKWARD:
            self._usual_calls *= 4
            self._trace_until = 0
            self.end()
        if origin is not None:
            self._act_on(origin, trace)

    def _note_fault(self, *, loss_ok: bool, gradients_ok: bool) -> None:
        self._faults += 1
        if self._faults.bit_count() == 1:  # a dirty data set must not be traced for ever
            gap = self.updates - self._last_fault if self._faults > 1 else 0
            self._trace_until = self.updates + 1 + min(max(2 * gap, _FEWEST_TRACED), _MOST_TRACED)
        self._last_fault = self.updates
        skips = self._options.may_pin and not gradients_ok
        self.report(
            "backward" if loss_ok else "forward",
            Cause.UNKNOWN,
            Action.SKIPPED if skips else Action.REPORTED,
            "a non-finite gradient" if loss_ok else "a non-finite loss",
            "The update was left out." if skips else "",
            "The next steps are traced, to find where it arises." if self.updates < self._trace_until else "",
        )

    def _act_on(self, origin: Origin, trace: "_Trace") -> None:
        model, path = trace.place_of(origin)
        origin = replace(origin, site=replace(origin.site, module=path))
        tree = ModuleTree(nn.Module() if model is None else model.root)
        cause = Cause.PRECISION if origin.pinnable else _CAUSES.get(origin.kind, Cause.MATH)
        remark = _MAY_BE_ROUNDED if cause is Cause.MATH and trace.tracer.meter.half_modules else ""
        pins: Any = {path: "own"} if model is not None and origin.pinnable else {}
        options = self._options
        may_pin = options.may_pin and not options.stop_on_incident and Pins(tree).share(pins) <= options.max_fp32_share
        may_pin = may_pin and (model is None or self._models.may_retype(model))
        action = Action.SKIPPED if options.may_pin else Action.REPORTED
        done = "If its gradients are not finite, the update is left out." if options.may_pin else ""
        advice = None
        if origin.pinnable and may_pin and (pins or not self._widens_loss):
            action = Action.PINNED
            done = f"From the next step on, {'it' if pins else 'the code after the model'} runs in fp32."
            advice = " ".join(filter(None, ["" if origin.overflowed else _UNPROVEN, "" if pins else _FOR_THE_LOSS]))
            self._faults = 0
            self._trace_until = self.updates + 2  # the next fault may lie just behind this one
        elif origin.pinnable:
            advice = f"To cure it: keep_in_fp32({model.name}, {pins})" if model else "Keep that line in fp32."
        failure = Outcome(bad_gradients=(path,)) if origin.backward else Outcome(bad_result=origin.value)
        verdict = Verdict(failure, Cause.KERNEL if origin.miscomputed else cause, origin, (rank(),), remark=remark)
        where = "" if model is None else f", in `{model.name}`"
        incident = write_incident(
            verdict,
            action,
            tree,
            step=self.updates,
            stage="train",
            position=Position(),
            done=done,
            advice=advice,
            label=f"step {self.updates}{where}",
        )
        if cause not in _CAUSES.values():
            self._reporter.range(self.updates, MODEL if model is None else model.name, trace.ranges_of(model), [origin])
        self._publish(replace(incident, pins=pins))
        if action is Action.PINNED and model is not None:
            model.pin(path)
        elif action is Action.PINNED:
            self._widens_loss = True

    def _publish(self, incident: Incident) -> None:
        incident = replace(incident, time=timestamp(), run=self._reporter.history.run)
        if self._options.stop_on_incident:
            incident = replace(incident, action=Action.STOPPED)
        self._reporter.incident(incident, Status())
        if self._options.stop_on_incident:
            raise NumericsError(incident)

    def _scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.get_scale()


class _Trace:
    """The tracer, from a step's first call of a model to the end of its backward pass."""

    def __init__(self, models: list[LaunchedModel]) -> None:
        self._models = models
        self._roots = nn.ModuleList(model.root for model in models)
        self.tracer = Tracer(ModuleTree(self._roots), {}, Meter(underflow=False))
        self.thread = threading.get_ident()
        self.calls = 0
        self.stack = ExitStack()
        self.stack.enter_context(without_compiling())
        self.stack.enter_context(tracing(self.tracer))

    def origin(self, losses: Sequence[Tensor]) -> Origin | None:
        """Return what has made the losses, or else the gradients, non-finite."""
        taints = self.tracer.taints
        gradients = [weight.grad for weight in self._roots.parameters() if weight.grad is not None]
        for tensors in (losses, gradients):
            if bad := [tensor for tensor in tensors if not finite.is_finite(tensor)]:
                return blame([*(origin for tensor in bad for origin in taints.origins_of(tensor)), *taints.sent])
        return None

    def ranges_of(self, model: LaunchedModel | None) -> AuditReport:
        """Return what was measured in ``model``, by its own paths; for None, in the code outside the models."""
        index = "" if model is None else str(self._models.index(model))

        def within(rooms: Mapping[str, float]) -> dict[str, float]:
            return {path.partition(".")[2]: room for path, room in rooms.items() if path.partition(".")[0] == index}

        report = self.tracer.meter.report()
        return replace(report, headroom=within(report.headroom), footroom=within(report.footroom), modules=())

    def overflow_outside_models(self) -> Origin | None:
        """Return the overflow in the loop's own code that is behind the latest non-finite value, if there is one."""
        origin = blame(self.tracer.taints.last_seen)
        return origin if origin and origin.pinnable and origin.overflowed and not origin.site.module else None

    def place_of(self, origin: Origin) -> tuple[LaunchedModel | None, str]:
        """Return the model in which ``origin`` lies, if any, and the path within it."""
        index, _, path = (origin.site.module or "").partition(".")
        return self._models[int(index)] if index else None, path
