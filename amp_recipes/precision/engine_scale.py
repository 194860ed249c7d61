"""The loss scale of a DeepSpeed engine."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from typing_extensions import override

from amp_recipes.precision.loss_scale import DEFAULT_FLOOR, LossScale, ScaleSettings
from amp_recipes.torch_hooks import private_deepspeed


class EngineScale(LossScale):
    """The engine applies, changes and saves it. The guard sets it only where the engine would end the run."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        super().__init__(ScaleSettings())

    @property
    @override
    def value(self) -> float:
        return float(self._scaler.cur_scale)

    @override
    def begin(self, history: Sequence[tuple[int, float]]) -> None:
        """A scale that the engine has loaded stays as it is."""

    @override
    def lower_values(self) -> list[float]:
        """Any overflow that a scale of 1 cures is left to the engine, so the values above that need no trial."""
        return [value for value in (2.0**-power for power in range(64)) if self.floor <= value < self.value]

    @override
    def set(self, value: float) -> None:
        self._scaler.cur_scale = value

    @override
    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "scale": self.value}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The engine's checkpoint has the scale."""

    @contextmanager
    def without_minimum(self) -> Iterator[bool]:
        """Let an update lower a scale that is at the engine's minimum. Yield whether it is."""
        if not private_deepspeed.is_at_minimum_scale(self._engine):
            yield False
            return
        scaler = self._scaler
        minimum = scaler.min_scale
        scaler.min_scale = min(minimum, DEFAULT_FLOOR)
        try:
            yield True
        finally:
            scaler.min_scale = minimum

    @property
    def _scaler(self) -> Any:
        return private_deepspeed.scaler_of(self._engine)
