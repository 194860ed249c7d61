"""Connect Lightning's precision plugin with the run's pins, masters and scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer

from amp_recipes.engine.options import Options
from amp_recipes.engine.precision import Precision, trains_in_fp16, warn_of_unused_settings
from amp_recipes.engine.run_state import RunState
from amp_recipes.integrations.precision_names import dtype_named
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.loss_scale import LossScale


def precision_of(trainer: Trainer, tree: ModuleTree, options: Options, record: RunState) -> Precision:
    dtype = dtype_named(str(trainer.precision))
    scale = _make_scale(trainer, tree, options) if trainer.state.fn == "fit" else None
    return Precision(tree, options, record, dtype=dtype, scale=scale, wrap_root=False)


def _make_scale(trainer: Trainer, tree: ModuleTree, options: Options) -> LossScale | None:
    settings = options.scale_settings
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        return LossScale(settings, scaler)
    if scaler is None and options.scales_half_weights and (trains_in_fp16(tree) or trainer.precision == "16-true"):
        return LossScale(settings)
    warn_of_unused_settings(options, str(trainer.precision))
    return None


class PluginContexts:
    """Each method stands in for the plugin's that it gets as ``original``."""

    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._precision = precision
        self._device = device.type

    def step_context(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        half_weights = self._precision.masters is not None or self._precision.batch_cast.is_wide
        return self._with_pins(original, half_weights) if half_weights or self._precision.pins.any else original()

    def backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Automatic optimization calls it outside the step's context."""
        with self._precision.pins.true_fp32(self._device):
            original(*args, **kwargs)

    def convert_input(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """The cast of true half precision."""
        return self._precision.batch_cast.convert(original, batch, self._precision.fp32_fields)

    @contextmanager
    def _with_pins(self, original: Callable[[], AbstractContextManager[None]], half_weights: bool) -> Iterator[None]:
        with original(), self._precision.pins.step_region(self._device, half_weights=half_weights):
            yield
