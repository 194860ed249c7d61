"""Keep weight averaging working when a half-precision model has some fp32 weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from amp_recipes.callbacks.lightning_private import averaged_model
from amp_recipes.callbacks.patching import patch
from amp_recipes.numerics.masters import Masters


def feed_averaged_models(stack: ExitStack, trainer: Trainer, masters: Masters | None) -> None:
    """An average's fused update needs equal dtypes. With masters it is kept in fp32, and is an average of them."""
    for average in map(averaged_model, trainer.callbacks):  # type: ignore[attr-defined]
        if average is not None and masters is not None:
            average.float()
        if isinstance(average, AveragedModel):
            patch(stack, average, "update_parameters", partial(_update, average.module, masters))


def _update(average: nn.Module, masters: Masters | None, original: Callable[[Any], None], model: nn.Module) -> None:
    def like(averaged: Iterable[Tensor], current: Iterable[Tensor]) -> list[Tensor]:
        return [
            (masters.value(tensor) if masters is not None and tensor.dtype != other.dtype else tensor).to(other.dtype)
            for other, tensor in zip(averaged, current, strict=True)
        ]

    parameters, buffers = like(average.parameters(), model.parameters()), like(average.buffers(), model.buffers())
    original(SimpleNamespace(parameters=lambda: parameters, buffers=lambda: buffers))
