"""The course of the loss, and the rises in it that cannot be mistaken for a hard batch or a new task."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import median

from amp_recipes.incident import Position

_FIRST = 5
_RECENT = 100  # updates, whose medians are the first level and the recent one
_RISE = 10
_UNMISTAKABLE = 100  # times those levels
_SMALLEST_FIRST = 0.1  # a loss may start at zero, as when a model is compared with its own copy
_SETTLED = 5
_NEW_LEVEL = 200  # updates, after which a rise is over, or is the usual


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
    """It takes one loss for each update.

    Attributes:
        first: The sizes of the first losses; ``recent`` has those of the latest that were not in a rise.
        gradient: The latest gradient norm that was measured outside a rise.
    """

    first: list[float] = field(default_factory=list)
    recent: list[float] = field(default_factory=list)
    gradient: float | None = None
    rise: Spike | None = None

    @property
    def diverging(self) -> bool:
        """Enough to put an overflow down to it. One outlier among the batches would not look like this."""
        return self.rise is not None and self.rise.extreme >= (1 if self.rise.announced else 2)

    def is_high(self, loss: float) -> bool:
        if not self.first or loss <= _RISE * min(*self.recent, _RISE * _SMALLEST_FIRST):  # spares most steps a sort
            return False
        first = median(self.first)
        # The recent level follows a slow rise, so the first one sets a limit too.
        return loss > first / 4 and loss > _RISE * min(median(self.recent), _RISE * max(first, _SMALLEST_FIRST))

    def is_extreme(self, loss: float) -> bool:
        """During a rise: whether it is orders of magnitude above both the first level and the recent one."""
        return self.rise is not None and loss > _UNMISTAKABLE * max(
            median(self.first), self.rise.level, _SMALLEST_FIRST
        )

    def note(self, loss: float, step: int, position: Position, gradient: float | None, *, high: bool = False) -> None:
        """``high`` is a finer judgement than this class's own, whose maker also says when a level is the new one."""
        judged = high
        high = high or self.is_high(loss)
        if self.rise is None and high:
            self.rise = Spike(step, *position, median(self.recent), self.gradient)
        if (rise := self.rise) is None:
            self.first += [abs(loss)] * (len(self.first) < _FIRST)
            self.recent = [*self.recent[1 - _RECENT :], abs(loss)]
            return
        rise.loss = loss
        rise.length = rise.length + 1
        rise.low = 0 if high else rise.low + 1
        if gradient is not None and math.isfinite(gradient):
            rise.gradient = max(gradient, rise.gradient or 0.0)
        extreme = self.is_extreme(loss)
        rise.extreme = rise.extreme + 1 if extreme else 0
        if rise.low >= _SETTLED:
            self.rise = None
        elif rise.length >= _NEW_LEVEL and high and not (rise.announced or extreme or judged):
            self.accept(loss)

    def accept(self, loss: float) -> None:
        """Take ``loss`` as the usual level from now on."""
        self.first = [max(abs(loss), median(self.first))] * _FIRST
        self.recent = [abs(loss)] * _FIRST
        self.rise = None
