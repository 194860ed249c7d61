"""The history of the loss, and the spikes in it that cannot be mistaken for a hard batch or a new task."""

import math
from dataclasses import dataclass, field
from statistics import median

from amp_recipes.incident import Position

_FIRST = 5
_RECENT = 100  # updates, whose medians are the first level and the recent one
_HIGH = 10
_UNMISTAKABLE = 100  # times those levels
_SMALLEST_FIRST = 0.1  # a loss may start at zero, as when a model is compared with its own copy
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


@dataclass
class LossHistory:
    """The levels of the loss so far, and the spike under way (``rise``). It takes one loss for each update.

    Attributes:
        first: The sizes of the first losses; ``recent`` has those of the latest that were not in a spike.
        gradient: The latest gradient norm that was measured outside a spike.
    """

    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    gradient: float | None = None
    rise: Spike | None = None

    @property
    def diverging(self) -> bool:
        """Whether a spike is enough to explain an overflow. One outlier among the batches would not be."""
        return self.rise is not None and self.rise.extreme >= (1 if self.rise.announced else 2)

    def is_high(self, loss: float) -> bool:
        if not self.first or loss <= _HIGH * min(*self.recent, _HIGH * _SMALLEST_FIRST):  # spares most steps a sort
            return False
        first = median(self.first)
        # The recent level follows a slow rise, so the first one sets a limit too.
        return loss > first / 4 and loss > _HIGH * min(median(self.recent), _HIGH * max(first, _SMALLEST_FIRST))

    def is_extreme(self, loss: float) -> bool:
        """Return whether a spike is under way, and ``loss`` is far above both the first level and the recent one."""
        if self.rise is None:
            return False
        return loss > _UNMISTAKABLE * max(median(self.first), self.rise.level, _SMALLEST_FIRST)

    def note(self, loss: float, step: int, position: Position, gradient: float | None, *, high: bool = False) -> None:
        """Take an update's loss. A caller that judges it ``high`` also decides when that level is the new normal."""
        judged = high
        high = high or self.is_high(loss)
        if self.rise is None and high:
            self.rise = Spike(step, *position, median(self.recent), self.gradient)
        if (spike := self.rise) is None:
            if len(self.first) < _FIRST:
                self.first.append(abs(loss))
            self.recent = [*self.recent[1 - _RECENT :], abs(loss)]
            return
        spike.loss = loss
        spike.length += 1
        spike.low = 0 if high else spike.low + 1
        if gradient is not None and math.isfinite(gradient):
            spike.gradient = max(gradient, spike.gradient or 0.0)
        extreme = self.is_extreme(loss)
        spike.extreme = spike.extreme + 1 if extreme else 0
        if spike.low >= _SETTLED:
            self.rise = None
        elif spike.length >= _NEW_LEVEL and high and not (spike.announced or extreme or judged):
            self.accept(loss)

    def accept(self, loss: float) -> None:
        """Take ``loss`` as the usual level from now on."""
        self.first = [max(abs(loss), median(self.first))] * _FIRST
        self.recent = [abs(loss)] * _FIRST
        self.rise = None
