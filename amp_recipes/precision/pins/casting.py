"""Cast a model that `keep_in_fp32` has pinned, so that the order of the two does not matter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.masters.masters import Masters, slots_in
from amp_recipes.precision.pins.pins import NORMS, Pins
from amp_recipes.precision.pins.wrapped_classes import PinMode, role_of, set_role
from amp_recipes.snapshot.gradients import match_gradient_dtypes

Conversion = Callable[[Tensor], Tensor]


def convert_pinned(model: nn.Module, convert: Callable[..., Any], fn: Conversion, *args: Any, **kwargs: Any) -> Any:
    """Have ``convert`` apply ``fn`` to the model's tensors. A cast takes the pins off, and then applies them anew."""
    if role_of(model) is None or not _sets_dtype(fn):
        return convert(fn, *args, **kwargs)
    roles = [(module, role) for module in model.modules() if (role := role_of(module))]
    pinned = {id(module) for module, role in roles if role.kind in ("own", "all")}
    before = {
        slot: tensor.detach()
        for slot, tensor in slots_in(model)
        if is_dense(tensor) and (id(slot[0]) in pinned or isinstance(slot[0], NORMS))
    }
    for module, _ in roles:
        set_role(module, None)
    try:
        return convert(fn, *args, **kwargs)
    finally:
        for module, role in roles:
            set_role(module, PinMode(role.kind if role.kind in ("own", "all", "holder") else "half"))
        exact = Masters()
        for slot, tensor in slots_in(model):
            if slot in before and tensor.dtype in HALF_DTYPES and not tensor.is_meta:
                exact.offer(tensor, before[slot], slot)
        Pins(ModuleTree(model), masters=exact, lasting=True).apply({})
        match_gradient_dtypes(model.parameters())


def _sets_dtype(fn: Conversion) -> bool:
    """As that of ``half`` does, and that of ``cuda`` does not."""
    wide, narrow = (fn(torch.empty(0, dtype=dtype, device="cpu")) for dtype in (torch.float32, torch.float16))
    return wide.dtype == narrow.dtype
