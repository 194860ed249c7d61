"""Follow the loss from update to update, and report, stop or roll back a run that has left its course."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.replay import MemoryShort, replay
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import Ranks, warn
from amp_recipes.divergence import messages
from amp_recipes.divergence.rollbacks import Rollbacks
from amp_recipes.engine.host import Host
from amp_recipes.engine.journal import Journal
from amp_recipes.engine.options import Options
from amp_recipes.engine.policy import Facts, Remedy, decide
from amp_recipes.engine.precision import Precision
from amp_recipes.incident import Action, Cause, Position
from amp_recipes.numerics import finite
from amp_recipes.reporting.messages.incidents import write_incident
from amp_recipes.snapshot.model_state import ModelState

if TYPE_CHECKING:
    from amp_recipes.engine.step import Step

_UNMISTAKABLE_FOR = 5  # updates in a row
_GRADIENTS_FOLLOWED = 20  # updates of a rise
_ABSURD_WEIGHT = 1e6
_MAY_FOLLOW = (Cause.PRECISION, Cause.MATH, Cause.ROUNDING, Cause.UNKNOWN)


@dataclass
class _Update:
    """The batches of one update, and the optimizers that have stepped for it.

    Attributes:
        checkpoint: The number of the latest one that was saved before its first batch.
    """

    step: int
    position: Position
    checkpoint: int
    losses: list[float] = field(default_factory=list)
    gradient: float | None = None
    optimizers: set[int] = field(default_factory=set)
    passes: int = 0


def _batch_loss(summed_over_ranks: float, step: Step) -> float:
    return summed_over_ranks * step.work.loss_factor / step.ranks.size


class Divergence:
    """An update is judged when the next one begins, where no gradients are under way. It is idle in a rehearsal.

    Attributes:
        rollbacks: None unless they are asked for, and the loss is a measure of progress.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        precision: Precision,
        state: ModelState,
        parallel: Parallel,
        journal: Journal,
    ) -> None:
        self._host = host
        self._options = options
        self._state = state
        self._parallel = parallel
        self._journal = journal
        self._record = journal.record
        self.rollbacks: Rollbacks | None = None
        if options.on_divergence == "roll_back":
            self.rollbacks = Rollbacks(host, options, precision, state, parallel, journal)
        self._update: _Update | None = None
        self._old_loss: float | None = None
        self._several_objectives = self._warned = False
        self._waiting = ExitStack()
        self._point_is_due = False
        self._judged_checkpoint = 0
        self._judges: Ranks = parallel.ranks  # those that judge the incident at hand together

    @property
    def _has_point(self) -> bool:
        return self.rollbacks is not None and self.rollbacks.has_point

    @property
    def can_roll_back(self) -> bool:
        """A plain loop that has just resumed has not shown its optimizer yet."""
        return self._has_point and bool(self._host.optimizers)

    def follow_record(self) -> None:
        self._update = None
        if self.rollbacks is not None:
            self.rollbacks.follow_record()

    def close(self) -> None:
        """A checkpoint may still be saved, or the run go on in another call."""
        self._end_update()
        self._waiting.close()
        if self.rollbacks is not None:
            self._record.restore_point = self._record.restore_point or self.rollbacks.saved_point()
            self.rollbacks.close()
        self.rollbacks = None

    def check_optimizers(self) -> None:
        if self._options.on_divergence != "warn" and len(self._host.optimizers) > 1 and not self._warned:
            self._warned = True
            warn(messages.several_optimizers(self._options.on_divergence, len(self._host.optimizers)))

    # The life of an update

    def before_batch(self) -> None:
        """Judge the update that has ended, if one has."""
        self._end_update()
        if self._update is not None or self._host.tuning or self._several_objectives:
            return
        course = self._record.course
        rule = self._record.rule
        wins = self.can_roll_back and rule.old_weights_win(urgent=course.diverging)
        # A rollback needs a few batches to try the old weights on.
        patience = _UNMISTAKABLE_FOR * (2 if self._has_point else 1)
        if wins or (course.rise is not None and course.rise.extreme >= patience and not course.rise.announced):
            self._act(self.verdict(Outcome(), wins=wins), Facts(can_roll_back=wins, rollbacks=self._record.rollbacks))
        elif self.rollbacks is not None and rule.has_new_level(self.rollbacks.stretch) and not course.diverging:
            rule.accept()
            course.accept(rule.losses[-1])

    def probe(self, step: Step) -> None:
        """Before the first attempt of a batch: run it with the old weights, if the rule asks for that."""
        self._old_loss = None
        if self.rollbacks is None or not self.rollbacks.has_point or self._update is not None or self._host.tuning:
            return
        if self._record.rule.wants_probe(self.rollbacks.stretch, urgent=self._record.course.diverging):
            step.mark_gradients()
            with self._parallel.replaying(backward=False, abandoned=False):
                self._old_loss = self.rollbacks.old_loss(step)

    def after_batch(self, step: Step, check_weights: Callable[[], None]) -> None:
        losses = step.current.losses
        course = self._record.course
        rule = self._record.rule
        if not step.counted or step.skipping or not losses or not math.isfinite(sum(losses)) or self._host.tuning:
            return
        if step.tolerated and not any(losses):  # its loss was not finite, and is left out of the sum
            return
        loss = _batch_loss(sum(losses), step)
        is_first = self._update is None
        update = self._update = self._update or _Update(step.number, step.position, self._host.checkpoints.latest)
        update.losses.append(loss)
        update.passes = max(update.passes, len(losses))
        if self._old_loss is not None:
            rule.note_probe(_batch_loss(losses[0], step), _batch_loss(self._old_loss, step))
        if is_first and self.rollbacks is not None and self.rollbacks.lacks_point:
            self._take_first_point(self.rollbacks, loss)
        if course.rise is not None and course.rise.length >= _GRADIENTS_FOLLOWED:
            return
        if course.rise is not None or course.is_high(loss):  # so this read is no healthy step's
            squared = sum(map(float, finite.squared_norms(step.gradients.present())))
            squares = step.ranks.gather(squared / step.gradient_factor() ** 2)
            update.gradient = (fmean(squares) * self._parallel.shards) ** 0.5 or None
        elif is_first and self.rollbacks is not None and self._host.optimizers and self.rollbacks.wants_point(loss):
            check_weights()  # they have just given an ordinary loss, but the optimizer's state has not
            self.rollbacks.take_point()

    def _take_first_point(self, rollbacks: Rollbacks, loss: float) -> None:
        """Keep the weights of a resumed run before its first update. A plain loop shows its optimizer only then."""
        if not self._record.rule.losses:
            self._record.rule.note(loss, rollbacks.scheduled_rate)
        self._point_is_due = True
        self.before_update()
        if self._point_is_due:
            self._waiting.enter_context(register_optimizer_step_pre_hook(lambda *_: self.before_update()))

    def before_update(self) -> None:
        """Take the restore point that waits for an optimizer, if one does."""
        if self._point_is_due and self.rollbacks is not None and self._host.optimizers:
            self._point_is_due = False
            self.rollbacks.take_point()

    def note_update(self, optimizer: Optimizer) -> None:
        if self.rollbacks is not None:
            self._waiting.close()
        if self._update is not None:
            self._update.optimizers.add(id(optimizer))

    def _end_update(self, *, ended: bool = False) -> None:
        if (update := self._update) is None or (update.step == self._host.step and not ended):
            return
        self._update = None
        record = self._record
        self.check_optimizers()
        count = len(self._host.optimizers)
        if count > 1 and (update.passes > 1 or 0 < len(update.optimizers) < count):
            self._several_objectives = True
            self._record.rule.accept()
            self.close()
        loss = fmean(update.losses)
        rise = record.course.rise
        if self.rollbacks is not None:
            record.rule.note(loss, self.rollbacks.scheduled_rate)
            record.rate_limit.since += 1
        high = self.rollbacks is not None and (record.rule.unsettled or record.rule.high_for > 0)
        record.course.note(loss, update.step, update.position, update.gradient, high=high)
        if (rise is None) != (record.course.rise is None):
            self._journal.status()
        if update.checkpoint != self._judged_checkpoint:
            self._judged_checkpoint = update.checkpoint
            with self._journal.surviving("to the folder of checkpoints"):
                self._host.checkpoints.judge(update.checkpoint, ordinary=not self._loss_is_high)

    # Checkpoints

    @property
    def _loss_is_high(self) -> bool:
        return self._record.course.rise is not None and not self._several_objectives

    def saving(self, path: Any, *, folder: str | None = None, one_file: bool = False) -> AbstractContextManager[Any]:
        """Go around the host's writing of a checkpoint. See :meth:`Checkpoints.saving`."""
        self._end_update()
        return self._host.checkpoints.saving(
            path,
            self._state.tree.root,
            step=self._host.step,
            high=self._loss_is_high,
            folder=folder,
            one_file=one_file,
            surviving=self._journal.surviving,
        )

    def state_dict(self) -> dict[str, Any]:
        """The record, with the restore point if a resumed run would need it."""
        self._end_update()
        point = None if self.rollbacks is None else self.rollbacks.saved_point()
        return self._record.state_dict() | ({} if point is None else {"restore_point": point})

    # Incidents

    def explains(self, verdict: Verdict, step: Step) -> bool:
        """Whether a failure only follows from a divergence."""
        course = self._record.course
        self._judges = step.ranks
        if verdict.cause not in _MAY_FOLLOW or self._host.tuning:
            return False
        after_extreme = course.rise is not None and course.rise.extreme > 0
        if course.diverging or (after_extreme and verdict.cause is Cause.MATH):
            return True
        if after_extreme and verdict.pins and not step.evaluating:  # an outlier, unless this loss is as bad
            with suppress(MemoryShort):
                return course.is_extreme(_batch_loss(replay(step, Trial(verdict.pins)).loss, step))
        weights = step.gradients.weights if verdict.cause is Cause.MATH else ()
        absurd = any(weight.requires_grad and _ABSURD_WEIGHT < finite.peak(weight) < math.inf for weight in weights)
        return any(step.ranks.gather(absurd))

    def verdict(self, failure: Outcome, *, wins: bool = False, shown_by: Verdict | None = None) -> Verdict:
        probes = self._record.rule.probes if wins else []
        story = messages.story(self._record.course, probes, shown_by.origin if shown_by else None)
        return replace(shown_by or Verdict(failure), cause=Cause.DIVERGENCE, origin=None, pins={}, remark=story)

    def way_back(self) -> str | None:
        """The checkpoint to resume from, in words, once the weights are ruined."""
        self._end_update(ended=True)
        return messages.last_good(self._find(self._host.checkpoints.last_good))

    def _find(self, checkpoint: Callable[[], str | None]) -> str | None:
        with self._journal.surviving("a copy of the last good checkpoint"):
            return checkpoint()
        return None

    def conclude(self, remedy: Remedy, done: str) -> tuple[str, str]:
        """Apply ``remedy`` if it is a rollback. Return what was done, in the place of ``done``, and the advice."""
        if (rise := self._record.course.rise) is not None:
            rise.announced = True
        if remedy is Remedy.ROLL_BACK:
            return self.go_back(), messages.AFTER_ROLLBACK
        if remedy is Remedy.STOP and self._record.rollbacks >= self._options.max_rollbacks > 0:
            done = f"It has gone back {self._record.rollbacks} times already (max_rollbacks). {done}"
        self._end_update(ended=True)
        path = self._judges.gather(self._find(self._host.checkpoints.keep_for_good))[0]
        return done, messages.advice(
            rise, messages.last_good(path), rolls_back=self._options.on_divergence == "roll_back"
        )

    def old_weights_are_finite(self, step: Step) -> bool:
        """On the batch of ``step``, which has failed."""
        if self.rollbacks is None or not self.can_roll_back or step.evaluating or not self._options.replay:
            return False
        return math.isfinite(self.rollbacks.old_loss(step))

    def go_back(self) -> str:
        assert self.rollbacks is not None
        self._update = None
        self._record.course.rise = None
        self._host.checkpoints.distrust_unjudged()
        return self.rollbacks.go_back()

    def _act(self, verdict: Verdict, facts: Facts) -> None:
        remedy = decide(verdict, facts, self._options)
        host = self._host
        self._judges = self._parallel.ranks
        stops = remedy.action is Action.STOPPED
        done, advice = self.conclude(
            remedy, "The run was stopped." if stops else "Nothing was changed; the run goes on."
        )
        where: dict[str, Any] = {"step": host.step, "stage": "train", "position": host.position}
        self._journal.publish(
            write_incident(verdict, remedy.action, self._state.tree, **where, done=done, advice=advice)
        )
