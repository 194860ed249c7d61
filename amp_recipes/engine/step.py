"""One batch under the guard: the host's `Work`, and the `Step` that runs it from a snapshot as often as needed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from amp_recipes.audit.schedule import Audits
from amp_recipes.diagnosis.inspection import Inspection, may_be_numerical
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.replay import bad_fields
from amp_recipes.distributed.ranks import GATHER, SUM, OutOfStep, RankFailed, is_from_collective
from amp_recipes.distributed.roll_call import roll_call
from amp_recipes.engine.accumulation import Accumulation
from amp_recipes.engine.explanations import audit_took_long
from amp_recipes.engine.reads import Reads
from amp_recipes.incident import CALL
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.numerics.ops import is_out_of_memory
from amp_recipes.run.host import save_settings
from amp_recipes.run.setup import Setup
from amp_recipes.snapshot.companions import Entry
from amp_recipes.snapshot.slots import Slot
from amp_recipes.snapshot.snapshot import Snapshot
from amp_recipes.torch_hooks.device_asserts import is_lost
from amp_recipes.torch_hooks.private_tensors import next_hook_number
from amp_recipes.tracing.tracer import tracing


class Work(ABC):
    """One batch's forward and backward passes, which the engine may run several times.

    Attributes:
        inputs: The batch, by the names that messages use. It is restored before each replay.
        arguments: The places from which each run takes its arguments, if any of those may be an iterator.
        function: The user's code that it runs, from which the step's companions are found.
        stage: As in :class:`Incident`. In any but ``"train"``, a batch is never skipped.
        kind: Batches of one kind run the same code, and share their audits.
        weights: Those whose gradients are checked and restored.
        spared: Objects whose changes are never undone.
        syncs_gradients: False while gradients are accumulated without averaging them over the ranks.
        loss_factor: By which the host has divided the loss, for accumulation.
        unscales_gradients: Whether the gradients are unscaled after each backward pass, not at the update.
        may_run_alone: Whether a rank can do without the others if the wrapper averages nothing in it.
        ends_with_check: Whether on several ranks a ``check_loss`` follows each backward pass before any update does.
    """

    inputs: Mapping[str, Any]
    arguments: Sequence[Slot] = ()
    function: Any = None
    stage = "train"
    kind: Hashable = None
    weights: Sequence[Tensor] = ()
    spared: Sequence[Any] = ()
    syncs_gradients = True
    loss_factor = 1
    unscales_gradients = False
    may_run_alone = False
    ends_with_check = False

    @property
    def batch(self) -> Any:
        """What is saved of a failed step."""
        return next(iter(self.inputs.values())) if len(self.inputs) == 1 else dict(self.inputs)

    @abstractmethod
    def run(self, step: Step) -> None:
        """Run the batch once, with the calls that `checks.py` lists.

        If ``step.trial`` is set this run will not count, so it may leave out the user's hooks.
        """

    def restore(self, step: Step) -> None:  # noqa: B027
        """Undo what the last run did to the host's own state."""

    def salvage(self, step: Step) -> bool:
        """The batch is skipped on all ranks. Return True if it ran once more all the same, and that run must stay."""
        return False


class Abandon(BaseException):
    """Leaves a run of the work early. Not an ``Exception``, so that the user's code cannot catch it."""


@dataclass
class Attempt:
    """One run of the work, and what it has shown so far.

    Attributes:
        trial: How it differs from the real step; None if it may count.
        failed: On any rank.
        error: The exception that it raised on this rank.
        recoverable: Whether an exception could still be undone, and the other ranks be told of it.
        losses: One for each backward pass: the sum over the ranks, or in a trial this rank's own.
        gradient_norms: Unscaled, one for each backward pass: that of all ranks, or in a trial this rank's own.
        unshared_norm: That of the latest pass on this rank, if it waits for the next check of a loss.
        results: What a trial of an evaluation has returned and logged, by the names that messages use.
    """

    inspection: Inspection
    trial: Trial | None = None
    failed: bool = False
    error: BaseException | None = None
    recoverable: bool = True
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    unshared_norm: float | None = None
    results: Mapping[str, Tensor] = field(default_factory=dict)


class Step:
    """Runs a :class:`Work`, and restores all that it has changed. It is :class:`Replayable`.

    Attributes:
        began_syncing: Whether averaging was on as it began. A function may yet turn it off by itself.
        current: The attempt or trial that is running, or ran last.
        failure: The latest attempt that failed.
        counted: Whether an attempt has counted, on any rank.
        recovering: Whether the first attempt failed.
        retried: Whether the run's totals count this step among those that were run again.
        abandoned: Whether an attempt has raised, on any rank.
        is_dropped: Whether the run goes on without this rank's batch.
        has_updated: Whether an optimizer has stepped within the batch.
        pin_advice: How to do without a pin of ``""``, if the host knows better than ``keep_in_fp32``.
    """

    current: Attempt

    def __init__(
        self, work: Work, setup: Setup, *, reads: Reads, audits: Audits, accumulation: Accumulation, alone: bool
    ) -> None:
        parallel = setup.parallel
        self.work = work
        self.setup = setup
        self.reads = reads
        self.audits = audits
        self.began_syncing = work.syncs_gradients
        self._accumulation = accumulation
        self.state = setup.state
        self.pins = setup.precision.pins
        self.number = setup.host.step
        self.position = setup.host.position
        self.evaluating = work.stage != "train"
        self.loss_scale = None if self.evaluating else setup.precision.scale

        # Ranks may evaluate unequal numbers of batches, so each is on its own until a collective shows otherwise.
        self.ranks = parallel.alone if alone or (self.evaluating and not parallel.gathers_weights) else parallel.ranks
        self.is_sharded = parallel.is_sharded
        self.shares_buffers = parallel.shares_buffers
        self._wrapper_talks = parallel.talks_before_forward
        self._collectives = roll_call().collectives_outside_checks() if parallel.ranks.size > 1 else None

        entry = Entry(work.function, work.inputs, work.kind, work.arguments)
        self.snapshot = Snapshot(self.state, entry, training=bool(work.weights), spared=work.spared)
        self.gradients = parallel.gradients_of(work.weights, in_fp32=accumulation.sums_in_fp32)
        self._settings = None if self.evaluating else save_settings(setup.host)
        self._restore_whole_gradients = None if self.evaluating else parallel.keep_whole_gradients()
        self._first_scale = self._scale_for(None)
        self._scale_at_mark = 1.0

        self.audit_is_due = audits.begin(work.kind, work.inputs, training=not self.evaluating)
        self.replays_exactly = not parallel.compresses
        self.skipping: set[int] = set()
        self.tolerated: set[int] = set()
        self.traced: list[Outcome] = []
        self.failure: Attempt | None = None
        self.pin_advice: str | None = None
        self.counted = False
        self.recovering = False
        self.retried = False
        self.abandoned = False
        self.is_dropped = False
        self.has_updated = False

    @property
    def trial(self) -> Trial | None:
        return self.current.trial

    @property
    def failed(self) -> bool:
        """Whether the running attempt has failed so far, on any rank."""
        return self.current.failed

    @property
    def may_count(self) -> bool:
        """Whether this run is no trial, and has been healthy so far."""
        return self.current.trial is None and not self.current.failed

    @property
    def scale(self) -> float:
        """What the loss is multiplied by in the current run."""
        return self._scale_for(self.current.trial)

    @property
    def auditing(self) -> bool:
        return self.audit_is_due and len(self.skipping) < self.ranks.size

    @property
    def averages(self) -> bool:
        """Whether DDP averages the gradients in this step, which after a replay must be done by hand."""
        return self.ranks.size > 1 and not (self.evaluating or self.is_sharded) and self.work.syncs_gradients

    @property
    def is_alone(self) -> bool:
        """Whether it trains, and the other ranks take no part in its checks."""
        return not self.evaluating and self.ranks is not self.setup.parallel.ranks

    @property
    def has_communicated(self) -> bool:
        """Whether there has been a collective in it that was not the guard's."""
        return self._collectives is not None and self._collectives != roll_call().collectives_outside_checks()

    @property
    def could_have_been_alone(self) -> bool:
        """Whether it was healthy, and the wrapper had no part in any collective that it made."""
        is_unaveraged = self.work.may_run_alone and self.ranks.size > 1 and not self.recovering
        return is_unaveraged and self.setup.parallel.averages is False and not self._wrapper_talks

    @property
    def batches_an_update(self) -> int:
        """How many the host accumulates, as it says or as was seen."""
        return max(self.work.loss_factor, self._accumulation.most)

    @property
    def has_converged(self) -> bool:
        return not self.evaluating and self.setup.record.course.has_converged

    def batch_loss(self, summed_over_ranks: float) -> float:
        """Return the mean loss of the ranks, as it was before the host divided it for accumulation."""
        return summed_over_ranks * self.work.loss_factor / self.ranks.size

    # For the engine

    def attempt(self) -> Attempt:
        """Run the work so that it counts if it is healthy on all ranks."""
        if self.recovering:
            self.restore()
        traces = self.auditing and not self.audits.by_replay
        how = Trial(trace=traces, samples_loops=True, sample=True, reference=self.setup.options.replay)
        inspection = self._inspect(how)
        attempt = Attempt(inspection)
        self.current = attempt
        self.setup.parallel.begin_run(trains=not self.evaluating)
        try:
            with (
                self.snapshot.attempt(),
                tracing(inspection.tracer),
                self.audits.sparing_backward(inspection.tracer),
                nullcontext() if self.evaluating else self.reads.readings.activations(self.state.tree),
            ):
                self._run_work()
        except Abandon:
            pass
        except BaseException as error:
            self.join_if_needed()
            if not (attempt.recoverable and self._may_recover_from(error)):
                self.setup.parallel.leave()
                raise
            inspection.error(error)
            inspection.release(error)
            if not self.catch_up(error, SUM):
                raise
            attempt.error = error
            attempt.failed = True
            self.abandoned = True
        if not attempt.failed:
            self._accept(inspection)
        return attempt

    def restore(self, trial: Trial | None = None) -> None:
        """Restore everything, with the gradients so far at the scale of the next run."""
        precision = self.setup.precision
        scale = self._scale_for(trial)
        self.setup.parallel.reshard()
        self.work.restore(self)
        self.snapshot.restore()
        precision.batch_cast.spare(self.fields().values(), [*precision.fp32_fields, *(trial.fields if trial else ())])
        if self._settings is not None:
            self._settings.restore()
        self.gradients.restore(1.0 if self.work.unscales_gradients else scale / self._scale_at_mark)
        if self._restore_whole_gradients is not None:
            self._restore_whole_gradients(scale / self._first_scale)
        torch.clear_autocast_cache()  # if autocast is on around the step, it holds the casts of the last run

    def give_up(self) -> None:
        """End the step without an attempt that counts."""
        if self.evaluating or (self.setup.options.replay and self.work.salvage(self)):
            return
        self.restore()
        self.is_dropped = True
        if self.averages:
            self.ranks.average_gradients(self.gradients.weights)
        self.setup.parallel.reduce_whole_gradients()

    def join_if_needed(self) -> None:
        """If DDP averages after all, or an evaluation took part in a collective, all ranks are in the step."""
        if self.recovering or self.ranks is self.setup.parallel.ranks:
            return
        if self.has_communicated if self.evaluating else self.setup.parallel.averages:
            self.ranks = self.setup.parallel.ranks
            self.current.losses.clear()  # what it has read so far differs from rank to rank
            self.current.gradient_norms.clear()

    def end_trial_if_another_rank_raised(self) -> None:
        if self.setup.parallel.any_trial_raised(self.ranks, here=False):
            raise Abandon

    # For the diagnosis

    def begin_trial(self, trial: Trial) -> Inspection:
        self.restore(trial)
        inspection = self._inspect(trial, earlier=self.failure.inspection if self.failure else None)
        self.current = Attempt(inspection, trial)
        return inspection

    def run_trial(self) -> None:
        parallel = self.setup.parallel
        parallel.begin_run(trains=False)
        with suppress(Abandon):
            try:
                self._run_work()
            except (Exception, SystemExit) as error:
                with self.unobserved():
                    if not self.catch_up(error, GATHER):
                        raise OutOfStep(error) from None
                    parallel.any_trial_raised(self.ranks, here=True)
                raise
            else:
                with self.unobserved():
                    self.end_trial_if_another_rank_raised()
            finally:
                with self.unobserved():
                    parallel.reshard()

    def fail_together(self, error: Exception, *, out_of_memory: bool = False) -> NoReturn:
        if not self.catch_up(error, GATHER):
            raise OutOfStep(error) from None
        failure = RankFailed(f"{type(error).__name__}: {error}", out_of_memory)
        self.ranks.gather(failure)
        raise failure

    def gradient_factor(self) -> float:
        return 1.0 if self.work.unscales_gradients else self.scale

    def fields(self) -> dict[str, Tensor]:
        inputs = {**self.work.inputs, **self.snapshot.drawn()}
        return {name: tensor for root, value in inputs.items() for name, tensor in named_tensors(value, root)}

    def results(self) -> dict[str, Tensor]:
        """An evaluation may also keep its results in the model, for the end of the epoch."""
        return {**self.current.results, **self.state.stored_results(attributes=self.evaluating)}

    # For the work

    def unobserved(self) -> AbstractContextManager[Any]:
        """Hide from the tracer what is not the model's work."""
        return self.current.inspection.unobserved()

    def mark_gradients(self) -> None:
        """Make the gradients as they are now the ones that :meth:`restore` brings back."""
        self.gradients.mark()
        self._scale_at_mark = self._scale_for(None)

    def note_update(self, weights: list[Tensor]) -> None:
        """An optimizer is about to step ``weights`` within the batch, which cannot be undone."""
        self.has_updated = True
        self.replays_exactly = False
        self.gradients.release(weights)

    def commit(self) -> None:
        """The attempt has passed its last check. An exception from here on is the host's to handle."""
        self.current.recoverable = False

    @contextmanager
    def casting_inputs(self, advice: str) -> Iterator[None]:
        """Go around a cast that the host makes by itself. If it overflows, the incident gives ``advice``."""
        inspection = self.current.inspection
        before = len(inspection.overflows())
        yield
        if len(inspection.overflows()) > before:
            self.pin_advice = advice

    def catch_up(self, error: BaseException, check: str) -> bool:
        """Whether all ranks are sure to make that kind of ``check`` next, though this one has raised."""
        if self.ranks.size == 1:
            return True
        if is_from_collective(error) or is_lost(error):
            self.setup.parallel.leave()
            return False
        return self.setup.parallel.catch_up(check)

    def _run_work(self) -> None:
        first_hook = next_hook_number()
        try:
            self.work.run(self)
        except BaseException:
            self.snapshot.note_broken_off(first_hook)
            raise

    def _scale_for(self, trial: Trial | None) -> float:
        if trial is not None and trial.scale:
            return trial.scale
        return self.loss_scale.value if self.loss_scale else 1.0

    def _inspect(self, how: Trial, earlier: Inspection | None = None) -> Inspection:
        return Inspection(
            self.state,
            self.snapshot,
            evaluating=self.evaluating,
            tracer=self.audits.tracer(how, self.fields()) if how.trace else None,
            earlier=earlier,
            judges_forward=self.ranks.rank not in self.tolerated and not how.only_backward,
            locates=not how.pins,
        )

    def _may_recover_from(self, error: BaseException) -> bool:
        if is_out_of_memory(error):  # an audit gives way; in a recovery the other ranks must hear of it
            return self.auditing or self.recovering
        if not (self.setup.options.replay and may_be_numerical(error)):
            return False
        with self.unobserved():
            if self.work.stage == CALL and self.current.inspection.is_signal(error) and not bad_fields(self):
                return False  # as from a layer that keeps its input and ends the pass; a restore would lose that input
        return bool(self.setup.precision.dtypes or not self.current.inspection.found.ok or bad_fields(self))

    def _accept(self, inspection: Inspection) -> None:
        if inspection.tracer is not None and self.audits.is_first_long_one(inspection.tracer):
            self.setup.journal.say(self.number, audit_took_long(inspection.tracer.seconds, self.work.stage))
        self.counted = len(self.skipping) < self.ranks.size
        if self.auditing and not self.evaluating:
            self.audits.end(inspection.tracer, self.pins.mapping)
        elif self.auditing and inspection.tracer is not None:
            self.setup.journal.note_range(self.number, inspection.tracer.meter.report())
        if self.ranks.rank in self.skipping:
            self.snapshot.restore(parameters=False, random=False)  # the ranks' weights must stay the same
            self.is_dropped = True
        elif self.ranks.rank in self.tolerated and not self.evaluating:
            self.snapshot.restore_corrupt_metrics()
