"""fp16 kernels for a CPU that compute in fp32 and round the result to fp16, as a GPU's tensor cores do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.kernel_overrides import SharedOverrides, call_without_cpu_autocast, wrap_kernel

# Inductor calls the `out` overloads.
SLOW_IN_HALF = (
    "convolution",
    "convolution_backward",
    "mm",
    "mm.out",
    "addmm",
    "addmm.out",
    "bmm",
    "bmm.out",
    "baddbmm",
    "baddbmm.out",
    "addbmm",
)


def fast_half_kernels() -> AbstractContextManager[None]:
    """Make fp16 convolutions and matrix products on a CPU about as fast as fp32's.

    Inputs and results stay fp16, so they overflow and round as they do on a GPU. The change is made in the CPU back
    end: it holds for the whole process, in backward too, and a dispatch mode still sees one fp16 op. Re-entrant.

    Example:
        >>> with fast_half_kernels():
        ...     torch.nn.Conv2d(3, 8, 3).half()(torch.ones(1, 3, 8, 8).half()).dtype
        torch.float16
    """
    return _KERNELS


def _through_fp32(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.float16:
        return kernel(*args, **kwargs)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if any(tensor.is_floating_point() and tensor.dtype != torch.float16 for tensor in tensors):
        return kernel(*args, **kwargs)  # widening would hide torch's error on mixed dtypes
    out = kwargs.get("out")
    wide_kwargs = {name: _widen(value) for name, value in kwargs.items()}
    # Autocast is on when backward runs inside a step, and would narrow the inputs of the ops that the kernel calls.
    result = call_without_cpu_autocast(kernel, *map(_widen, args), **wide_kwargs)
    if out is not None:
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return tuple(map(_narrow, result)) if isinstance(result, tuple) else _narrow(result)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


def _narrow(value: Any) -> Any:
    return value.half() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def _overrides() -> Iterator[AbstractContextManager[None]]:
    for name in SLOW_IN_HALF:
        # Innermost, so that any other wrapper, such as a simulated fault, sees the fp16 call.
        yield wrap_kernel(f"aten::{name}", "CPU", _through_fp32, innermost=True)


_KERNELS = SharedOverrides(_overrides)
