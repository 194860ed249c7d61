"""The loss scale: when it grows, how far it may fall, and where it is kept."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.amp import GradScaler

from amp_recipes.torch_hooks import private_training

DEFAULT_FLOOR = 2.0**-16
DEFAULT_START = 2.0**16
DEFAULT_CEILING = 2.0**32
_LOWEST_CHOSEN = 2.0**-24  # below it, fp16 loses even a gradient of 1
_LOWEST_SETTLED = 2.0**-6  # a large loss may hold a scaler somewhat below 1, while a collapse passes there in six steps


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
        self.scaler = scaler
        self._settings = settings
        self._state = (scaler or GradScaler("cpu")).state_dict()
        first = settings.init_scale or self._state["scale"]
        # A scaler's low value is not the user's choice if an earlier run has left it there.
        lowest_choice = 1.0 if scaler is not None and private_training.has_scaled(scaler) else _LOWEST_CHOSEN
        self._start = start = first if settings.init_scale or first >= lowest_choice else DEFAULT_START
        self.floor = settings.min_scale or min(DEFAULT_FLOOR, start, settings.max_scale or start)
        self.ceiling = settings.max_scale or max(DEFAULT_CEILING, start, self.floor)
        self.load_state_dict({"scale": first})

    @property
    def value(self) -> float:
        return float(self._state["scale"])

    def begin(self, history: Sequence[tuple[int, float]]) -> str | None:
        """Before a run's first batch: take over a restored scaler, but start afresh if the scale has collapsed.

        Starting high is safe, since the guard lowers a scale without losing a batch.

        Args:
            history: The step and the new value of each change so far, which shows whether the guard chose a low scale.

        Returns:
            A message for the user if it had collapsed.
        """
        found = self._loaded
        before = self.value
        self.synchronise()
        if self.scaler is not None and not _same(self._loaded, before):  # it was restored after this object was made
            found = self._loaded
        was_falling = self._state["_growth_tracker"] == 0
        lowest = min(1.0, self._start, self.ceiling) * (1.0 if was_falling else _LOWEST_SETTLED)
        if found >= lowest or _same(found, lowest) or _was_lowered_to(found, history):
            return None
        self.set(self._start)
        return (
            f"The loss scale had collapsed to {found:.3g}, at which fp16 rounds gradients to zero. It starts again at "
            f"{self.value:g}, and the guard lowers it as far as needed. The steps since the collapse began may have "
            "learnt little. To keep a scale this low, pass it as init_scale."
        )

    def lower_values(self) -> list[float]:
        """The scales that backing off would reach, one after the other, down to the floor."""
        values = []
        value = self.value
        while value > self.floor and self._state["backoff_factor"] < 1:
            value = max(value * self._state["backoff_factor"], self.floor)
            values.append(value)
        return values

    def set(self, value: float) -> None:
        self.load_state_dict({"scale": value, "_growth_tracker": 0})

    def count_update(self, *, surely_finite: bool = True) -> None:
        """Count an optimizer step. The scaler is read, which stalls its device, only when it may have changed."""
        self._state["_growth_tracker"] += 1
        due = self._state["_growth_tracker"] >= self._state["growth_interval"]
        if self.scaler is not None and (due or not surely_finite):
            self.synchronise()
        elif due:
            self.set(self.value * self._state["growth_factor"])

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
        self._loaded = float(self._state["scale"])
        self._state["scale"] = float(min(max(self.floor, self._loaded), self.ceiling))
        # A scaler grows only when its count equals the interval, which may just have become shorter.
        self._state["_growth_tracker"] = min(self._state["_growth_tracker"], self._state["growth_interval"] - 1)
        if self.scaler is not None:
            self.scaler.load_state_dict(self._state)


def _was_lowered_to(value: float, history: Sequence[tuple[int, float]]) -> bool:
    """Whether ``history`` ends at ``value``, and fell below 1 on the way. One that began there took a collapse over."""
    scales = [scale for _, scale in history]
    fell = any(after < min(before, 1.0) for before, after in itertools.pairwise(scales))
    return fell and value > 0 and _same(scales[-1], value)


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)  # a scaler rounds its value to fp32
