"""What one operator call reads and writes, and what it should have computed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite, torch_private
from amp_recipes.numerics.random_state import RandomState

OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "set_", "resize_"})
UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
# They turn NaN into an ordinary index or flag, unlike isnan and eq, by which a model looks for it on purpose.
DECIDING = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "gt", "ge", "lt", "le", "nms"})
_PRODUCTS = ("conv", "linear", "matmul")
_MULTI_STEP = ("loss", "norm", "dist", "addc", "var", "std", "lerp", "sum", "mean", "pow", "prod", "attention", "div")


def dense_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if value.is_sparse:
                yield torch_private.sparse_values(value)
            elif finite.is_dense(value):
                yield value
        elif isinstance(value, list | tuple):
            yield from dense_tensors(value)


def written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    written = torch_private.written_arguments(op)
    return list(dense_tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in written)) if written else []


def running_statistics(name: str, args: Any) -> list[Tensor]:
    """Those that a batch norm in training updates without declaring it. Its result does not depend on them."""
    updates = name.endswith("batch_norm") and len(args) > 5 and args[5] is True
    return list(dense_tensors(args[3:5])) if updates or name.startswith("batch_norm_gather_stats") else []


def run_wider(op: Any, args: Any, kwargs: dict[str, Any], stand_ins: dict[int, Tensor] | None = None) -> list[Tensor]:
    """Run ``op`` on copies of its arguments in the next wider dtype, leaving no trace.

    Args:
        stand_ins: By ``id``, what arguments held before the op wrote to them.
    """
    tensors = list(dense_tensors([*args, *kwargs.values()]))
    narrow = any(t.dtype in finite.HALF_DTYPES for t in tensors) or kwargs.get("dtype") in finite.HALF_DTYPES
    wide = torch.float32 if narrow else torch.float64

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = (stand_ins or {}).get(id(value), value).detach()
            return value.to(wide if value.is_floating_point() else value.dtype, copy=True)
        if isinstance(value, list | tuple):
            return type(value)(map(widen, value))
        return wide if isinstance(value, torch.dtype) and value.is_floating_point else value

    random = RandomState(tensors[0].device if tensors else torch.device("cpu"))
    wide_args, wide_kwargs = widen(list(args)), {name: widen(value) for name, value in kwargs.items()}
    try:
        result = op(*wide_args, **wide_kwargs)
    except (RuntimeError, TypeError):
        return []  # a kernel that exists only in half precision proves nothing
    finally:
        random.undo_draws()
    return list(dense_tensors([result])) or written_tensors(op, wide_args, wide_kwargs)


def may_overflow_inside(op: Any, inputs: list[Tensor], dtype: torch.dtype) -> bool:
    """Whether a correct kernel could fail on the way to a result that fits, as a mean of large squares does."""
    name = torch_private.op_name(op)
    if any(word in name for word in _PRODUCTS):
        return False
    if torch_private.is_composite(op):
        return True
    large = max(map(finite.peak, inputs), default=0.0) > torch.finfo(dtype).max ** 0.5 / 8
    return large and any(word in name for word in _MULTI_STEP)
