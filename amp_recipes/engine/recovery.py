"""The life of a failed step: restore it, find the cause, apply a remedy, and run the batch again."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace

from amp_recipes.diagnosis.diagnostician import Diagnostician, guess
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.pin_search import WHOLE_MODEL
from amp_recipes.diagnosis.replay import MemoryShort, agreed, bad_fields, replay, replay_alone
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.ranks import SUM, CollectiveReached, OutOfStep
from amp_recipes.engine.apart import Apart
from amp_recipes.engine.divergence_watch import DivergenceWatch
from amp_recipes.engine.explanations import audit_gave_way, replay_left, replay_repeated, whole_numbers_changed
from amp_recipes.engine.outliers import judge_rescue
from amp_recipes.engine.remedies import Decision, Remedies
from amp_recipes.engine.step import Attempt, Step
from amp_recipes.incident import Cause
from amp_recipes.precision.pins.tf32 import allows_tf32
from amp_recipes.run.policy import Facts, Policy, Remedy, decide
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.torch_hooks.device_asserts import put_down_to
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_MOST_ROUNDS = 8  # one batch may need a pin for its forward pass, another for its backward pass, and a lower scale
_MOST_RETRIES = 3
_LAST_ROUND = 100  # whatever keeps a step failing, it ends


class Recovery:
    """Sees one failed step through. Every rank of the step takes the same path, since they share each outcome."""

    def __init__(
        self,
        step: Step,
        *,
        diagnosticians: Mapping[tuple[bool, int], Diagnostician],
        divergence: DivergenceWatch,
        remedies: Remedies,
        apart: Apart,
    ) -> None:
        self._step = step
        self._setup = step.setup
        self._parallel = step.setup.parallel
        self._record = step.setup.record
        self._policy: Policy = step.setup.options
        self._diagnosticians = diagnosticians
        self._apart = apart
        self._divergence = divergence
        self._remedies = remedies
        self._retries = 0
        self._had_incident = False
        self._said_left: set[str] = set()

    @property
    def _diagnostician(self) -> Diagnostician:
        """Ranks that take a step together must remember the same."""
        return self._diagnosticians[self._step.evaluating, self._step.ranks.size]

    def recover(self, attempt: Attempt) -> None:
        step = self._step
        step.state.refresh()
        step.recovering = True
        self._record.replaying = True
        try:
            if step.ranks.size < self._parallel.ranks.size:
                with self._replaying(attempt):
                    self._mind_the_others(attempt)
            with self._replaying(attempt):
                self._until_it_ends(attempt)
        except BaseException as error:  # as after Ctrl-C, when a checkpoint may follow
            put_down_to(attempt.error, error)
            with suppress(Exception):  # the device may be lost
                step.restore()
            raise
        finally:
            self._record.replaying = False
        attempt.error = None  # its traceback leads back to the step
        if left := self._newly_left():
            self._setup.journal.say(step.number, replay_left(left, step.work.stage, replayed=self._policy.replay))
        if self._policy.replay and not self._had_incident:
            self._say_what_ran_again()

    @contextmanager
    def _replaying(self, attempt: Attempt) -> Iterator[None]:
        step = self._step
        alone = step.ranks is not self._parallel.ranks
        with self._parallel.replaying(backward=not step.evaluating, abandoned=step.abandoned, alone=alone):
            try:
                yield
            except OutOfStep as out_of_step:
                out_of_step.error = attempt.error or out_of_step.error  # what it would raise without the guard
                raise

    def _say_what_ran_again(self) -> None:
        """Say it once for each name, after replays that found nothing, as those of an audit may."""
        said = self._step.state.companions.said_to_repeat
        if new := [name for name in self._repeated() if name not in said]:
            said.update(new)
            self._setup.journal.say(self._step.number, replay_repeated(new, self._step.work.stage))

    def _until_it_ends(self, attempt: Attempt) -> None:
        step = self._step
        drawn = RandomState(*step.state.devices)
        draws_anew = step.snapshot.random.would_draw_anew()
        for round_number in itertools.count():
            failure = self._failure_of(attempt)
            if round_number == 0 and any(step.ranks.gather(draws_anew)):
                step.replays_exactly = False
            if round_number == 0 and failure.forward_ok and not failure.ok and self._must_not_run_again():
                # A sound forward pass has left its mark, as without the guard. Do what a GradScaler does.
                self._policy = replace(self._policy, replay=False)
            has_new_pins = step.reads.carried.heard_news and self._apart.share()
            verdict = Verdict(Outcome()) if has_new_pins and self._policy.replay else None  # they may be its cure
            verdict = verdict or self._verdict_on(failure, hopeless=round_number >= _MOST_ROUNDS + step.ranks.size)
            decision = self._decide(verdict)
            remedy = decision.remedy
            self._restore()
            is_incident = decision.verdict.cause is not None
            self._had_incident |= is_incident
            left = self._newly_left() if is_incident else []
            self._remedies.resolve_step(step, decision, left, self._repeated() if is_incident else [])
            if remedy is Remedy.ROLL_BACK:
                return
            if remedy is Remedy.RETRY:
                self._retries += 1
            if round_number == _LAST_ROUND + step.ranks.size:
                self._remedies.resolve_step(step, replace(decision, remedy=Remedy.SKIP_EVERYWHERE), [], [])
            if len(step.skipping) == step.ranks.size or not self._policy.replay or remedy is Remedy.EXPLAIN:
                step.give_up()
                keeps_failing = max(self._record.skipped_in_a_row.values(), default=0) > 1
                if keeps_failing and decision.verdict.cause is not Cause.DATA:
                    drawn.restore()  # the random numbers themselves may be at fault, so stop repeating them
                return
            attempt.error = None  # its traceback leads back to the attempt
            attempt = step.attempt()
            if not attempt.failed:
                return

    def _mind_the_others(self, attempt: Attempt) -> None:
        """A step that began alone may have a collective after all, of which a replay would make one too many."""
        step = self._step
        error = attempt.error
        has_communicated = step.is_alone and step.has_communicated
        if has_communicated:
            self._policy = replace(self._policy, replay=False)
        if error is None or (not has_communicated and self._runs_alone(attempt)):
            return
        if not (step.is_alone and self._parallel.averages):
            raise error  # the other ranks wait in a collective of the step's own
        step.ranks = self._parallel.ranks  # it has raised before it could see that DDP would average
        if not step.catch_up(error, SUM):
            raise error

    def _runs_alone(self, attempt: Attempt) -> bool:
        """Whether the step that raised can run on this rank without meeting a collective."""
        step = self._step
        pins = {} if attempt.inspection.found.out_of_memory else WHOLE_MODEL
        try:
            with self._parallel.refusing_collectives():
                dirty = bool(bad_fields(step)) and replay_alone(step, Trial(trace=True)).blames_data
                trial = Trial(pins, backward=step.is_alone, eager=True, clean_batch=dirty)
                has_ended = replay_alone(step, trial).error is None
        except CollectiveReached:
            return False
        if not step.is_alone:
            return has_ended
        averages = self._parallel.averages
        return not averages and (has_ended or averages is False or not step.work.syncs_gradients)

    def _failure_of(self, attempt: Attempt) -> Outcome:
        """What the failed attempt showed, on any rank. The step is restored."""
        step = self._step
        if attempt.error is not None:
            # The other ranks wait in their next check.
            step.reads.after_forward(step.ranks, training=not step.evaluating, raised=True)
        if step.abandoned and not step.evaluating:  # a rank that raised may not have come to its function's no_sync
            step.work.syncs_gradients = all(step.ranks.gather(step.work.syncs_gradients))
        step.failure = attempt
        outcome = attempt.inspection.outcome()
        if step.shares_buffers and step.ranks.size > 1:  # DDP did so after the snapshot, and replays go round DDP
            step.shares_buffers = False
            self._parallel.share_buffers(step.snapshot.memento)
        self._restore()
        outcome = agreed(step, replace(outcome, bad_fields=bad_fields(step), audited=step.auditing))
        return self._end_audit(outcome) if outcome.audited and (outcome.ok or outcome.out_of_memory) else outcome

    def _end_audit(self, outcome: Outcome) -> Outcome:
        step = self._step
        if step.audits.by_replay and not outcome.out_of_memory:
            try:
                traced = replay(step, Trial(backward=True, trace=True, sample=True, reference=True))
                outcome = replace(outcome, overflows=traced.overflows, suspects=traced.suspects)
            except MemoryShort:
                outcome = Outcome(out_of_memory=True)
        if not step.evaluating:
            step.audits.end(None if outcome.out_of_memory else step.current.inspection.tracer, step.pins.mapping)
        step.audit_is_due = False
        if outcome.out_of_memory:
            self._setup.journal.say(step.number, audit_gave_way(step.work.stage))
            return Outcome()
        return replace(outcome, suspects=tuple(s for s in outcome.suspects if s.line not in step.audits.reported))

    def _verdict_on(self, failure: Outcome, *, hopeless: bool) -> Verdict:
        if (verdict := self._whole_numbers_kept(failure)) is not None:
            return verdict
        verdict = self._overflow_of_batch(failure) or self._explain(failure, hopeless=hopeless)
        if not self._divergence.explains(verdict, self._step):
            return verdict
        return Verdict(failure) if failure.ok else self._divergence.verdict(failure, shown_by=verdict)

    def _whole_numbers_kept(self, failure: Outcome) -> Verdict | None:
        """Give the incident for fields that were spared the host's cast, so that all ranks spare them."""
        step = self._step
        batch_cast = self._setup.precision.batch_cast
        by_rank = dict(zip(step.ranks.members, step.ranks.gather(batch_cast.changes), strict=True))
        batch_cast.changes = []
        ranks = tuple(rank for rank, changes in by_rank.items() if changes)
        if not ranks or not self._policy.replay:
            return None
        step.audit_is_due |= failure.audited  # what it has found is looked into next
        fields = tuple(dict.fromkeys(change.field for changes in by_rank.values() for change in changes))
        change = by_rank[ranks[0]][0]
        origin = Origin(OriginKind.COMPUTED, Site("", "_to_copy"), dtype=change.dtype)
        return Verdict(Outcome(), Cause.ROUNDING, origin, ranks, fields=fields, remark=whole_numbers_changed(change))

    def _overflow_of_batch(self, failure: Outcome) -> Verdict | None:
        """A field that is too large for the host's cast is spared it from now on, which is no incident."""
        step = self._step
        precision = self._setup.precision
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
        if step.evaluating or rescue.failure.ok or not self._policy.replay or self._setup.host.tuning:
            return None
        if record.course.rise is not None and record.course.rise.extreme:  # the batch before was no better
            return None
        outlier = judge_rescue(step, rescue, record.gradients, batch=record.batches, shards=self._parallel.shards)
        if outlier is None:
            return None
        old_loss = self._divergence.old_loss(step)
        update_is_at_fault = math.isfinite(old_loss) and not record.course.is_high(old_loss)
        return None if update_is_at_fault else outlier

    def _decide(self, verdict: Verdict) -> Decision:
        step = self._step
        skips_bad_updates = step.loss_scale is not None or self._parallel.holds_gradients
        has_diverged = verdict.cause is Cause.DIVERGENCE and not step.is_alone  # the ranks go back together
        facts = Facts(
            training=not step.evaluating,
            tuning=self._setup.host.tuning,
            has_masters=self._setup.precision.brings_autocast,
            can_roll_back=has_diverged and math.isfinite(self._divergence.old_loss(step)),
            rollbacks=self._record.rollbacks,
            is_sharded=step.is_sharded,
            fp32_share=step.pins.share(verdict.pins),
            skipped_in_a_row=dict(self._record.skipped_in_a_row),
            scaler_would_go_on=skips_bad_updates and self._record.gradients.is_established,
            batches_an_update=step.batches_an_update,
            unrestored=(self._policy.replay or not verdict.failure.forward_ok) and bool(self._unrestored()),
        )
        if decide(verdict, facts, self._policy) is Remedy.ASK_GRADIENTS:
            untried = step.tolerated.isdisjoint(verdict.ranks)
            usable = untried and self._diagnostician.gradients_usable(step, verdict, step.loss_scale)
            facts = replace(facts, gradients_usable=usable)
        remedy = decide(verdict, facts, self._policy)
        if remedy is Remedy.LOWER_SCALE and verdict.scale is not None and self._parallel.leave_overflow(verdict.scale):
            return self._decide(Verdict(Outcome()))
        if remedy in (Remedy.PIN, Remedy.LOWER_SCALE) and (outlier := self._as_outlier(verdict)):
            return self._decide(outlier)
        without_tf32 = remedy is Remedy.PIN and bool(verdict.pins) and not self._cures_in_tf32(verdict)
        return Decision(remedy=remedy, verdict=verdict, facts=facts, policy=self._policy, without_tf32=without_tf32)

    def _cures_in_tf32(self, verdict: Verdict) -> bool:
        """TF32 has fp32's range, but rounds as fp16 does."""
        step = self._step
        if verdict.rounding is not None or verdict.origin is None or not verdict.origin.overflowed:
            return False
        if not allows_tf32(step.state.device.type):
            return True
        scale = min(step.loss_scale.value, 1.0) if step.loss_scale is not None else None
        with suppress(MemoryShort):
            backward = verdict.failure.forward_ok and not step.evaluating
            return replay(step, Trial(verdict.pins, scale=scale, backward=backward, eager=True, keeps_tf32=True)).ok
        return False

    def _restore(self) -> None:
        if self._policy.replay or not self._step.evaluating:  # an evaluation that cannot run again must stand
            self._step.restore()

    def _must_not_run_again(self) -> bool:
        """Whether a step whose gradients have overflowed has an effect that a replay would repeat. A collective."""
        scale = self._step.loss_scale
        may_be_routine = scale is not None and any(value >= 1 for value in scale.lower_values())
        return bool(self._unrestored() or (may_be_routine and self._repeated()))

    def _unrestored(self) -> list[str]:
        """The names of the state that keeps what the failed step wrote, on any rank. A collective."""
        return self._of_all_ranks(self._step.snapshot.left)

    def _repeated(self) -> list[str]:
        """The names of what keeps the effect of every run, on any rank. A collective."""
        return self._of_all_ranks(self._step.snapshot.outside.repeated)

    def _of_all_ranks(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(itertools.chain.from_iterable(self._step.ranks.gather(list(names)))))

    def _newly_left(self) -> list[str]:
        new = [name for name in self._unrestored() if name not in self._said_left]
        self._said_left.update(new)
        return new
