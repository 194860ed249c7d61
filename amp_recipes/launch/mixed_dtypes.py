"""Let a program's own code go on when a pin hands it fp32 values, where it has only ever met half-precision ones.

Most ops promote their inputs. Those listed here would raise.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.precision.pins import regions
from amp_recipes.torch_hooks import private_ops
from amp_recipes.torch_hooks.kernel_overrides import call_without_cpu_autocast, wrap_kernel

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution")
_AVERAGES = ("lerp_.Scalar", "lerp_.Tensor")
_INDEXED_WRITES = (
    *("_index_put_impl_", "masked_scatter_"),  # which the forms that are not in place call too
    *("index_copy", "index_add", "scatter.src", "scatter_add", "scatter_reduce.two"),
    *("index_copy_", "index_add_", "scatter_.src", "scatter_add_", "scatter_reduce_.two"),
)


def accept_mixed_dtypes(stack: ExitStack, device: torch.device) -> None:
    key = private_ops.dispatch_key(device)
    for names, wrapper in ((_PRODUCTS, _in_wider_dtype), ((*_AVERAGES, *_INDEXED_WRITES), _in_targets_dtype)):
        for name in names:
            stack.enter_context(wrap_kernel(f"aten::{name}", key, wrapper))


def _in_wider_dtype(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in args):
        return call_without_cpu_autocast(kernel, *regions.cast(args), **kwargs)
    return kernel(*args, **kwargs)


def _in_targets_dtype(kernel: Callable[..., Any], target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if target.is_floating_point():
        args = regions.cast(args, (*HALF_DTYPES, torch.float32), target.dtype)
    return kernel(target, *args, **kwargs)
