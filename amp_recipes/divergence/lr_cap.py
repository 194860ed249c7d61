"""Hold the learning rate down after a rollback, where no scheduler sees it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_WARM_UP = 50  # updates
_DOUBLING = 200  # updates, after the first rollback; each further one makes it four times as long
_BELOW_FAILED = 0.5


def groups_of(optimizers: Iterable[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def rate_of(group: dict[str, Any]) -> float:
    """Return the group's learning rate, or 0 where the optimizer picks its own. Reading a tensor stalls its device."""
    return float(rate) if isinstance(rate := group.get("lr"), int | float | Tensor) else 0.0


@dataclass
class LrCap:
    """The cap rises again by itself, since the restore point may lie in a warm-up, but not to a rate that has failed.

    Attributes:
        caps: For each group of each optimizer, at the latest rollback.
        since: The updates since then.
        most_growth: The factor beyond which the caps do not rise. None if the rate was not at fault.
    """

    caps: list[float] = field(default_factory=list)
    since: int = 0
    doubling: int = 0
    warm_up: int = 0
    most_growth: float | None = None

    def begin(self, rates: Sequence[float], stretch: int, rollbacks: int, *, failed_rate: float | None) -> None:
        """Cap the rates at the restore point's ``rates``. A failure soon after another halves the cap.

        Args:
            failed_rate: The highest scheduled rate when the loss began to rise, unless a bad batch was the cause.
        """
        ceiling = max(self.caps) * self.most_growth if self.caps and self.most_growth else math.inf
        if self.caps and self.since < 2 * self.doubling:
            rates = [min(rate, cap / 2) for rate, cap in zip(rates, self.caps, strict=False)]
        if failed_rate is not None:
            held_at = max(self.caps, default=0.0) * self._growth
            ceiling = min(ceiling, _BELOW_FAILED * min(failed_rate, held_at or math.inf))
        self.caps = list(rates)
        self.most_growth = max(ceiling / max(rates), 1.0) if any(rates) and ceiling < math.inf else None
        self.since = 0
        self.doubling = _DOUBLING * stretch * 4**rollbacks
        self.warm_up = _WARM_UP * stretch

    @property
    def _growth(self) -> float:
        doublings = min(max(self.since / self.doubling - 1, 0), 64) if self.doubling else 0
        return min(2**doublings, self.most_growth or math.inf)

    def capped(self, index: int, rate: float) -> float:
        """Return the scheduled ``rate`` of the group at ``index``, or its cap if that is lower."""
        if index >= len(self.caps) or not self.caps[index]:
            return rate
        return min(rate, self.caps[index] * self._growth)

    @contextmanager
    def holding(self, optimizer: Optimizer, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        """Apply the cap during a step of ``optimizer``, which is one of ``optimizers``."""
        own = set(map(id, optimizer.param_groups))
        warmth = min((self.since + 1) / self.warm_up, 1.0)
        scheduled = []
        for index, group in enumerate(groups_of(optimizers)):
            if id(group) in own and (rate := rate_of(group)):
                scheduled.append((group, group["lr"]))
                group["lr"] = group["lr"] * (warmth * self.capped(index, rate) / rate)
        try:
            yield
        finally:
            for group, rate in scheduled:
                group["lr"] = rate
