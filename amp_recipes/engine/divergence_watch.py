"""Follow the loss from update to update, and tell when the run has diverged."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from torch.optim import Optimizer

from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.replay import MemoryShort, replay
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.ranks import warn
from amp_recipes.divergence import messages
from amp_recipes.engine.rollbacks import Rollbacks
from amp_recipes.engine.step import Step
from amp_recipes.incident import Cause, Position
from amp_recipes.numerics import finite
from amp_recipes.run.policy import Facts
from amp_recipes.run.setup import Setup

_UNMISTAKABLE_FOR = 5  # updates in a row
_ABSURD_WEIGHT = 1e6
_WAIT_FOR_OPTIMIZER = 64  # batches; a loop that has shown none by then updates its weights by hand
_MAY_FOLLOW = (Cause.PRECISION, Cause.MATH, Cause.ROUNDING, Cause.UNKNOWN)


@dataclass
class _Update:
    """The batches of one update, and the optimizers that have stepped for it.

    Attributes:
        checkpoint: The number of the latest one that was saved before its first batch.
        is_made: Whether it is known to be over, even if the host does not count it.
    """

    step: int
    position: Position
    checkpoint: int
    losses: list[float] = field(default_factory=list)
    gradient: float | None = None
    optimizers: set[int] = field(default_factory=set)
    passes: int = 0
    is_made: bool = False


class DivergenceWatch:
    """An update is judged when the next one begins, where no gradients are under way. It is idle while a host tunes."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._host = setup.host
        self._record = setup.record
        self._rollbacks = Rollbacks(setup) if setup.options.on_divergence == "roll_back" else None
        self._update: _Update | None = None
        self._old_loss: float | None = None
        self._several_objectives = False
        self._warned = False
        self._point_is_due = False
        self._judged_checkpoint = 0
        self._batches = 0

    @property
    def can_roll_back(self) -> bool:
        """A plain loop that has just resumed has not shown its optimizer yet."""
        return self._has_point and bool(self._host.optimizers)

    @property
    def could_roll_back(self) -> bool:
        """Whether ``on_divergence="roll_back"`` is not set, and would work in this run."""
        options = self._setup.options
        return options.on_divergence != "roll_back" and options.replay and not self._several_objectives

    @property
    def loss_is_high(self) -> bool:
        return self._record.course.rise is not None and not self._several_objectives

    @property
    def _has_point(self) -> bool:
        return self._rollbacks is not None and self._rollbacks.has_point

    @property
    def _may_compare(self) -> bool:
        """Whether the weights with the lower loss are the better ones."""
        return self._record.course.diverging or self._record.course.measures_progress

    def follow_record(self) -> None:
        self._update = None
        if self._rollbacks is not None:
            self._rollbacks.follow_record()

    def saved_point(self) -> dict[str, Any] | None:
        """Return the restore point, if a run that resumed from here would need it."""
        return None if self._rollbacks is None else self._rollbacks.saved_point()

    def close(self) -> None:
        """A checkpoint may still be saved, or the run go on in another call, so the record takes the restore point."""
        self.end_update()
        if self._rollbacks is not None:
            self._record.restore_point = self._record.restore_point or self._rollbacks.saved_point()
            self._rollbacks.close()
        self._rollbacks = None

    def warn_of_several_optimizers(self) -> None:
        asked = self._setup.options.on_divergence
        if asked != "warn" and len(self._host.optimizers) > 1 and not self._warned:
            self._warned = True
            warn(messages.several_optimizers(asked, len(self._host.optimizers)))

    # The life of an update

    def before_batch(self) -> tuple[Verdict, Facts] | None:
        """Judge the update that has ended, if one has. Return a verdict if the run has diverged."""
        self.end_update()
        if self._update is not None or self._host.tuning or self._several_objectives:
            return None
        history = self._record.course
        spike = history.rise
        rule = self._record.rule
        wins = self.can_roll_back and self._may_compare and rule.old_weights_win(urgent=history.diverging)
        # A rollback needs a few batches to try the old weights on.
        patience = _UNMISTAKABLE_FOR * (2 if self._has_point else 1)
        is_news = spike is not None and not spike.announced
        is_extreme = spike is not None and spike.extreme >= patience
        # Where there are old weights, they tell a ruined run from a new task better than the losses can.
        if wins or (is_news and (is_extreme or (not self._has_point and history.stays_up))):
            return self.verdict(Outcome(), wins=wins), Facts(can_roll_back=wins, rollbacks=self._record.rollbacks)
        if self._rollbacks is not None and rule.has_new_level(self._rollbacks.stretch) and not history.diverging:
            rule.accept()
            history.accept(rule.losses[-1])
        return None

    def probe(self, step: Step) -> None:
        """Before the first attempt of a batch: run it with the old weights, if the rule asks for that."""
        rollbacks = self._rollbacks
        self._old_loss = None
        if rollbacks is None or not rollbacks.has_point or self._update is not None or self._host.tuning:
            return
        if self._record.rule.wants_probe(rollbacks.stretch, urgent=self._record.course.diverging) and self._may_compare:
            step.ranks = self._setup.parallel.ranks
            step.mark_gradients()
            with self._setup.parallel.replaying(backward=False, abandoned=False):
                self._old_loss = rollbacks.old_loss(step)

    def after_batch(self, step: Step, earlier: list[float], check_weights: Callable[[], None]) -> None:
        """After one that the ranks took together. ``earlier`` are the losses of those that they took alone."""
        losses = step.current.losses
        history = self._record.course
        rollbacks = self._rollbacks
        if not step.counted or step.skipping or not losses or not math.isfinite(sum(losses)) or self._host.tuning:
            return
        if step.tolerated and not any(losses):  # its loss was not finite, and is left out of the sum
            return
        if self._setup.parallel.will_skip_update:  # it may be a wild batch, and changes no weight
            return
        loss = step.batch_loss(sum(losses))
        is_first = self._update is None
        update = self._update or _Update(step.number, step.position, self._host.checkpoints.latest)
        self._update = update
        update.losses += [*earlier, loss]
        update.passes = max(update.passes, len(losses))
        self._batches += 1
        update.is_made |= step.has_updated or (self._batches >= _WAIT_FOR_OPTIMIZER and not self._host.optimizers)
        if self._old_loss is not None:
            self._record.rule.note_probe(step.batch_loss(losses[0]), step.batch_loss(self._old_loss))
        if is_first and rollbacks is not None and rollbacks.lacks_point:
            self._take_first_point(rollbacks, loss)
        update.gradient = max(step.current.gradient_norms, default=0.0) or None
        is_ordinary = history.rise is None and not history.is_high(loss)
        if is_first and rollbacks is not None and is_ordinary and self._host.optimizers and rollbacks.wants_point(loss):
            check_weights()  # they have just given an ordinary loss, but the optimizer's state has not
            rollbacks.take_point()

    def before_update(self) -> None:
        """Take the restore point that waits for an optimizer, if one does."""
        if self._point_is_due and self._rollbacks is not None and self._host.optimizers:
            self._point_is_due = False
            self._rollbacks.take_point()

    def note_update(self, optimizer: Optimizer) -> None:
        if self._update is not None:
            self._update.optimizers.add(id(optimizer))

    def end_update(self, *, is_last: bool = False) -> None:
        """Enter the loss of the latest update, if the host has gone on to the next step or the run ends."""
        update = self._update
        if update is None or (update.step == self._host.step and not (update.is_made or is_last)):
            return
        self._update = None
        record = self._record
        journal = self._setup.journal
        self.warn_of_several_optimizers()
        count = len(self._host.optimizers)
        if count > 1 and (update.passes > 1 or 0 < len(update.optimizers) < count):
            self._several_objectives = True
            record.rule.accept()
            self.close()
        loss = fmean(update.losses)
        journal.reporter.loss(update.step, loss)
        was_calm = record.course.rise is None
        high = False
        if self._rollbacks is not None:
            record.rule.note(loss, self._rollbacks.scheduled_rate)
            record.rate_limit.since += 1
            high = (record.rule.unsettled or record.rule.high_for > 0) and record.course.measures_progress
        record.course.note(loss, update.step, update.position, update.gradient, high=high)
        if was_calm != (record.course.rise is None):
            journal.status()
        if update.checkpoint != self._judged_checkpoint:
            self._judged_checkpoint = update.checkpoint
            with journal.surviving("to the folder of checkpoints"):
                self._host.checkpoints.judge(update.checkpoint, ordinary=not self.loss_is_high)

    def _take_first_point(self, rollbacks: Rollbacks, loss: float) -> None:
        """Keep the weights of a resumed run before its first update. A plain loop shows its optimizer only then."""
        if not self._record.rule.losses:
            self._record.rule.note(loss, rollbacks.scheduled_rate)
        self._point_is_due = True
        self.before_update()

    # For a failed step

    def explains(self, verdict: Verdict, step: Step) -> bool:
        """Whether a failure only follows from a divergence."""
        history = self._record.course
        if verdict.cause not in _MAY_FOLLOW or self._host.tuning:
            return False
        after_extreme = history.rise is not None and history.rise.extreme > 0
        if history.diverging or (after_extreme and verdict.cause is Cause.MATH):
            return True
        if after_extreme and verdict.pins and not step.evaluating:  # an outlier, unless this loss is as bad
            with suppress(MemoryShort):
                return history.is_extreme(step.batch_loss(replay(step, Trial(verdict.pins)).loss))
        weights = step.gradients.weights if verdict.cause is Cause.MATH else ()
        absurd = any(weight.requires_grad and _ABSURD_WEIGHT < finite.peak(weight) < math.inf for weight in weights)
        return any(step.ranks.gather(absurd))

    def verdict(self, failure: Outcome, *, wins: bool = False, shown_by: Verdict | None = None) -> Verdict:
        probes = self._record.rule.probes if wins else []
        story = messages.story(self._record.course, probes, shown_by.origin if shown_by else None)
        spike = self._record.course.rise
        figures = {} if spike is None else {"loss": spike.loss, "usual_loss": spike.level, "first_step": spike.step}
        verdict = shown_by or Verdict(failure)
        return replace(verdict, cause=Cause.DIVERGENCE, origin=None, pins={}, remark=story, figures=figures)

    def old_loss(self, step: Step) -> float:
        """Return the loss of a failed step with the restore point's weights, or NaN if the run cannot go back."""
        if self._rollbacks is None or not self.can_roll_back or step.evaluating:
            return math.nan
        return step.batch_loss(self._rollbacks.old_loss(step))

    def go_back(self) -> str:
        """Roll back to the restore point, and return the words for it."""
        assert self._rollbacks is not None
        self._update = None
        self._host.checkpoints.distrust_unjudged()
        done = self._rollbacks.go_back()
        self._record.course.went_back()
        return done
