"""The life of a failed step: roll back, find the cause, apply a remedy, and run the batch again."""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from dataclasses import replace

import torch

from amp_recipes.audit.audit import Audit
from amp_recipes.diagnosis.diagnostician import Diagnostician, guess
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.pin_search import WHOLE_MODEL
from amp_recipes.diagnosis.replay import MemoryShort, agreed, bad_fields, replay, replay_alone
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import CollectiveReached, OutOfStep
from amp_recipes.divergence.divergence import Divergence
from amp_recipes.engine.attempt import Attempt
from amp_recipes.engine.explanations import AUDIT_GAVE_WAY, what_was_done, what_was_left
from amp_recipes.engine.journal import Journal
from amp_recipes.engine.outliers import judge_rescue
from amp_recipes.engine.policy import Facts, Policy, Remedy, decide
from amp_recipes.engine.precision import Precision
from amp_recipes.engine.step import Step
from amp_recipes.incident import Action, Cause
from amp_recipes.reporting.messages.incidents import write_incident
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.torch_hooks.device_asserts import put_down_to

_MOST_ROUNDS = 8  # one batch may need a pin for its forward pass, another for its backward pass, and a lower scale
_MOST_RETRIES = 3


class Recovery:
    """Sees one failed step through. Every rank of the step takes the same path, since they share each outcome."""

    def __init__(
        self,
        step: Step,
        diagnostician: Diagnostician,
        divergence: Divergence,
        precision: Precision,
        parallel: Parallel,
        audit: Audit,
        journal: Journal,
        policy: Policy,
    ) -> None:
        self._step = step
        self._diagnostician = diagnostician
        self._precision = precision
        self._parallel = parallel
        self._audit = audit
        self._journal = journal
        self._record = journal.record
        self._policy = policy
        self._divergence = divergence
        self._retries = 0
        self._counted_as_retry = False
        self._said_left: set[str] = set()

    def recover(self, attempt: Attempt) -> None:
        step = self._step
        step.state.refresh()
        step.recovering = self._record.replaying = True
        try:
            abandoned = step.abandoned and step.ranks is self._parallel.ranks  # alone, it has not touched the wrapper
            with self._parallel.replaying(backward=not step.evaluating, abandoned=abandoned):
                try:
                    self._until_it_ends(attempt)
                except OutOfStep as out_of_step:
                    out_of_step.error = attempt.error or out_of_step.error  # what it would raise without the guard
                    raise
        except BaseException as error:  # as after Ctrl-C, when a checkpoint may follow
            put_down_to(attempt.error, error)
            with suppress(Exception):  # the device may be lost
                step.restore()
            raise
        finally:
            self._record.replaying = False
        if left := self._newly_left():
            outcome = "run again" if self._policy.replay else "dropped for its overflow, as by a GradScaler"
            self._journal.say(step.number, f"the batch was {outcome}. {what_was_left(left)}")

    def _until_it_ends(self, attempt: Attempt) -> None:
        step = self._step
        drawn = RandomState(self._step.ranks.device)
        among_others = step.ranks.size < self._parallel.ranks.size
        if attempt.error is not None and among_others and not self._runs_alone(attempt):
            raise attempt.error  # the other ranks wait in a collective of the step's own
        for round_number in itertools.count():
            failure = self._failure_of(attempt)
            if round_number == 0 and failure.forward_ok and not failure.ok and self._unrestored():
                # A sound forward pass has left its mark, as without the guard. Do what a GradScaler does.
                self._policy = replace(self._policy, replay=False)
            hopeless = round_number >= _MOST_ROUNDS + step.ranks.size
            verdict = self._overflow_of_batch(failure) or self._explain(failure, hopeless=hopeless)
            if self._divergence.explains(verdict, step):
                verdict = Verdict(failure) if failure.ok else self._divergence.verdict(failure, shown_by=verdict)
            remedy, facts = self._decide(verdict)
            if remedy in (Remedy.PIN, Remedy.LOWER_SCALE) and (outlier := self._as_outlier(verdict)):
                verdict = outlier
                remedy, facts = self._decide(verdict)
            self._apply(remedy, verdict, attempt)
            if remedy is Remedy.ROLL_BACK:
                step.give_up()  # first, since that restores the buffers as they were before this batch
                return self._publish(remedy, verdict, facts, attempt)
            if verdict.cause is not None:
                self._publish(remedy, verdict, facts, attempt)
            if len(step.skipping) == step.ranks.size or not self._policy.replay or remedy is Remedy.EXPLAIN:
                step.give_up()
                if verdict.cause is not Cause.DATA and max(self._record.skipped_in_a_row.values(), default=0) > 1:
                    drawn.restore()  # the random numbers themselves may be at fault, so stop repeating them
                return
            attempt.error = None  # its traceback leads back to the attempt
            if not (attempt := step.attempt()).failed:
                return

    def _runs_alone(self, attempt: Attempt) -> bool:
        """Whether the evaluation that raised can run on this rank without meeting a collective."""
        step = self._step
        pins = {} if attempt.inspection.found.out_of_memory else WHOLE_MODEL
        try:
            with self._parallel.refusing_collectives():
                dirty = bool(bad_fields(step)) and replay_alone(step, Trial(trace=True)).blames_data
                return replay_alone(step, Trial(pins, eager=True, clean_batch=dirty)).error is None
        except CollectiveReached:
            return False

    def _failure_of(self, attempt: Attempt) -> Outcome:
        """What the failed attempt showed, on any rank. The step is rolled back."""
        step = self._step
        if attempt.error is not None:
            step.announce_error()
        step.failure = attempt.inspection
        outcome = attempt.inspection.outcome()
        if step.shares_buffers and step.ranks.size > 1:  # DDP did so after the snapshot, and replays go round DDP
            step.shares_buffers = False
            self._parallel.share_buffers(step.snapshot.memento)
        self._roll_back()
        outcome = agreed(step, replace(outcome, bad_fields=bad_fields(step), audited=step.auditing))
        return self._end_audit(outcome) if outcome.audited and (outcome.ok or outcome.out_of_memory) else outcome

    def _end_audit(self, outcome: Outcome) -> Outcome:
        step = self._step
        if self._audit.by_replay and not outcome.out_of_memory:
            try:
                traced = replay(step, Trial(backward=True, trace=True, sample=True, reference=True))
                outcome = replace(outcome, overflows=traced.overflows, suspects=traced.suspects)
            except MemoryShort:
                outcome = Outcome(out_of_memory=True)
        self._audit.end(step.work, None if outcome.out_of_memory else step.current.inspection.tracer, step.pins.mapping)
        step.audit_is_due = False
        if outcome.out_of_memory:
            self._journal.say(step.number, AUDIT_GAVE_WAY)
            return Outcome()
        return replace(outcome, suspects=tuple(s for s in outcome.suspects if s.line not in self._audit.reported))

    def _overflow_of_batch(self, failure: Outcome) -> Verdict | None:
        """A field that is too large for the host's cast is spared it from now on, which is no incident."""
        step = self._step
        precision = self._precision
        found = [] if failure.ok else precision.batch_cast.overflowed(precision.fp32_fields)
        if not (fields := list(itertools.chain.from_iterable(step.ranks.gather(found)))):
            return None
        precision.pin({}, fields)
        return Verdict(Outcome()) if self._policy.replay else None

    def _explain(self, failure: Outcome, *, hopeless: bool) -> Verdict:
        step = self._step
        scale = self._step.loss_scale
        if failure.out_of_memory:  # in an attempt that ran as it would without the guard
            return Verdict(failure)
        if not self._policy.replay:
            hint = "Replays are off; with replay=True the guard would locate it."
            return guess(step, failure, scale, "" if self._unrestored() else hint)
        if hopeless or self._retries >= _MOST_RETRIES:
            return guess(step, failure, None, "It keeps failing, though replays without the step's hooks do not.")
        return self._diagnostician.explain(step, failure, scale)

    def _as_outlier(self, rescue: Verdict) -> Verdict | None:
        step = self._step
        record = self._record
        if step.evaluating or rescue.failure.ok or not self._policy.replay or self._journal.tuning:
            return None
        if record.course.rise is not None and record.course.rise.extreme:  # the batch before was no better
            return None
        outlier = judge_rescue(step, rescue, record.gradients, batch=record.batches, shards=self._parallel.shards)
        return None if outlier is None or self._is_ordinary_for_old_weights() else outlier

    def _is_ordinary_for_old_weights(self) -> bool:
        """If so, an update has damaged the weights, and the batch is not at fault."""
        step = self._step
        rollbacks = self._divergence.rollbacks
        if rollbacks is None or not self._divergence.can_roll_back:
            return False
        loss = rollbacks.old_loss(step) * step.work.loss_factor / step.ranks.size
        return math.isfinite(loss) and not self._record.course.is_high(loss)

    def _decide(self, verdict: Verdict) -> tuple[Remedy, Facts]:
        step = self._step
        facts = Facts(
            training=not step.evaluating,
            tuning=self._journal.tuning,
            has_masters=self._precision.masters is not None,
            can_roll_back=verdict.cause is Cause.DIVERGENCE and self._divergence.old_weights_are_finite(step),
            rollbacks=self._record.rollbacks,
            is_sharded=step.is_sharded,
            fp32_share=step.pins.share(verdict.pins),
            skipped_in_a_row=dict(self._record.skipped_in_a_row),
            scaler_would_go_on=step.loss_scale is not None and self._record.gradients.is_established,
            unrestored=(self._policy.replay or not verdict.failure.forward_ok) and bool(self._unrestored()),
        )
        if decide(verdict, facts, self._policy) is Remedy.ASK_GRADIENTS:
            untried = step.tolerated.isdisjoint(verdict.ranks)
            usable = untried and self._diagnostician.gradients_usable(step, verdict, step.loss_scale)
            facts = replace(facts, gradients_usable=usable)
        return decide(verdict, facts, self._policy), facts

    def _apply(self, remedy: Remedy, verdict: Verdict, attempt: Attempt) -> None:
        step = self._step
        record = self._record
        failure = verdict.failure
        self._roll_back()
        if remedy is Remedy.RAISE:
            raise attempt.error or _error_of_another_rank(failure)
        if remedy is Remedy.PIN:
            self._precision.pin(verdict.pins, verdict.fields)
        elif remedy is Remedy.RETRY:
            self._retries += 1
        elif remedy is Remedy.LOWER_SCALE:
            assert step.loss_scale is not None and verdict.scale is not None
            step.loss_scale.set(verdict.scale)
            self._journal.note_scale(step.loss_scale)
            if not self._policy.replay:
                for _ in step.ranks.members:
                    record.count_skip(None)
        elif remedy.action in (Action.SKIPPED, Action.ROLLED_BACK) or remedy is Remedy.STOP_OUT_OF_PATIENCE:
            ranks = step.ranks.members if remedy in (Remedy.SKIP_EVERYWHERE, Remedy.ROLL_BACK) else verdict.ranks
            for rank in set(ranks) - step.skipping:
                record.count_skip(rank if verdict.outlier is None else None)
            if verdict.outlier is not None:
                record.gradients.note_outlier(record.batches)
            step.skipping.update(ranks)
        elif not failure.ok:  # tolerated, or a stop that waits for the other ranks
            step.tolerated.update(verdict.ranks)
        step.state.exempt.update(verdict.harmless)
        if verdict.rounding is not None:
            self._audit.reported.update(verdict.rounding.lines if remedy is not Remedy.PIN else ())
            step.audit_is_due = True  # for the next suspect
        if not step.evaluating and self._policy.replay and remedy in (Remedy.PIN, Remedy.RETRY, Remedy.LOWER_SCALE):
            if not self._counted_as_retry:
                record.count_retry()
            self._counted_as_retry = True
            if failure.ok and verdict.rounding is None:
                record.audit_in(1)  # where one overflow hid, the next batch may hide another
        if verdict.memory_was_short and failure.ok:
            self._journal.say(step.number, AUDIT_GAVE_WAY)

    def _publish(self, remedy: Remedy, verdict: Verdict, facts: Facts, attempt: Attempt) -> None:
        step = self._step
        world = self._parallel.ranks.size
        left = self._newly_left()
        done = what_was_done(verdict, remedy, facts, self._policy, has_updated=step.has_updated, left=left)
        advice = step.pin_advice if "" in verdict.pins else None
        if verdict.cause is Cause.DIVERGENCE:
            done, advice = self._divergence.conclude(remedy, done)
        incident = write_incident(
            verdict,
            remedy.action,
            step.state.tree,
            step=step.number,
            stage=step.work.stage,
            position=step.position,
            done=done,
            several_ranks=world > 1,
            advice=advice,
        )
        if remedy is Remedy.STOP_UNRESTORED:
            self._record.ruined_by = incident
        # A step that raised has no result with which to wait for the other ranks.
        shared = step.ranks.size == world or (remedy.action is Action.STOPPED and attempt.error is not None)
        self._journal.publish(incident, step.work.batch if incident.rank == step.ranks.rank else None, shared=shared)

    def _roll_back(self) -> None:
        if self._policy.replay or not self._step.evaluating:  # an evaluation that cannot run again must stand
            self._step.restore()

    def _unrestored(self) -> list[str]:
        """The names of the state that keeps what the failed step wrote, on any rank. A collective."""
        by_rank = self._step.ranks.gather(list(self._step.snapshot.left))
        return list(dict.fromkeys(itertools.chain.from_iterable(by_rank)))

    def _newly_left(self) -> list[str]:
        new = [name for name in self._unrestored() if name not in self._said_left]
        self._said_left.update(new)
        return new


def _error_of_another_rank(failure: Outcome) -> Exception:
    if failure.out_of_memory:
        return torch.OutOfMemoryError(f"Rank {failure.rank} ran out of memory.")
    return RuntimeError(f"Rank {failure.rank} raised {failure.error}")
