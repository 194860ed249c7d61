"""The precision of one run: its pins, its master weights and its loss scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from amp_recipes.guard.options import Options
from amp_recipes.guard.record import Record
from amp_recipes.numerics.diagnosis.messages import listing, percent
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.module_tree import ModuleTree, Scope
from amp_recipes.numerics.precision import regions
from amp_recipes.numerics.precision.loss_scale import LossScale, ScaleSettings
from amp_recipes.numerics.precision.pins import Pins, merge_pins
from amp_recipes.numerics.tracing.meter import FP16_MAX


class RunPrecision:
    """Made once the model is complete and the precision plugin has converted it.

    Attributes:
        masters: None unless they are asked for and the model has half-precision weights.
        scale: None outside of training, and where nothing computes in fp16.
        dtypes: The half-precision dtypes in which the model computes.
    """

    def __init__(self, trainer: Trainer, tree: ModuleTree, options: Options, record: Record) -> None:
        self._options, self._record = options, record
        self._device = trainer.strategy.root_device.type
        self._wide_batch = False
        self.held = held_half_dtypes(tree)
        name = str(trainer.precision)
        self.dtypes = self.held | {
            d for d, prefix in zip(HALF_DTYPES, ("16", "bf16"), strict=True) if name.startswith(prefix)
        }
        self.masters = record.masters if options.master_weights and self.held else None
        self.scale = self._make_scale(trainer, tree) if trainer.state.fn == "fit" else None
        self.pins = Pins(tree, masters=self.masters, wrap_root=False)
        self._chosen = tree.resolve(options.fp32_modules)
        if (share := self.pins.share(self._chosen)) > options.max_fp32_share:
            raise ValueError(
                f"fp32_modules holds {percent(share)} of the weights, above max_fp32_share={options.max_fp32_share:g}. "
                "Name fewer modules, or raise the limit."
            )
        self.follow_record()

    def follow_record(self) -> None:
        """Take the pins and the scale from the record, which an earlier run or a checkpoint may have filled."""
        record = self._record
        usable = self._options.may_pin
        ignored = [path for path in record.fp32_modules if not usable or path not in self.pins.tree.modules]
        if ignored:
            reason = "the model has no such modules" if usable else "only AmpGuard and Fp32Fallback apply pins"
            rank_zero_warn(f"The stored fp32 pins of {listing(list(map(repr, ignored)))} are ignored: {reason}.")
        record.fp32_modules = {path: scope for path, scope in record.fp32_modules.items() if path not in ignored}
        self.pin(self._chosen)
        if self.scale is not None and record.loss_scale is not None:
            self.scale.load_state_dict(record.loss_scale)

    def pin(self, further: Mapping[str, Scope]) -> None:
        self._record.fp32_modules = merge_pins(self._record.fp32_modules, further)
        self.pins.apply(self._record.fp32_modules)
        self._record.fp32_share = self.pins.share()

    def remove(self) -> None:
        """Leave the model in the dtypes that it would have without the guard."""
        self.pins.remove()
        self._record.masters.move_to_host()
        for weight in self.pins.tree.root.parameters():
            if weight.grad is not None and weight.grad.dtype != weight.dtype:
                weight.grad = weight.grad.to(weight.dtype)

    def step_context(self, original: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
        """In place of the plugin's context for a step."""
        if self.masters is None and not self._wide_batch and not self.pins.any:
            return original()
        return self._step_context(original)

    def backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """In place of the plugin's ``backward``, which automatic optimization calls outside the step's context."""
        with self.pins.true_fp32(self._device):
            original(*args, **kwargs)

    def step_arguments(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        return regions.cast(arguments) if "" in self.pins.mapping else arguments

    def convert_input(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """In place of the cast of "16-true": a tensor that would overflow stays fp32, for a pinned module to take."""
        self._wide_batch = False

        def convert(tensor: Tensor) -> Any:
            if tensor.dtype not in (torch.float32, torch.float64) or not _overflows_fp16(tensor):
                return original(tensor)
            self._wide_batch = True
            return tensor.float()

        return apply_to_collection(batch, Tensor, convert)

    @contextmanager
    def _step_context(self, original: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        with original(), self.pins.step_region(self._device, half_weights=self.masters is not None or self._wide_batch):
            yield

    def _make_scale(self, trainer: Trainer, tree: ModuleTree) -> LossScale | None:
        settings = self._options.part(ScaleSettings)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and scaler.is_enabled():
            return LossScale(settings, scaler)
        trains_fp16 = any(p.dtype == torch.float16 and p.requires_grad for p in tree.root.parameters())
        if scaler is None and self._options.scales_half_weights and (trains_fp16 or trainer.precision == "16-true"):
            return LossScale(settings)
        if settings != ScaleSettings():
            rank_zero_warn(
                f"The loss scale's settings are ignored: this run, in {trainer.precision}, has no loss scale."
            )
        return None


def held_half_dtypes(tree: ModuleTree) -> set[torch.dtype]:
    return {weight.dtype for weight in tree.root.parameters()} & set(HALF_DTYPES)


def _overflows_fp16(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.numel() == 0:
        return False
    values: Any = tensor.detach().numpy() if tensor.is_cpu else tensor  # a batch is still on the host, as a rule
    if values.min() >= -FP16_MAX and values.max() <= FP16_MAX:
        return False
    large = tensor[tensor.isfinite() & (tensor.abs() > FP16_MAX)]
    return bool((large > -1e8).any())  # below that lies an additive mask, for which -inf does as well
