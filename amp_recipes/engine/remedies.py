"""The one place where a remedy is applied and its incident is written. `policy.py` chooses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from amp_recipes.audit.schedule import Audits
from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.divergence import messages
from amp_recipes.engine import explanations
from amp_recipes.engine.divergence_watch import DivergenceWatch
from amp_recipes.engine.step import Step
from amp_recipes.incident import CALL, Action, Cause, Incident, Phase
from amp_recipes.reporting.messages.incidents import write_incident
from amp_recipes.run.host import Moment
from amp_recipes.run.policy import Facts, Policy, Remedy, decide
from amp_recipes.run.setup import Setup

_RUN_AGAIN = (Remedy.PIN, Remedy.RETRY, Remedy.LOWER_SCALE)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """A remedy for a failed step, with what it was chosen from. A pin may need to run ``without_tf32``."""

    remedy: Remedy
    verdict: Verdict
    facts: Facts
    policy: Policy
    without_tf32: bool


class Remedies:
    """A verdict comes from a failed step, from a check between two steps, or from outside the steps."""

    def __init__(self, setup: Setup, *, divergence: DivergenceWatch, audits: Audits) -> None:
        self._setup = setup
        self._record = setup.record
        self._journal = setup.journal
        self._divergence = divergence
        self._audits = audits

    def resolve_step(self, step: Step, decision: Decision, left: Sequence[str], repeated: Sequence[str]) -> None:
        """Act on a failed step that has been restored, but for the state ``left`` and the effects ``repeated``."""
        remedy = decision.remedy
        verdict = decision.verdict
        assert step.failure is not None
        error = step.failure.error
        if remedy is Remedy.RAISE:
            raise error or _error_of_another_rank(verdict.failure)
        self._apply(step, decision)
        if remedy is Remedy.ROLL_BACK:
            step.give_up()  # first, since that restores the buffers as they were before this batch
        traced = step.traced
        step.traced = []
        if verdict.cause is None:
            return

        self._journal.note_diagnosis(step.number, verdict, traced)
        done = explanations.what_was_done(
            verdict, remedy, decision.facts, decision.policy, has_updated=step.has_updated, left=left
        )
        if decision.policy.replay and repeated:
            done = f"{done} {explanations.what_ran_again(repeated)}".strip()
        if step.work.stage == CALL:
            done = explanations.what_became_of_call(verdict, remedy, decision.facts, left=[*left, *repeated])
        advice = step.pin_advice if "" in verdict.pins else None
        if verdict.cause is Cause.DIVERGENCE and not step.is_alone:
            done, advice = self._end_divergence(remedy, done, step.ranks)
        incident = self._write(verdict, remedy, Moment(step.number, step.position), step.work.stage, done, advice)
        if remedy is Remedy.STOP_UNRESTORED:
            self._record.ruined_by = incident
        # A step that raised has no result with which to wait for the other ranks.
        stops_at_once = remedy.action is Action.STOPPED and error is not None and step.evaluating
        shared = step.ranks.size == self._setup.parallel.ranks.size or stops_at_once
        self._journal.publish(incident, step.work.batch if incident.rank == step.ranks.rank else None, shared=shared)

    def resolve_between_steps(self, verdict: Verdict, facts: Facts, moment: Moment) -> None:
        """Act on a divergence, on an update that has corrupted the weights, or on a bad weight."""
        remedy = decide(verdict, facts, self._setup.options)
        if remedy.action is Action.SKIPPED:  # the host is tuning, and there is no batch to skip
            return
        advice = None
        if verdict.cause is Cause.DIVERGENCE:
            stops = remedy.action is Action.STOPPED
            done = "The run was stopped." if stops else "Nothing was changed; the run goes on."
            done, advice = self._end_divergence(remedy, done, self._setup.parallel.ranks)
        elif verdict.cause is Cause.OPTIMIZER:
            # A rank may have found the bad weight alone already.
            self._journal.unshared = [each for each in self._journal.unshared if each.cause is not Cause.STATE]
            if self._record.course.rise is not None:
                verdict = replace(verdict, remark=messages.story(self._record.course, (), None))
            has_masters = self._setup.precision.masters is not None or self._setup.parallel.holds_gradients
            if verdict.origin is not None and verdict.origin.dtype == "fp16" and not has_masters:
                advice = explanations.UPDATE_IN_FP16
            done = self._divergence.go_back() if remedy is Remedy.ROLL_BACK else self._stop_ruined_run()
        else:
            done = "The run was stopped, with the model as it was before this step."
        incident = self._write(verdict, remedy, moment, "train", done, advice)
        if verdict.cause is Cause.OPTIMIZER and remedy is not Remedy.ROLL_BACK:
            self._record.ruined_by = incident
        self._journal.publish(incident)

    def report(
        self, cause: Cause, message: str, *, stage: str, phase: Phase, module: str | None = "", cured: bool = False
    ) -> None:
        """Act on what belongs to no step, so that nothing can be run again."""
        host = self._setup.host
        action = decide(Verdict(Outcome(), cause), Facts(training=False), self._setup.options).action
        if cured and action is Action.REPORTED:
            action = Action.PINNED
        when = f"step {host.step}" if stage == "train" else f"step {host.step}, {stage}"
        incident = Incident(host.step, stage, phase, cause, module, None, None, action, f"{when}: {message}")
        self._journal.publish(replace(incident, **host.position._asdict()))

    def provisional(self) -> Callable[[], bool]:
        """Return a function that takes back all cures from now on, and tells whether there were pins among them."""
        record = self._record
        exempt = self._setup.state.exempt
        reported = self._audits.reported
        pins_before = record.pinned()
        exempt_before = set(exempt)
        reported_before = set(reported)

        def take_back() -> bool:
            exempt.intersection_update(exempt_before)
            reported.intersection_update(reported_before)
            if record.pinned() == pins_before:
                return False
            self._setup.precision.keep_only(*pins_before)
            return True

        return take_back

    def _apply(self, step: Step, decision: Decision) -> None:
        remedy = decision.remedy
        verdict = decision.verdict
        record = self._record
        if remedy is Remedy.PIN:
            self._setup.precision.pin(verdict.pins, verdict.fields, without_tf32=decision.without_tf32)
        elif remedy is Remedy.LOWER_SCALE:
            assert step.loss_scale is not None and verdict.scale is not None
            step.loss_scale.set(verdict.scale)
            if not step.is_alone:
                self._journal.note_scale(step.loss_scale)
            if not decision.policy.replay:
                for _ in step.ranks.members:
                    record.count_skip(None)
        elif remedy.action in (Action.SKIPPED, Action.ROLLED_BACK) or remedy is Remedy.STOP_OUT_OF_PATIENCE:
            is_futile = step.skipping.issuperset(verdict.ranks)  # what fails is the sum of earlier batches
            self._skip(step, verdict, everywhere=is_futile or remedy in (Remedy.SKIP_EVERYWHERE, Remedy.ROLL_BACK))
        elif remedy.action is Action.STOPPED and step.is_alone:  # it waits for the other ranks
            step.skipping.add(step.ranks.rank)
        elif remedy is not Remedy.RETRY and not verdict.failure.ok:  # tolerated, or a stop that waits for other ranks
            step.tolerated.update(verdict.ranks)

        step.state.exempt.update(verdict.harmless)
        if verdict.rounding is not None:
            step.audit_is_due = True  # for the next suspect
            if remedy is not Remedy.PIN:
                self._audits.reported.update(verdict.rounding.lines)
        if remedy in _RUN_AGAIN and decision.policy.replay and not step.evaluating:
            if not step.retried:
                record.count_retry()
            step.retried = True
            if verdict.failure.ok and verdict.rounding is None:
                record.until_audit = 1  # where one overflow hid, the next batch may hide another
        if verdict.memory_was_short and verdict.failure.ok:
            self._journal.say(step.number, explanations.audit_gave_way(step.work.stage))

    def _skip(self, step: Step, verdict: Verdict, *, everywhere: bool) -> None:
        record = self._record
        ranks = step.ranks.members if everywhere else verdict.ranks
        for rank in set(ranks) - step.skipping:
            record.count_skip(rank if verdict.outlier is None else None)
        if verdict.outlier is not None:
            record.gradients.note_outlier(record.batches)
        step.skipping.update(ranks)

    def _end_divergence(self, remedy: Remedy, done: str, ranks: Ranks) -> tuple[str, str]:
        """Roll back, or keep the last good checkpoint. Return what was done, in place of ``done``, and the advice."""
        options = self._setup.options
        spike = self._record.course.rise
        if spike is not None:
            spike.announced = True
        if remedy is Remedy.ROLL_BACK:
            return self._divergence.go_back(), messages.AFTER_ROLLBACK
        if remedy is Remedy.STOP and self._record.rollbacks >= options.max_rollbacks > 0:
            done = f"It has gone back {self._record.rollbacks} times already (max_rollbacks). {done}"
        path = ranks.gather(self._good_checkpoint(self._setup.host.checkpoints.keep_for_good))[0]
        return done, messages.advice(spike, messages.last_good(path), could_roll_back=self._divergence.could_roll_back)

    def _stop_ruined_run(self) -> str:
        way_back = messages.last_good(self._good_checkpoint(self._setup.host.checkpoints.last_good))
        way_back = way_back or "Resume from a checkpoint that was saved before the trouble began."
        return f"The run was stopped, and no further checkpoint is written. {way_back}"

    def _good_checkpoint(self, find: Callable[[], str | None]) -> str | None:
        self._divergence.end_update(is_last=True)  # its loss judges the newest checkpoint
        with self._journal.surviving("a copy of the last good checkpoint"):
            return find()
        return None

    def _write(
        self, verdict: Verdict, remedy: Remedy, moment: Moment, stage: str, done: str, advice: str | None
    ) -> Incident:
        return write_incident(
            verdict,
            remedy.action,
            self._setup.state.tree,
            step=moment.step,
            stage=stage,
            position=moment.position,
            done=done,
            several_ranks=self._setup.parallel.ranks.size > 1,
            advice=advice,
            label=self._journal.label,
        )


def _error_of_another_rank(failure: Outcome) -> Exception:
    if failure.out_of_memory:
        return torch.OutOfMemoryError(f"Rank {failure.rank} ran out of memory.")
    return RuntimeError(f"Rank {failure.rank} raised {failure.error}")
