"""Refuse sharded weights, in which no check would see a NaN."""

from __future__ import annotations

import sys

from torch import nn

from amp_recipes.numerics import torch_private


def refuse_sharded(model: nn.Module, refuser: str) -> None:
    """Raise a ValueError, in the name of ``refuser``, if FSDP or tensor parallelism holds any part of ``model``."""
    # That module is slow to import, and until it is imported there are no such tensors.
    distributed = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    for path, module in model.named_modules():
        if torch_private.is_under_fsdp(module):
            how = "is managed by FSDP"
        elif any(isinstance(weight, distributed) for weight in module.parameters(recurse=False)):
            how = "holds DTensors"
        else:
            continue
        raise ValueError(
            f"{refuser} does not support sharded weights, which it can neither check nor pin: "
            f"{f'module {path!r}' if path else 'the model'} {how}. "
            "Use it on an unsharded copy of the model, on one device."
        )
