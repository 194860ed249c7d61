"""Run a step again from its snapshot in another way, and say what came of it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from amp_recipes.diagnosis.inspection import Inspection
from amp_recipes.diagnosis.outcome import Outcome, Trial, agree
from amp_recipes.distributed.ranks import RankFailed, Ranks
from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import is_out_of_memory
from amp_recipes.numerics.slicing import sample
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.snapshot.gradients import Gradients
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.snapshot import Snapshot
from amp_recipes.torch_hooks.process_settings import without_compiling, without_warnings
from amp_recipes.tracing.tracer import tracing


class Replayable(Protocol):
    """What a diagnosis needs of a step.

    Attributes:
        skipping: Ranks that leave their batch out. They still run it, for the sake of its collectives.
        tolerated: Ranks whose non-finite result has been accepted.
        replays_exactly: If not, a gradient overflow that does not repeat is still the loss scale's.
        traced: What the traced replays have shown since the last verdict, for the report.
    """

    state: ModelState
    pins: Pins
    ranks: Ranks
    snapshot: Snapshot
    gradients: Gradients
    skipping: set[int]
    tolerated: set[int]
    evaluating: bool
    is_sharded: bool
    replays_exactly: bool
    traced: list[Outcome]

    @property
    def has_converged(self) -> bool:
        """Whether it trains, and the run's loss has fallen to a small part of its first level."""

    def begin_trial(self, trial: Trial) -> Inspection:
        """Restore the snapshot, and return what will look at the next run."""

    def run_trial(self) -> None:
        """Run the step so that it does not count."""

    def fail_together(self, error: Exception, *, out_of_memory: bool = False) -> NoReturn:
        """Raise :class:`RankFailed` on all ranks, wherever the others are in their diagnosis."""

    def gradient_factor(self) -> float:
        """Return the factor that the gradients carry."""

    def fields(self) -> dict[str, Tensor]:
        """Return the tensors of the batch, by name."""

    def results(self) -> dict[str, Tensor]:
        """Return what the latest trial gave beside its loss and its gradients, by name."""


class MemoryShort(Exception):
    """A replay ran out of memory on some rank, and so shows nothing. All ranks raise it together."""


def replay(step: Replayable, trial: Trial) -> Outcome:
    """Run ``trial`` on every rank, and give them all the same outcome."""
    try:
        try:
            own = replay_alone(step, trial)
        except Exception as error:  # the pins' wider weights take memory too
            if not is_out_of_memory(error):
                raise
            step.fail_together(error, out_of_memory=True)
        outcome = agreed(step, own)
    except RankFailed as failure:
        if not failure.out_of_memory:
            raise
        raise MemoryShort from None
    if outcome.out_of_memory:
        raise MemoryShort
    if trial.trace:
        step.traced.append(Outcome(origin=outcome.origin, ranges=None if trial.pins else outcome.ranges))
    return outcome


def replay_alone(step: Replayable, trial: Trial) -> Outcome:
    with _pinned(step, trial):
        inspection = step.begin_trial(trial)
        with without_warnings(), ExitStack() as stack:  # the first attempt has given the warnings
            if trial.eager or trial.trace:
                stack.enter_context(without_compiling())
            if trial.clean_batch:
                stack.enter_context(_clean_batch(step))
            if inspection.tracer is not None:
                stack.enter_context(inspection.tracer.watching_modules())
                stack.enter_context(tracing(inspection.tracer))
                # On top, so that the tracer's own ops do not pass through it.
                stack.enter_context(step.snapshot.copying_on_write(inspection.unobserved))
            try:
                step.run_trial()
            except (Exception, SystemExit) as error:  # a trial may well not work, which is a result like any other
                with inspection.unobserved():
                    inspection.error(error)
        outcome = inspection.outcome()
        return _measured(step, outcome) if trial.sample and outcome.ok else outcome


def agreed(step: Replayable, outcome: Outcome) -> Outcome:
    """Exchange this rank's ``outcome`` with the others, and return the one that all go by."""
    if step.ranks.rank in step.skipping:  # its gradients are those of earlier batches, whose sum may yet overflow
        outcome = Outcome(out_of_memory=outcome.out_of_memory, bad_gradients=outcome.bad_gradients)
    outcomes = step.ranks.gather(replace(outcome, rank=step.ranks.rank))
    if step.is_sharded:  # a bad value lands in one rank's shard, whichever rank made it
        bad = tuple(dict.fromkeys(path for each in outcomes for path in each.bad_gradients))
        outcomes = [replace(each, bad_gradients=bad) for each in outcomes]
    return agree(outcomes)


def bad_fields(step: Replayable) -> dict[str, tuple[int, ...]]:
    """Return the batch's non-finite fields, each with the samples in which it is. Restore the step first."""
    found = {}
    for name, field in step.fields().items():
        if not finite.is_finite(field):
            by_sample = field.dim() > 0 and finite.is_dense(field)
            bad = _bad_samples(field) if by_sample else torch.zeros(0)
            found[name] = tuple(bad.flatten().tolist())
    return found


def _bad_samples(field: Tensor) -> Tensor:
    return (~finite.computable(field).isfinite()).reshape(len(field), -1).any(1).nonzero()


@contextmanager
def _pinned(step: Replayable, trial: Trial) -> Iterator[None]:
    """Try the pins. A run may replace a buffer, so the model gets its own back before they retype anything."""
    if not trial.pins:
        yield
        return
    step.snapshot.restore()
    with step.pins.trying(trial.pins, keeps_tf32=trial.keeps_tf32):
        yield
        step.snapshot.restore()


@contextmanager
def _clean_batch(step: Replayable) -> Iterator[None]:
    dirty = [field.data for field in step.fields().values() if finite.is_dense(field) and not finite.is_finite(field)]
    originals = [field.clone() for field in dirty]
    try:
        for field in dirty:
            field.copy_(finite.computable(field).nan_to_num(0.5, 0.5, 0.5))
        yield
    finally:
        for field, original in reversed(list(zip(dirty, originals, strict=True))):
            field.copy_(original)


def _measured(step: Replayable, outcome: Outcome) -> Outcome:
    scale = step.gradient_factor()
    peaks = (finite.peak(gradient) / scale for gradient in step.gradients.present() if gradient.dim() > 1)
    faintest = min((peak for peak in peaks if peak > 0), default=math.inf)
    dense = {name: result for name, result in step.results().items() if finite.is_dense(result) and result.numel()}
    results = {(step.ranks.rank, name): sample(r.detach()).clone() for name, r in dense.items() if not r.is_complex()}
    gradients = step.gradients.sample(scale) if step.gradients.exist else None
    return replace(outcome, gradient_sample=gradients, faintest_gradient=faintest, results=results)
