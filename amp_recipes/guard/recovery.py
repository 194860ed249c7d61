"""The life of a failed step: roll back, find the cause, apply a remedy, and run the batch again."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch

from amp_recipes.guard.explanations import AUDIT_GAVE_WAY, what_was_done, what_was_left
from amp_recipes.guard.step import GuardedStep
from amp_recipes.numerics.device_asserts import is_lost
from amp_recipes.numerics.diagnosis.diagnostician import guess
from amp_recipes.numerics.diagnosis.messages import write_incident
from amp_recipes.numerics.diagnosis.outcome import Outcome
from amp_recipes.numerics.diagnosis.verdict import Remedy, Verdict, decide
from amp_recipes.numerics.incident import Cause
from amp_recipes.numerics.random_state import RandomState

_MOST_ROUNDS = 8  # one batch may need a pin for its forward pass, another for its backward pass, and a lower scale
_MOST_RETRIES = 3


class Recovery:
    """Sees one failed step through. Every rank of the step takes the same path, since they share each outcome."""

    def __init__(self, step: GuardedStep) -> None:
        self._step, self._run, self._record = step, step.run, step.run.record
        self._training = not step.evaluating
        self._scale = step.run.precision.scale if self._training else None
        self._diagnostician = step.run.diagnosticians[step.evaluating, step.ranks.size]
        self._retries = 0
        self._said_left: set[str] = set()
        self._counted_as_retry = False

    def see_through(self) -> bool:
        """Return whether the batch counted in the end, on any rank."""
        step = self._step
        drawn = RandomState(step.ranks.device)
        with step.recovery():
            for round_number in itertools.count():
                verdict = self._explain(step.outcome(), hopeless=round_number >= _MOST_ROUNDS + step.ranks.size)
                verdict, remedy = self._choose(verdict)
                self._apply(verdict, remedy)
                if len(step.skipping) == step.ranks.size or not self._run.policy.replay:
                    step.give_up()
                    if verdict.cause is not Cause.DATA and max(self._record.skipped_in_a_row.values(), default=0) > 1:
                        drawn.restore()  # the random numbers themselves may be at fault, so stop repeating them
                    return False
                if step.attempt():
                    break
        if left := self._newly_left():
            self._run.journal.say(f"step {step.number}: the batch was run again. {what_was_left(left)}")
        return True

    def _explain(self, failure: Outcome, *, hopeless: bool) -> Verdict:
        step = self._step
        if failure.out_of_memory:  # in an attempt that runs as it would without the guard
            raise step.error or torch.OutOfMemoryError(f"Rank {failure.rank} ran out of memory.")
        if not self._run.policy.replay:
            return guess(step, failure, self._scale, "Replays are off; with replay=True the guard would locate it.")
        if hopeless or self._retries >= _MOST_RETRIES:
            return guess(step, failure, None, "It keeps failing, though replays without the step's hooks do not.")
        try:
            return self._diagnostician.explain(step, failure, self._scale)
        except Exception as error:
            if is_lost(error):
                raise
            return guess(step, failure, self._scale, f"The diagnosis itself failed: {type(error).__name__}: {error}.")

    def _choose(self, verdict: Verdict) -> tuple[Verdict, Remedy]:
        step, record = self._step, self._record
        policy = self._run.policy
        if verdict.failure.error and self._run.precision.masters is not None:
            policy = replace(policy, may_pin=True)  # the masters' own autocast may be what the op refuses
        remedy = decide(
            verdict,
            policy,
            training=self._training,
            share=step.pins.share(verdict.pins),
            lands=lambda: (
                step.tolerated.isdisjoint(verdict.ranks) and self._diagnostician.lands(step, verdict, self._scale)
            ),
        )
        if remedy is Remedy.PIN and self._training and record.trend.diverging and step.pins.mapping:
            return replace(verdict, cause=Cause.MATH, pins={}, diverged=True), Remedy.STOP
        if remedy is Remedy.SKIP and verdict.failure.error:  # a rank that raises cannot keep the others company
            verdict = replace(verdict, ranks=tuple(dict.fromkeys([*verdict.ranks, *range(step.ranks.size)])))
        in_a_row = max((record.skipped_in_a_row.get(rank, 0) for rank in verdict.ranks), default=0) + 1
        if remedy is Remedy.SKIP and verdict.cause is not None and in_a_row >= self._run.policy.patience:
            return replace(verdict, out_of_patience=True), Remedy.STOP
        return verdict, remedy

    def _apply(self, verdict: Verdict, remedy: Remedy) -> None:
        step, run, record = self._step, self._run, self._record
        if remedy is Remedy.STOP and run.journal.tuning:
            remedy = Remedy.SKIP
        if self._run.policy.replay or self._training:
            step.roll_back()
        if remedy is Remedy.RAISE and step.error is not None:
            raise step.error
        if remedy is Remedy.PIN:
            run.precision.pin(verdict.pins)
        elif remedy is Remedy.RETRY:
            self._retries += 1
        elif remedy is Remedy.LOWER_SCALE:
            assert self._scale is not None and verdict.scale is not None
            self._scale.lower_to(verdict.scale)
            record.skipped_batches += not run.policy.replay
        elif remedy is Remedy.SKIP or verdict.out_of_patience:
            for rank in set(verdict.ranks) - step.skipping:
                record.skipped_batches += 1
                record.skipped_in_a_row[rank] = record.skipped_in_a_row.get(rank, 0) + 1
            step.skipping.update(verdict.ranks)
        elif not verdict.failure.ok:  # tolerated, or a stop that waits for the other ranks
            step.tolerated.update(verdict.ranks)
        step.state.exempt.update(verdict.harmless)
        if self._training and run.policy.replay and remedy in (Remedy.PIN, Remedy.RETRY, Remedy.LOWER_SCALE):
            record.retried_steps += not self._counted_as_retry
            self._counted_as_retry = True
            if verdict.failure.ok:
                run.until_audit = 1  # where one overflow hid, the next batch may hide another
        if self._scale is not None:
            run.journal.note_scale(self._scale)
        if verdict.cause is not None:
            self._publish(verdict, remedy)
        elif verdict.memory_was_short and verdict.failure.ok:
            run.journal.say(AUDIT_GAVE_WAY.format(step=step.number))

    def _newly_left(self) -> list[str]:
        names = [name for found in self._step.ranks.gather(list(self._step.snapshot.left)) for name in found]
        new = [name for name in dict.fromkeys(names) if name not in self._said_left]
        self._said_left.update(new)
        return new

    def _publish(self, verdict: Verdict, remedy: Remedy) -> None:
        step, trainer, trend = self._step, self._run.trainer, self._record.trend
        rising = self._training and trend.rising and verdict.cause in (Cause.PRECISION, Cause.MATH, Cause.UNKNOWN)
        incident = write_incident(
            verdict,
            remedy.action,
            step.state.tree,
            step=step.number,
            stage=trainer.state.stage.value if trainer.state.stage else "train",
            done=what_was_done(step, verdict, remedy)
            + (f" {what_was_left(left)}" if (left := self._newly_left()) else ""),
            several_ranks=trainer.world_size > 1,
            advice=trend.advice() if rising else None,
        )
        # A step that raised has no result with which to wait for the other ranks.
        shared = step.ranks.size == trainer.world_size or (remedy is Remedy.STOP and step.error is not None)
        self._run.journal.publish(incident, step.batch, shared=shared)
