"""When to take a restore point, and when to go back to it: only if its weights win on the new batches.

No threshold on the loss can tell a ruined run from a new domain or a loss term that was switched on. The old weights
can, since they do no better on those.
"""

from dataclasses import dataclass, field
from statistics import median

_WINDOW = 20
_LATEST = 5  # updates
_PROBES = 10
_PROBE_EVERY = 5
_URGENT_PROBES = 3
_HEALING = 0.6  # of the old weights' lead, at most, is left from the earlier probes to the later ones
_NEW_LEVEL = 200  # updates
_USUAL_LENGTH = 1000
_MOST_STRETCH = 10
_NEARLY_BEST = 0.1  # of the way to much worse; without it a lucky median would keep its restore point for ever


def stretch_for(length: int) -> int:
    """Return how many times more patient a run of ``length`` updates is than a short one: its spikes can heal."""
    return min(max(round((length / _USUAL_LENGTH) ** 0.5), 1), _MOST_STRETCH)


@dataclass
class RollbackRule:
    """Decides on restore points and rollbacks. It counts updates, since the host's count may run faster or restart.

    Attributes:
        losses: The latest ones.
        best: The lowest median at which a restore point was taken.
        point_rate: The scheduled learning rate at the restore point.
        highest: The highest median and the highest rate so far; ``before_point`` is what that was at the point.
        since_point: Updates; so are ``since_outlier`` and ``high_for``.
        probes: The latest pairs of losses on one batch: the live weights', and the restore point's.
    """

    first: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    best: float | None = None
    point_rate: float = 0.0
    highest: list[float] = field(default_factory=list)
    before_point: list[float] = field(default_factory=list)
    since_point: int = 0
    since_outlier: int = _WINDOW
    high_for: int = 0
    probes: list[list[float]] = field(default_factory=list)

    @property
    def unsettled(self) -> bool:
        """Whether the latest few losses are much worse than at the restore point."""
        return self.best is not None and self._much_worse(median(self.losses[-_LATEST:]), self.best)

    @property
    def is_calm(self) -> bool:
        return not (self.unsettled or self.high_for) and self.since_outlier >= _WINDOW

    def note(self, loss: float, rate: float) -> None:
        if len(self.first) < _LATEST:
            self.first.append(loss)
        self.since_outlier = 0 if self._is_outlier(loss) else self.since_outlier + 1
        self.losses = [*self.losses[1 - _WINDOW :], loss]
        self.since_point += 1
        level = median(self.losses)
        if self.best is not None and self._much_worse(level, self._expected(self.best, rate)):
            self.high_for += 1
            return
        self.high_for = 0
        if not self.unsettled:
            self.probes = []
            self.highest = [max(pair) for pair in zip(self.highest or (level, rate), (level, rate), strict=True)]

    def wants_point(self, loss: float, stretch: int, *, has_point: bool) -> bool:
        """Whether to keep the weights that have just given ``loss``."""
        if not self.losses or self._is_outlier(loss) or (self.best is not None and not self.is_calm):
            return False
        if self.best is None or not has_point:
            return True
        level = median(self.losses)
        nearly_best = level <= self.best + _NEARLY_BEST * self._margin(self.best)
        return self.since_point >= _WINDOW * stretch and nearly_best and not self._much_worse(loss, max(self.losses))

    def took_point(self, rate: float) -> None:
        level = median(self.losses)
        self.best = level if self.best is None else min(self.best, level)
        self.point_rate = rate
        self.before_point = self.highest
        self.since_point = 0
        self.probes = []

    def wants_probe(self, stretch: int, *, urgent: bool) -> bool:
        return urgent or (self.high_for > 0 and (self.high_for - 1) % (_PROBE_EVERY * stretch) == 0)

    def note_probe(self, live: float, old: float) -> None:
        self.probes = [*self.probes[1 - _PROBES :], [live, old]]

    def old_weights_win(self, *, urgent: bool) -> bool:
        """Return whether they won each probe, and by much. Unless it is ``urgent``, a healing spike gets time."""
        needed = _URGENT_PROBES if urgent else _PROBES
        probes = self.probes[-needed:]
        if len(probes) < needed or not all(live > old for live, old in probes):
            return False
        healing = not urgent and _lead(probes[-needed // 2 :]) < _HEALING * _lead(probes[: needed // 2])
        return not healing and self._old_are_much_better(probes) and self._old_are_much_better(probes[-3:])

    def has_new_level(self, stretch: int) -> bool:
        return self.high_for >= _NEW_LEVEL * stretch and not (self.probes and self._old_are_much_better(self.probes))

    def accept(self) -> None:
        """Accept the present loss as normal. The next calm update gives the restore point."""
        self.best = None
        self.high_for = 0
        self.probes = []

    def went_back(self) -> None:
        assert self.best is not None
        self.losses = [self.best] * _WINDOW
        self.high_for = 0
        self.probes = []
        self.since_point = 0

    def _expected(self, best: float, rate: float) -> float:
        """Return the loss to expect. A warm restart returns to an earlier rate, and so may return to its losses."""
        worst, highest_rate = self.before_point or (best, 0.0)
        return max(best, worst) if 2 * self.point_rate < rate <= 1.01 * highest_rate else best

    def _margin(self, loss: float) -> float:
        """Return what counts as much worse: half of ``loss``, or a quarter of the progress since the first losses."""
        return max(abs(loss) / 2, (median(self.first) - loss) / 4)

    def _much_worse(self, loss: float, other: float) -> bool:
        return loss > other + self._margin(other)

    def _old_are_much_better(self, probes: list[list[float]]) -> bool:
        """Compare the probes' medians, since batches differ in their weight."""
        return self._much_worse(*map(median, zip(*probes, strict=True)))

    def _is_outlier(self, loss: float) -> bool:
        if len(self.losses) < _LATEST:
            return False
        level = median(self.losses)
        return self._much_worse(loss, level) and loss - level > 3 * (max(self.losses) - level)


def _lead(probes: list[list[float]]) -> float:
    return median((live - old) / (abs(old) or 1.0) for live, old in probes)
