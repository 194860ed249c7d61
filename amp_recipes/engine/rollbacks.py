"""`on_divergence="roll_back"`: keep a restore point, try it on new batches while the loss is high, and go back."""

import math
import os
import tempfile
from contextlib import suppress
from typing import Any

import torch

from amp_recipes.diagnosis.outcome import Trial
from amp_recipes.divergence.lr_cap import groups_of, rate_of
from amp_recipes.divergence.restore_point import Layout, RestorePoint, Run
from amp_recipes.divergence.rollback_rule import stretch_for
from amp_recipes.divergence.storage import NoRoom, Storage, size_in_words
from amp_recipes.engine.step import Step
from amp_recipes.run.setup import Setup
from amp_recipes.torch_hooks.device_asserts import is_lost
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.torch_hooks.process_settings import without_warnings


class Rollbacks:
    """The ranks see the same losses, so they take their restore points and go back to them together."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._host = setup.host
        self._record = setup.record
        self._point = RestorePoint(self._make_room)
        self._stated_size = 0
        self._resumed = False

    @property
    def has_point(self) -> bool:
        return bool(self._point.rest) and self._record.rule.best is not None

    @property
    def stretch(self) -> int:
        return stretch_for(max(self._host.planned_steps or 0, self._host.step))

    def follow_record(self) -> None:
        """A checkpoint from the midst of a spike brings the restore point with it."""
        self._point.rest = {}
        self._resumed = self._host.step > 0
        if (saved := self._record.restore_point) is not None:
            self._point.load_state_dict(saved)
        self._record.restore_point = None

    def saved_point(self) -> dict[str, Any] | None:
        """For a checkpoint. A calm run takes a new one as it resumes, and so must one whose ranks hold shards."""
        calm = self._record.rule.is_calm and self._record.course.rise is None
        return self._point.state_dict() if self.has_point and not calm and not self._setup.parallel.is_sharded else None

    @property
    def scheduled_rate(self) -> float:
        return max(map(rate_of, groups_of(self._host.optimizers)), default=0.0)

    def wants_point(self, loss: float) -> bool:
        return self._record.rule.wants_point(loss, self.stretch, has_point=self.has_point)

    @property
    def lacks_point(self) -> bool:
        """Whether a run that was calm has been resumed. Its checkpoint has no restore point, but is a fine one."""
        rule = self._record.rule
        course = self._record.course
        has_history = rule.best is not None or (not rule.losses and self._resumed)
        return not self.has_point and has_history and rule.is_calm and course.rise is None

    def take_point(self) -> None:
        scale = self._setup.precision.scale
        groups = groups_of(self._host.optimizers)
        problem = None
        rates = [self._record.rate_limit.capped(index, rate_of(group)) for index, group in enumerate(groups)]
        try:
            self._point.take(self._run(), step=self._host.step, rates=rates, scale=scale and scale.value)
        except NoRoom as error:
            problem = str(error)
        if problem := next(filter(None, self._setup.parallel.ranks.gather(problem)), None):
            raise NoRoom(problem)
        self._resumed = False
        self._record.rule.took_point(self.scheduled_rate)

    def old_loss(self, step: Step) -> float:
        """The first loss of ``step`` with the restore point's weights, summed over the ranks. It leaves no trace."""
        try:
            step.begin_trial(Trial(only_loss=True))
            with assigned(self._record, replaying=True), self._point.standing_in(self._run()), without_warnings():
                try:
                    step.run_trial()
                except Exception as error:  # the step that counts will show it, if it is not the old weights' doing
                    if is_lost(error):
                        raise
            loss = next(iter(step.current.losses), math.nan)
        finally:
            step.restore()
        return sum(step.ranks.gather(loss))

    def go_back(self) -> str:
        """Restore the point, and say so."""
        record = self._record
        point = self._point.rest
        run = self._run()
        self._point.restore(run)
        for weight in run.weights().values():
            if weight.grad is not None:  # of earlier micro-batches
                weight.grad.detach().zero_()
        torch.clear_autocast_cache()
        if (scale := self._setup.precision.scale) is not None and point["scale"]:
            scale.set(point["scale"])
            self._setup.journal.note_scale(scale)
        record.rate_limit.begin(point["rates"], self.stretch, record.rollbacks, failed_rate=self._failed_rate())
        record.rule.went_back()
        record.count_rollback()
        limit = record.rate_limit
        most = self._setup.options.max_rollbacks
        cap = max(limit.caps, default=0)
        how_long = f"for {limit.doubling} steps"
        if limit.most_growth == 1:
            how_long = "from now on"
        elif limit.most_growth is not None:
            how_long += f", and then at {cap * limit.most_growth:.3g} or less"
        return (
            f"The weights and the optimizer went back to step {point['step']}; the data and the schedule go on. The "
            f"learning rate warms up again over {limit.warm_up} steps, and stays at {cap:.3g} "
            f"or less {how_long}. This is rollback {record.rollbacks} of {most}."
        )

    def close(self) -> None:
        self._point.close()

    def _failed_rate(self) -> float | None:
        """Return the scheduled rate under which the run diverged, unless it has done well at that rate before."""
        record = self._record
        spike = record.course.rise
        rate = self.scheduled_rate
        _, highest_rate = record.rule.highest or (0.0, rate)
        _, proven_rate = record.rule.before_point or (0.0, 0.0)
        if spike is not None and spike.began_with_bad_batch and rate < 2 * proven_rate:
            return None
        if record.rate_limit.caps:  # it has failed before
            return rate
        return min(rate, highest_rate) if rate > proven_rate else None

    def _run(self) -> Run:
        self._setup.parallel.reshard()
        return Run(self._setup.state, list(self._host.optimizers), self._host.averages, self._setup.precision.masters)

    def _make_room(self, layout: Layout) -> Storage:
        chosen = self._setup.options.restore_point_dir
        sharers = self._setup.parallel.ranks.size
        with suppress(KeyError):
            sharers = int(os.environ["LOCAL_WORLD_SIZE"])
        storage = Storage(layout, chosen or tempfile.gettempdir(), on_disk=chosen is not None, sharers=sharers)
        if storage.size > 1.1 * self._stated_size:
            self._stated_size = storage.size
            each = " on each rank" if self._setup.parallel.ranks.size > 1 else ""
            self._setup.journal.say(
                self._host.step, f"the restore point takes {size_in_words(storage.size)}{each}, {storage.place}."
            )
        return storage
