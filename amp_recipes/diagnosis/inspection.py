"""Gather the evidence of one attempt, while its tensors still exist, into an `Outcome`."""

from __future__ import annotations

import math
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from amp_recipes.diagnosis.outcome import FirstSeen, Outcome
from amp_recipes.incident import NumericsError, UsageError
from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import is_out_of_memory
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.snapshot import Snapshot
from amp_recipes.torch_hooks import frames, private_tensors
from amp_recipes.torch_hooks.device_asserts import is_lost
from amp_recipes.torch_hooks.private_autograd import BACKWARD_ENTRY
from amp_recipes.tracing import graph_search
from amp_recipes.tracing.graph_search import BadNode
from amp_recipes.tracing.origin import Origin, OriginKind, blame
from amp_recipes.tracing.output_peaks import OutputPeaks, OutputPlan
from amp_recipes.tracing.output_watch import watching_outputs
from amp_recipes.tracing.tracer import Tracer

MASKED_RESULTS = "-inf in the results"  # exempt once they are known to hold a mask
_NOTHING = Outcome()
_NAMES_NON_FINITE = re.compile(r"nan|\binf|finite|overflow", re.IGNORECASE)
_OUTPUT_PLANS: WeakKeyDictionary[ModelState, OutputPlan] = WeakKeyDictionary()  # they outlive the steps


def names_half_precision(message: str) -> bool:
    return any(word in message.lower() for word in ("half", "float16", "fp16", "bf16", "autocast"))


def may_be_numerical(error: BaseException) -> bool:
    """Whether a replay could tell anything about ``error``. After a device-side assert the device is lost."""
    lost_device = isinstance(error, torch.AcceleratorError) or is_lost(error)
    ours = isinstance(error, StopIteration | NumericsError | UsageError)
    # A script that finds NaN may well call exit().
    return isinstance(error, Exception | SystemExit) and not (lost_device or is_out_of_memory(error) or ours)


class Inspection:
    """Looks exactly, and so slowly, at what an attempt shows it. The first failure is the one that counts.

    Args:
        evaluating: Whether the metrics' states are checked too, since no loss vouches for the step.
        earlier: The inspection of the attempt that failed first. A traced attempt works out where that one failed.
        judges_forward: False once a non-finite result has been accepted.
        locates: False for an attempt whose graph differs from the earlier one's.

    Attributes:
        suspects: What the graph of the attempt that failed first showed.
        bad_weights: The ``id`` of each weight with a non-finite gradient.
    """

    def __init__(
        self,
        state: ModelState,
        snapshot: Snapshot,
        *,
        evaluating: bool,
        tracer: Tracer | None = None,
        earlier: Inspection | None = None,
        judges_forward: bool = True,
        locates: bool = True,
    ) -> None:
        self.tracer = tracer
        self.found = _NOTHING
        self.suspects: tuple[BadNode, ...] = ()
        self.bad_weights: frozenset[int] = frozenset()
        self.judges_forward = judges_forward
        self.locates = locates
        self._state = state
        self._snapshot = snapshot
        self._evaluating = evaluating
        self._earlier = earlier
        self._outputs: OutputPeaks | None = None
        self._output_origins: list[Origin] = []

    def unobserved(self) -> AbstractContextManager[Any]:
        """Return a context in which the tracer ignores the ops, for work that is not the model's."""
        return nullcontext() if self.tracer is None else self.tracer.paused()

    @contextmanager
    def watching_outputs(self) -> Iterator[None]:
        def see_traced(path: str, values: Tensor) -> None:
            with self.unobserved():
                outputs.add(path, values)
                if self.tracer is not None and not values.amax() < math.inf:
                    self._output_origins += self.tracer.taints.origins_of(values)

        state = self._state
        traced = self.tracer is not None
        outputs = self._outputs or OutputPeaks()
        self._outputs = outputs
        # A CPU has no launches to save, and compiled code writes where no study sees it.
        one_by_one = traced or self._snapshot.was_restored or state.device.type == "cpu" or state.tree.compiled
        plan = _OUTPUT_PLANS.setdefault(state, OutputPlan())
        see = see_traced if traced else outputs.add
        with (
            nullcontext() if one_by_one else plan.batch(outputs),
            # Under the tracer nothing is compiled.
            watching_outputs(state.tree, state.exempt, see, None if traced else plan),
        ):
            yield

    def finite_probes(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Return scalars on the device, of which one is not finite if :meth:`forward` would find anything."""
        checked = [*self._without_masks(results), *self._snapshot.checked_together(metrics=self._evaluating)]
        found = finite.finite_probes(checked) if checked else []
        return found if self._outputs is None else found + self._outputs.finite_probes()

    def forward(self, results: Sequence[Tensor]) -> None:
        """Look at the loss or the outputs, the buffers, and the watched modules' outputs."""
        if not self.found.forward_ok or not self.judges_forward:
            return
        with self.unobserved():
            kinds = [finite.non_finite_kinds(result) for result in self._without_masks(results)]
            bad = [result for result, kind in zip(results, kinds, strict=True) if kind]
            corrupt = self._snapshot.corrupt(metrics=self._evaluating)
            self.found = replace(
                self.found,
                bad_result=finite.worst(frozenset().union(*kinds)) if bad else None,
                corrupt=tuple(corrupt),
                bad_outputs=tuple(dict.fromkeys(path for _, path, _ in self._bad_outputs())),
                loss=self.found.loss + sum(finite.extremes(r)[1] for r in results if r.numel() == 1),
            )
            if self.found.forward_ok:
                self._find_first_seen(results)
                return
            if self._earlier is None:
                self.suspects = graph_search.find_suspects(results)
            if self.tracer is not None:
                origin = self._blame([*bad, *corrupt.values()]) or blame(self._output_origins)
                self.found = replace(self.found, origin=origin, decided=origin in self.tracer.taints.decided)

    def gradients(
        self, weights: Sequence[Tensor], returned: Sequence[Tensor] = (), held: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> None:
        """Look at the gradients of ``weights``, those that ``autograd.grad`` ``returned``, and those ``held`` apart."""
        if self.found.bad_gradients:
            return
        with self.unobserved():
            pairs = [*((weight, weight.grad) for weight in weights), *held]
            bad = {id(w): gradient for w, gradient in pairs if gradient is not None and not finite.is_finite(gradient)}
            self.bad_weights = frozenset(bad)
            bad |= {id(gradient): gradient for gradient in returned if not finite.is_finite(gradient)}
            if bad:
                owners = [path for path, _, tensor in self._state.tree.named_state() if id(tensor) in bad]
                origin = self.found.origin or self._blame(list(bad.values()))
                self.found = replace(self.found, bad_gradients=tuple(dict.fromkeys(owners)) or ("",), origin=origin)

    def error(self, error: BaseException) -> None:
        if is_lost(error):
            raise error
        if not self.found.ok and not is_out_of_memory(error):
            return  # what went wrong before explains it
        first_line = str(error).strip().partition("\n")[0]
        functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        self.found = replace(
            self.found,
            error=f"{type(error).__name__}: {first_line}",
            out_of_memory=is_out_of_memory(error),
            error_beside_nan=self._earlier is None and _traceback_holds_nan(error),
            error_in_backward=BACKWARD_ENTRY in functions,
            origin=self._origin_of_error(error),
        )

    def is_signal(self, error: BaseException) -> bool:
        """Whether the user's code has raised it on purpose, with no sign of a non-finite value or of a wrong dtype."""
        is_check = isinstance(error, AssertionError) or _NAMES_NON_FINITE.search(str(error)) is not None
        if is_check or error.__context__ is not None or names_half_precision(str(error)):
            return False
        if not frames.is_from_raise_statement(error) or _raised_in_torch(error):
            return False
        return self.found.ok and next(self._bad_outputs(), None) is None and not _traceback_holds_nan(error)

    def release(self, error: BaseException) -> None:
        """Free the failed attempt's tensors for the replays. An ordinary bug keeps them, for a debugger."""
        names_half = names_half_precision(str(error))
        if names_half or self.found.out_of_memory or self.found.error_beside_nan or not self.found.error:
            frames.release_variables(error)

    def overflows(self) -> tuple[Origin, ...]:
        """Return the forward ops whose true result was finite, but not their half-precision one."""
        return tuple(
            origin
            for origin in (self.tracer.taints.origins if self.tracer else ())
            if origin.kind is OriginKind.COMPUTED and origin.in_half and origin.overflowed
            if not (origin.backward or origin.is_mask)
        )

    def has_bad_predictions(self) -> bool:
        """Whether a module has returned non-finite values from which a finite score may have been computed."""
        modules = self._state.tree.modules
        scalars = self._outputs.scalars if self._outputs else ()
        return any(
            position not in scalars and not (path in modules and private_tensors.metric_state_names(modules[path]))
            for position, path, _ in self._bad_outputs()
        )

    def outcome(self) -> Outcome:
        if self.tracer is None:
            return self.found
        meter = self.tracer.meter
        reference = self.tracer.reference
        return replace(
            self.found,
            origin=self.found.origin or blame(self.tracer.taints.sent),
            suspects=reference.suspects if reference else (),
            errors=reference.errors if reference else {},
            overflows=self.overflows(),
            peaks=meter.peaks,
            ranges=meter.report(),
            half_modules=frozenset(meter.half_modules),
            rerun_in_fp32=frozenset(meter.half_modules & meter.fp32_in_backward),
        )

    def _bad_outputs(self) -> Iterator[tuple[int, str, Tensor]]:
        if self._outputs is not None:
            for position, (path, top) in enumerate(zip(self._outputs.paths, self._outputs.peaks(), strict=True)):
                if not top < math.inf:
                    yield position, path, top

    def _without_masks(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        if MASKED_RESULTS not in self._state.exempt:
            return results
        return [
            r.clamp(min=0) if r.numel() > 1 and r.is_floating_point() and finite.is_dense(r) else r for r in results
        ]

    def _blame(self, tensors: Sequence[Tensor]) -> Origin | None:
        if self.tracer is None:
            return None
        return blame(origin for tensor in tensors for origin in self.tracer.taints.origins_of(tensor))

    def _origin_of_error(self, error: BaseException) -> Origin | None:
        if self.tracer is None:
            return None
        suspects = self.tracer.taints.behind(error)
        by_torch = True
        if suspects is None:  # the model's own check: it has most likely just looked at the value it objects to
            suspects = self.tracer.taints.last_seen
            by_torch = _raised_in_torch(error)
        # Whoever checks the batch in their own code means the run to end.
        culprits = (o for o in suspects if o.pinnable or (by_torch and o.kind is OriginKind.DATA and not o.by_design))
        return blame(culprits) or Origin(OriginKind.RAISED, self.tracer.sites.of_error(error))

    def _find_first_seen(self, results: Sequence[Tensor]) -> None:
        if self.tracer is None or self._earlier is None or not self.locates or self.found.first_seen is not None:
            return
        earlier = self._earlier
        first_seen = None
        if located := graph_search.locate(earlier.suspects, earlier.bad_weights, results):
            suspect, nodes = located
            first, *rest = map(self.tracer.sites.of_node, nodes)
            others = tuple(dict.fromkeys(other.module or "" for other in rest if other.module != first.module))
            first_seen = FirstSeen(first, suspect.value, suspect.extent, suspect.position, others)
        elif earlier.found.bad_outputs and (site := self.tracer.sites.last.get(earlier.found.bad_outputs[0])):
            position, _, top = next(earlier._bad_outputs())
            first_seen = FirstSeen(site, "NaN" if top.isnan() else "inf", position=position)
        self.found = replace(self.found, first_seen=first_seen)


def _raised_in_torch(error: BaseException) -> bool:
    """Whether torch's own Python code raised ``error``, as the checks of ``torch.distributions`` do."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return modules[-1].startswith("torch.")


def _traceback_holds_nan(error: BaseException) -> bool:
    held = (value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values())
    return any(isinstance(value, Tensor) and bool(finite.non_finite_kinds(value) - {"-inf"}) for value in held)
