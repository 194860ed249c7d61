"""What training and evaluation steps have in common: the attempt that may count, and its cheap check."""

from __future__ import annotations

import math
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from typing_extensions import override

from amp_recipes.integrations.lightning.batch_iterator import BatchIterator
from amp_recipes.integrations.lightning.private import is_batch_iterator
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.numerics.diagnosis.inspection import Inspection, is_out_of_memory, may_be_numerical
from amp_recipes.numerics.diagnosis.outcome import Outcome, Trial
from amp_recipes.numerics.diagnosis.pin_search import WHOLE_MODEL
from amp_recipes.numerics.diagnosis.replay import Step
from amp_recipes.numerics.gradients import Gradients
from amp_recipes.numerics.ranks import CollectiveReached, NoCollectives, Ranks
from amp_recipes.numerics.rollback.snapshot import Snapshot


class Abandon(BaseException):
    """Leaves an attempt that has failed. Not an ``Exception``, so that the user's code cannot catch it."""


class GuardedStep(Step):
    """A step of a Trainer.

    Attributes:
        argument: What the step's method gets as its first argument: the batch, or an iterator over batches.
        failed: Whether the latest attempt failed, on any rank.
        error: The exception that it raised on this rank.
        abandoned: Whether an attempt has raised on any rank.
        has_updated: Whether an optimizer has stepped within this step.
    """

    has_updated = auditing = False

    def __init__(self, run: Run, ranks: Ranks, argument: Any, gradients: Gradients, spared: Sequence[Any] = ()) -> None:
        self._iterator = BatchIterator(argument, ranks.device) if is_batch_iterator(argument) else None
        batch = None if self._iterator else argument
        snapshot = Snapshot(run.state, batch, training=not self.evaluating, spared=[run.record.incidents, *spared])
        super().__init__(run.state, run.precision.pins, ranks, batch, gradients, snapshot)
        self.run, self.argument = run, self._iterator or argument
        self.number = run.trainer.global_step
        self.failed = self.abandoned = self.recovering = False
        self.error: Exception | None = None
        self.inspection: Inspection
        self._shares_buffers = run.ddp.shares_buffers
        if self._iterator:
            self.batch = self._iterator.batches

    @abstractmethod
    def attempt(self) -> bool:
        """Run the step so that it counts if it is healthy on all ranks, and say whether it was."""

    @abstractmethod
    def give_up(self) -> None:
        """End the step without another attempt."""

    def outcome(self) -> Outcome:
        """What the failed attempt showed, on any rank."""
        self.first = self.inspection
        outcome = self.inspection.outcome()
        if self._shares_buffers:  # DDP did so after the snapshot, and replays go round DDP
            self._shares_buffers = False
            self.run.ddp.share_buffers(self.snapshot.memento)
        if self.run.policy.replay or not self.evaluating:
            self.roll_back()
        return self.agreed(replace(outcome, bad_fields=self.bad_fields()))

    @override
    def roll_back(self, scale: float | None = None) -> None:
        self.snapshot.restore()
        if self._iterator:
            self._iterator.rewind()

    @override
    def replay_here(self, trial: Trial) -> Outcome:
        self.run.logs.hold()
        try:
            return super().replay_here(trial)
        finally:
            self.run.logs.drop()

    @contextmanager
    def recovery(self) -> Iterator[None]:
        """From the first failure to the end of the step."""
        self.state.refresh()
        self.recovering = self.run.record.replaying = True
        try:
            with self.run.ddp.bypassed(backward=not self.evaluating, abandoned=self.abandoned):
                yield
        except BaseException:
            with suppress(Exception):  # the device may be lost
                self.roll_back()
            raise
        finally:
            self.run.record.replaying = False

    def try_out(self, function: Callable[[], None], *, can_recover: Callable[[], bool] = lambda: True) -> None:
        """Run an attempt, and turn an exception that half precision may have caused into a failure."""
        self.failed, self.error = False, None
        self.run.logs.hold()
        try:
            with self.snapshot.attempt():
                function()
        except Abandon:
            pass
        except (KeyboardInterrupt, SystemExit):
            self.roll_back()  # a checkpoint may follow, and this attempt was never checked
            raise
        except Exception as error:
            explains = self.run.precision.dtypes or not self.inspection.found.ok
            if is_out_of_memory(error) and (self.auditing or self.recovering) and can_recover():
                traceback.clear_frames(error.__traceback__)
            elif not (
                self.run.policy.replay and may_be_numerical(error) and can_recover() and (explains or self.bad_fields())
            ):
                raise
            with self.inspection.unobserved():
                self.inspection.error(error)
            self.inspection.release(error)
            self.error = error
            self._announce_error()

    def check_forward(self, loss: Sequence[Tensor], witnesses: Sequence[Tensor], results: Sequence[Tensor]) -> float:
        """Check the results on all ranks, and return the sum of their losses. One read from the device."""
        check = self.run.updates.check
        judged = self.inspection.judges_forward and self.ranks.rank not in self.skipping
        own = (loss, witnesses) if judged else ((), ())
        total, rest, updated, raised = self.ranks.poll(*own, check.take_pending(), [0.0])
        check.confirm(updated)
        if raised:
            self.failed = self.abandoned = True
            raise Abandon
        if not math.isfinite(total + rest):
            if judged:
                self.inspection.forward(results)
            self.failed |= any(self.ranks.gather(not self.inspection.found.forward_ok))
        return total

    def _announce_error(self) -> None:
        """The other ranks wait in :meth:`check_forward`, unless the step holds a collective."""
        assert self.error is not None
        if self.run.ranks.size > 1 and not self.recovering and not self._runs_alone_in_fp32():
            raise self.error
        self.failed = self.abandoned = True
        check = self.run.updates.check
        check.confirm(self.ranks.poll((), (), check.take_pending(), [1.0])[2])

    def _runs_alone_in_fp32(self) -> bool:
        self.abandoned = True
        try:
            with self.recovery(), NoCollectives():
                pins = {} if self.inspection.found.out_of_memory else WHOLE_MODEL
                dirty = bool(self.bad_fields()) and self.replay_here(Trial(trace=True)).blames_data
                outcome = self.replay_here(Trial(pins, eager=True, clean_batch=dirty))
        except CollectiveReached:
            return False
        finally:
            self.recovering = False
        return outcome.error is None
