"""The loss scale: when it grows, how far it may fall, and where it is kept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.amp import GradScaler

DEFAULT_FLOOR, DEFAULT_CEILING = 2.0**-16, 2.0**32


@dataclass(frozen=True)
class ScaleSettings:
    """What the user asked for. None leaves the scaler's own value, or the default."""

    init_scale: float | None = None
    growth_factor: float | None = None
    backoff_factor: float | None = None
    growth_interval: int | None = None
    max_scale: float | None = None
    min_scale: float | None = None


class LossScale:
    """A dynamic loss scale whose value is known on the host.

    If there is a ``scaler``, it applies the scale and lets it grow as it always does, and this object keeps in step
    with it. Otherwise the caller applies :attr:`value`.
    """

    def __init__(self, settings: ScaleSettings, scaler: GradScaler | None = None) -> None:
        self.scaler, self._settings = scaler, settings
        self._state = (scaler or GradScaler("cpu")).state_dict()
        start = settings.init_scale or self._state["scale"]
        self.floor = settings.min_scale or min(DEFAULT_FLOOR, start, settings.max_scale or start)
        self.ceiling = settings.max_scale or max(DEFAULT_CEILING, start, self.floor)
        self.load_state_dict({"scale": start})

    @property
    def value(self) -> float:
        return float(self._state["scale"])

    def lower_values(self) -> list[float]:
        """The scales that backing off would reach, one after the other, down to the floor."""
        values, value = [], self.value
        while value > self.floor:
            value = max(value * self._state["backoff_factor"], self.floor)
            values.append(value)
        return values

    def lower_to(self, value: float) -> None:
        self.load_state_dict({"scale": value, "_growth_tracker": 0})

    def count_update(self, *, surely_finite: bool = True) -> None:
        """Count an optimizer step. The scaler is read, which stalls its device, only when it may have changed."""
        self._state["_growth_tracker"] += 1
        due = self._state["_growth_tracker"] >= self._state["growth_interval"]
        if self.scaler is not None and (due or not surely_finite):
            self.synchronise()
        elif due:
            self.lower_to(self.value * self._state["growth_factor"])

    def synchronise(self) -> None:
        """Take over what the scaler holds now, within the floor and the ceiling."""
        if self.scaler is not None:
            self.load_state_dict(self.scaler.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """In the format of ``GradScaler.state_dict``."""
        return self.scaler.state_dict() if self.scaler is not None else dict(self._state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a scaler's state. Settings that the user gave win over it."""
        names = ("growth_factor", "backoff_factor", "growth_interval")
        chosen = {name: value for name in names if (value := getattr(self._settings, name)) is not None}
        self._state = {**self._state, **state, **chosen}
        self._state["scale"] = float(min(max(self._state["scale"], self.floor), self.ceiling))
        # A scaler grows only when its count equals the interval, which may just have become shorter.
        self._state["_growth_tracker"] = min(self._state["_growth_tracker"], self._state["growth_interval"] - 1)
        if self.scaler is not None:
            self.scaler.load_state_dict(self._state)
