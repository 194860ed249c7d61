"""The history of the loss, and the spikes in it that are unlike a hard batch or a task that is being learnt."""

import math
from dataclasses import dataclass, field
from statistics import median

from amp_recipes.incident import Position

WINDOW = 100  # updates, for the recent level, and for which a loss must stay up
_FIRST = 5
_STRETCH = 20  # updates, whose median is the level at one time
_RISE = 10
_UNMISTAKABLE = 100  # times the first level and the recent one
_SMALLEST_FIRST = 0.1  # a loss may start at zero, as when a model is compared with its own copy
_NEAR_ZERO = 0.01
_ZERO = 1e-6
_PROGRESS = 0.75  # of the first level, at most, is the best level of a run that has learnt
_CONVERGED = 0.01  # of the first level
_GIVEN_UP = 2 / 3  # of the progress
_WORSE = 1.5
_JUMP = 3
_FLAT = (0.9, 1.15)  # the end of a window over its beginning
_SETTLED = 5
_NEW_LEVEL = 200  # updates, after which a spike is over, or is the usual


@dataclass
class Spike:
    """A stretch of high losses.

    Attributes:
        level: The median loss before it; ``gradient_before`` is the latest gradient norm from that time.
        loss: The latest loss; ``gradient`` is the largest gradient norm since it began.
        extreme: How many of the latest losses in a row are unmistakable; ``low`` is how many are ordinary.
        announced: Whether it has had its incident.
        jumped: Whether it began with a jump far above any earlier level.
        first: Its first few losses.
    """

    step: int
    epoch: int | None
    batch_index: int | None
    level: float
    gradient_before: float | None
    loss: float = 0.0
    gradient: float | None = None
    length: int = 0
    extreme: int = 0
    low: int = 0
    announced: bool = False
    jumped: bool = False
    first: list[float] = field(default_factory=list)

    @property
    def began_with_bad_batch(self) -> bool:
        """Whether one loss leapt out, and the next were lower. Under too high a rate each is higher than the last."""
        return len(self.first) > 1 and self.first[0] > max(_RISE * self.level, 2 * max(self.first[1:]))


@dataclass
class LossHistory:
    """It takes one loss for each update.

    Attributes:
        first: The sizes of the first losses; ``recent`` has those of the latest that were not in a spike.
        gradient: The latest gradient norm that was measured outside a spike.
        latest: The latest losses as they came, since the last rollback.
        best: The lowest level that nine in ten losses of one stretch have kept to. A median could be luck.
    """

    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    gradient: float | None = None
    rise: Spike | None = None
    latest: list[float] = field(default_factory=list)
    best: float | None = None

    @property
    def level(self) -> float:
        return median(self.latest[-_STRETCH:])

    @property
    def measures_progress(self) -> bool:
        """False for a loss that sits near zero or changes sign, as that of a policy gradient does."""
        if not self.first or (self.latest and min(self.latest) < 0 < max(self.latest)):
            return False
        return median(self.first) > (_ZERO if self._has_learnt else _NEAR_ZERO)

    @property
    def has_converged(self) -> bool:
        return bool(self.latest) and 0 <= median(self.latest[-_FIRST:]) < _CONVERGED * median(self.first)

    @property
    def diverging(self) -> bool:
        """Whether to put an overflow down to the loss. One outlier among the batches would not look like this."""
        if self.rise is None:
            return False
        if not self.rise.announced:
            return self.rise.extreme >= 2
        return self.rise.extreme > 0 or (bool(self.latest) and self._gives_up_progress(self.level))

    @property
    def stays_up(self) -> bool:
        """Whether the loss has given up its progress for a whole window, and is not on its way down again.

        It must have jumped, or have come to rest about where it began. One that slowly grows far beyond that
        may follow targets that grow, as in temporal-difference learning.
        """
        if self.rise is None or self.rise.length < WINDOW or len(self.latest) < WINDOW:
            return False
        levels = [median(self.latest[start : start + _STRETCH]) for start in range(0, WINDOW, _STRETCH)]
        if not all(map(self._gives_up_progress, levels)):
            return False
        trend = sum(levels[-2:]) / sum(levels[:2])
        is_back = self._has_learnt and trend < _FLAT[1] and max(levels) < _WORSE * median(self.first)
        return trend > _FLAT[0] and (self.rise.jumped or is_back)

    @property
    def _has_learnt(self) -> bool:
        return self.best is not None and self.best <= _PROGRESS * median(self.first)

    def is_high(self, loss: float) -> bool:
        if not self.first or loss <= _RISE * min(*self.recent, _RISE * _SMALLEST_FIRST):  # spares most steps a sort
            return False
        first = median(self.first)
        recent = median(self.recent)
        # The recent level follows a slow rise, so the first one sets a limit too.
        limit = _UNMISTAKABLE * max(first, _SMALLEST_FIRST)
        return loss > (max(first / 4, min(_RISE * recent, limit)) if self.measures_progress else limit)

    def is_extreme(self, loss: float) -> bool:
        """Whether, during a spike, ``loss`` is orders of magnitude above both the first level and the recent one."""
        if self.rise is None:
            return False
        return loss > _UNMISTAKABLE * max(median(self.first), self.rise.level, _SMALLEST_FIRST)

    def note(self, loss: float, step: int, position: Position, gradient: float | None, *, high: bool = False) -> None:
        """Enter a loss. With ``high`` the caller has judged it more finely, and will say if it is the new level."""
        judged = high
        leaps = bool(self.latest) and loss > _WORSE * max(self.latest[-_STRETCH:]) and self._gives_up_progress(loss)
        self.latest = [*self.latest[1 - WINDOW :], loss]
        level = self.level
        high = high or leaps or self.is_high(loss) or self._gives_up_progress(level)
        if len(self.latest) >= _STRETCH:
            upper = sorted(self.latest[-_STRETCH:])[-1 - _STRETCH // 10]
            self.best = upper if self.best is None else min(self.best, upper)
        if self.rise is None and high:
            self.rise = Spike(step, *position, median(self.recent), self.gradient)
        if (spike := self.rise) is None:
            if len(self.first) < _FIRST:
                self.first.append(abs(loss))
            self.recent = [*self.recent[1 - WINDOW :], abs(loss)]
            return
        spike.loss = loss
        spike.length += 1
        if len(spike.first) < _FIRST:
            spike.first.append(loss)
        spike.low = 0 if high else spike.low + 1
        if gradient is not None and math.isfinite(gradient):
            spike.gradient = max(gradient, spike.gradient or 0.0)
        spike.extreme = spike.extreme + 1 if self.is_extreme(loss) else 0
        if spike.length <= 3 * _STRETCH and level > _JUMP * max(median(self.first), spike.level):
            spike.jumped = True
        if spike.low >= _SETTLED:
            self.rise = None
        elif spike.length >= _NEW_LEVEL and high and not (spike.announced or spike.extreme or judged):
            self.accept(level)

    def accept(self, loss: float) -> None:
        """Take ``loss`` as the usual level from now on."""
        self.first = [max(abs(loss), median(self.first))] * _FIRST
        self.recent = [abs(loss)] * _FIRST
        self.rise = None
        self.best = None

    def went_back(self) -> None:
        self.rise = None
        self.latest = []

    def _gives_up_progress(self, loss: float) -> bool:
        best = self.best
        if best is None or best < 0 or loss <= _WORSE * best:
            return False
        first = median(self.first)
        return loss > (best + _GIVEN_UP * (first - best) if self._has_learnt else 2 * first) and self.measures_progress
