"""Tell a run that diverges from one that merely overflows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

_REMEMBERED = 3


@dataclass
class LossTrend:
    """The first loss of a run and its latest ones. Only steps that landed with a finite loss count."""

    first: float | None = None
    latest: list[float] = field(default_factory=list)

    def note(self, loss: float) -> None:
        if math.isfinite(loss):
            self.first = abs(loss) if self.first is None else self.first
            self.latest = [*self.latest[1 - _REMEMBERED :], abs(loss)]

    @property
    def rising(self) -> bool:
        """Enough to advise a lower learning rate."""
        return bool(self.latest) and self.latest[-1] > 100 * max(self.first or 0.0, 1.0)

    @property
    def diverging(self) -> bool:
        """Enough to stop rather than pin: an outlier among the batches would not look like this."""
        growing = len(self.latest) == _REMEMBERED and self.latest[-1] > self.latest[0]
        return growing and min(self.latest) > 1000 * max(self.first or 0.0, 1.0)

    def advice(self) -> str:
        return (
            f"The loss has grown from {self.first:.3g} to {self.latest[-1]:.3g}: the run is diverging. "
            "Lower the learning rate, warm it up, or clip the gradients."
        )
