"""A step that can be rolled back and run again in other ways."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.diagnosis.inspection import Inspection, is_out_of_memory
from amp_recipes.numerics.diagnosis.outcome import Outcome, Trial, agree
from amp_recipes.numerics.gradients import Gradients
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.numerics.precision.pins import Pins
from amp_recipes.numerics.ranks import Ranks
from amp_recipes.numerics.rollback.model_state import ModelState
from amp_recipes.numerics.rollback.snapshot import Snapshot
from amp_recipes.numerics.tracing.meter import Meter
from amp_recipes.numerics.tracing.tracer import Tracer


class MemoryShort(Exception):
    """A replay ran out of memory on some rank, and so shows nothing. All ranks raise it together."""


class Step(ABC):
    """One batch's way through the model, with a snapshot from before it. A subclass says how to run it.

    Attributes:
        first: The inspection of the attempt that failed; ``latest`` is that of the latest attempt or trial.
        skipping: Ranks that leave their batch out. They still run it, for the sake of its collectives.
        tolerated: Ranks whose non-finite result has been accepted.
    """

    evaluating = False
    replays_exactly = True  # if not, a gradient overflow that does not repeat is still the loss scale's

    def __init__(
        self, state: ModelState, pins: Pins, ranks: Ranks, batch: Any, gradients: Gradients, snapshot: Snapshot
    ) -> None:
        self.state, self.pins, self.ranks, self.batch, self.gradients = state, pins, ranks, batch, gradients
        self.snapshot = snapshot
        self.first: Inspection | None = None
        self.latest: Inspection
        self.skipping: set[int] = set()
        self.tolerated: set[int] = set()

    @abstractmethod
    def execute(self, trial: Trial, inspection: Inspection) -> None:
        """Run the step so that it does not count, and show its results and gradients to ``inspection``."""

    def scale_of_gradients(self, trial: Trial) -> float:
        """The factor that the gradients carry after ``trial``."""
        return 1.0

    def roll_back(self, scale: float | None = None) -> None:
        """Put everything back, with the gradients so far as they would be at ``scale``."""
        self.snapshot.restore()
        self.gradients.restore()

    def replay(self, trial: Trial) -> Outcome:
        """Run ``trial`` on every rank, and give them all the same outcome."""
        try:
            outcome = self.replay_here(trial)
        except Exception as error:  # the pins' wider weights take memory too
            if not is_out_of_memory(error):
                raise
            outcome = Outcome(out_of_memory=True)
        if (outcome := self.agreed(outcome)).out_of_memory:
            raise MemoryShort
        return outcome

    def replay_here(self, trial: Trial) -> Outcome:
        with self.pins.trying(trial.pins):
            self.roll_back(trial.scale)
            inspection = self.inspect(trace=trial.trace, underflow=trial.sample, earlier=self.first)
            inspection.judges_forward &= not trial.only_backward
            inspection.locates = not trial.pins
            with self._replaying(trial, inspection):
                try:
                    self.execute(trial, inspection)
                except Exception as error:  # a trial may well not work, which is a result like any other
                    with inspection.unobserved():
                        inspection.error(error)
            outcome = inspection.outcome()
            return self._measured(outcome, self.scale_of_gradients(trial)) if trial.sample and outcome.ok else outcome

    def agreed(self, outcome: Outcome) -> Outcome:
        outcome = Outcome(out_of_memory=outcome.out_of_memory) if self.ranks.rank in self.skipping else outcome
        return agree(self.ranks.gather(replace(outcome, rank=self.ranks.rank)))

    def inspect(self, *, trace: bool = False, underflow: bool = False, earlier: Inspection | None = None) -> Inspection:
        tracer = Tracer(self.state.tree, self.fields(), Meter(underflow=underflow)) if trace else None
        inspection = Inspection(self.state, self.snapshot, evaluating=self.evaluating, tracer=tracer, earlier=earlier)
        inspection.judges_forward = self.ranks.rank not in self.tolerated
        self.latest = inspection
        return inspection

    def fields(self) -> dict[str, Tensor]:
        inputs = {"batch": self.batch, **self.snapshot.drawn()}
        return {name: tensor for root, value in inputs.items() for name, tensor in named_tensors(value, root)}

    def bad_fields(self) -> dict[str, tuple[int, ...]]:
        """The batch's non-finite fields, each with the samples in which it is. Roll back first."""
        found = {}
        for name, field in self.fields().items():
            if not finite.is_finite(field):
                by_sample = field.dim() > 0 and finite.is_dense(field)
                bad = (~field.isfinite()).reshape(len(field), -1).any(1).nonzero() if by_sample else torch.zeros(0)
                found[name] = tuple(bad.flatten().tolist())
        return found

    @contextmanager
    def _replaying(self, trial: Trial, inspection: Inspection) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # the first attempt has given them
            if trial.eager or trial.trace:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if trial.clean_batch:
                stack.enter_context(self._clean_batch())
            if inspection.tracer is not None:
                stack.enter_context(inspection.tracer.watching_modules())
            if trial.trace:
                stack.enter_context(self.snapshot.copying_on_write())
            stack.enter_context(tracing(inspection.tracer))
            yield

    @contextmanager
    def _clean_batch(self) -> Iterator[None]:
        dirty = [
            field.data for field in self.fields().values() if finite.is_dense(field) and not finite.is_finite(field)
        ]
        originals = [field.clone() for field in dirty]
        try:
            for field in dirty:
                field.nan_to_num_(0.5, 0.5, 0.5)
            yield
        finally:
            for field, original in reversed(list(zip(dirty, originals, strict=True))):
                field.copy_(original)

    def _measured(self, outcome: Outcome, scale: float) -> Outcome:
        peaks = (finite.peak(gradient) / scale for gradient in self.gradients.present() if gradient.dim() > 1)
        faintest = min((peak for peak in peaks if peak > 0), default=math.inf)
        return replace(outcome, gradient_sample=self.gradients.sample(scale), faintest_gradient=faintest)


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    if tracer is None:
        yield
        return
    # Sequence numbers count by thread, and on an accelerator backward has threads of its own.
    with torch.autograd.set_multithreading_enabled(False), tracer:
        yield
