"""Add what the pins need to the precision plugin's own contexts and casts."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from amp_recipes.run.precision import Precision


class PluginContexts:
    """Each method stands in for the plugin's that it gets as ``original``."""

    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._precision = precision
        self._device = device.type

    def step_context(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        return self._with_pins(original) if self._precision.meets_fp32 or self._precision.pins.any else original()

    def backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Automatic optimization calls it outside the step's context."""
        with self._precision.pins.true_fp32(self._device):
            original(*args, **kwargs)

    def convert_input(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """The cast of true half precision."""
        return self._precision.batch_cast.convert(original, batch, self._precision.fp32_fields)

    @contextmanager
    def _with_pins(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with original(), self._precision.pins.step_region(self._device, half_weights=self._precision.meets_fp32):
            yield
