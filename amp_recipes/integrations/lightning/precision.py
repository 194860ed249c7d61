"""Connect Lightning's precision plugin with the run's pins, masters and scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from amp_recipes.guard.options import Options
from amp_recipes.guard.precision import Precision, trains_in_fp16, warn_of_unused_settings
from amp_recipes.guard.record import Record
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.precision.loss_scale import LossScale
from amp_recipes.numerics.tracing.meter import FP16_MAX

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16}


def precision_of(trainer: Trainer, tree: ModuleTree, options: Options, record: Record) -> Precision:
    dtype = _DTYPES.get(str(trainer.precision).partition("-")[0], torch.float32)
    scale = _make_scale(trainer, tree, options) if trainer.state.fn == "fit" else None
    return Precision(tree, options, record, dtype=dtype, scale=scale, wrap_root=False)


def _make_scale(trainer: Trainer, tree: ModuleTree, options: Options) -> LossScale | None:
    settings, scaler = options.scale_settings, getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and scaler.is_enabled():
        return LossScale(settings, scaler)
    if scaler is None and options.scales_half_weights and (trains_in_fp16(tree) or trainer.precision == "16-true"):
        return LossScale(settings)
    warn_of_unused_settings(options, str(trainer.precision))
    return None


class PluginContexts:
    """Each method stands in for the plugin's that it gets as ``original``."""

    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._precision, self._device = precision, device.type
        self._wide_batch = False

    def step_context(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        half_weights = self._precision.masters is not None or self._wide_batch
        return self._with_pins(original, half_weights) if half_weights or self._precision.pins.any else original()

    def backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Automatic optimization calls it outside the step's context."""
        with self._precision.pins.true_fp32(self._device):
            original(*args, **kwargs)

    def convert_input(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """The cast of "16-true": a tensor that would overflow stays fp32, for a pinned module to take."""
        self._wide_batch = False

        def convert(tensor: Tensor) -> Any:
            if tensor.dtype not in (torch.float32, torch.float64) or not _overflows_fp16(tensor):
                return original(tensor)
            self._wide_batch = True
            return tensor.float()

        return apply_to_collection(batch, Tensor, convert)

    @contextmanager
    def _with_pins(self, original: Callable[[], AbstractContextManager[None]], half_weights: bool) -> Iterator[None]:
        with original(), self._precision.pins.step_region(self._device, half_weights=half_weights):
            yield


def _overflows_fp16(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.numel() == 0:
        return False
    values: Any = tensor.detach().numpy() if tensor.is_cpu else tensor  # a batch is still on the host, as a rule
    if values.min() >= -FP16_MAX and values.max() <= FP16_MAX:
        return False
    large = tensor[tensor.isfinite() & (tensor.abs() > FP16_MAX)]
    return bool((large > -1e8).any())  # below that lies an additive mask, for which -inf does as well
