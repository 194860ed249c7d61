"""fp16 kernels for a CPU that compute in fp32 and round the result to fp16, as a GPU's tensor cores do."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.cpu.blocks import Overrides
from amp_recipes.torch_hooks.kernel_overrides import Wrapper, call_without_cpu_autocast, wrap_kernel

Kernel = Callable[..., Any]


def fast_half_kernels() -> AbstractContextManager[None]:
    """Make fp16 convolutions, matrix products and attention on a CPU about as fast as fp32's.

    Inputs and results stay fp16, so they overflow and round as they do on a GPU. The change is made in the CPU back
    end: it holds for the whole process, in backward too, and a dispatch mode still sees one fp16 op. Re-entrant.

    Example:
        >>> with fast_half_kernels():
        ...     torch.nn.Conv2d(3, 8, 3).half()(torch.ones(1, 3, 8, 8).half()).dtype
        torch.float16
    """
    return KERNELS.everywhere


def _through_fp32(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if not _all_half(args, kwargs):
        return kernel(*args, **kwargs)
    result = _in_fp32(kernel, args, kwargs)
    out = kwargs.get("out")
    if out is not None:
        return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
    return _rounded(result)


def _through_fp32_in_place(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Tensor:
    return args[0].copy_(_in_fp32(kernel, args, kwargs)) if _all_half(args, kwargs) else kernel(*args, **kwargs)


def _attention(kernel: Kernel, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    if not _all_half(args[:3], {}):  # the mask may be fp32
        return kernel(*args, **kwargs)
    output, logsumexp = _in_fp32(kernel, args, kwargs)
    return output.half(), logsumexp  # which torch keeps in fp32 too


def _attention_backward(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return _rounded(_in_fp32(kernel, args, kwargs)) if _all_half(args[:5], {}) else kernel(*args, **kwargs)


def _all_half(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    # A call with mixed dtypes goes to torch unchanged: widening it would hide an error that a GPU raises.
    return all(value.dtype == torch.float16 for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def _in_fp32(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # Autocast is on when backward runs inside a step, and would narrow the inputs of the ops that the kernel calls.
    return call_without_cpu_autocast(kernel, *map(_widened, args), **{key: _widened(kwargs[key]) for key in kwargs})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


def _rounded(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(None if part is None else part.half() for part in result)
    return result.half()


WRAPPERS: dict[str, Wrapper] = {
    # Many times slower in native fp16.
    **dict.fromkeys(("convolution", "convolution_backward", "mm", "addmm", "bmm", "baddbmm", "addbmm"), _through_fp32),
    **dict.fromkeys(("mm.out", "addmm.out", "bmm.out", "baddbmm.out"), _through_fp32),  # what Inductor calls
    **dict.fromkeys(("addmm_", "baddbmm_", "addbmm_"), _through_fp32_in_place),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    # CUDA has these in fp16, and the CPU does not (or not in every release).
    **dict.fromkeys(("avg_pool3d", "avg_pool3d_backward", "trace"), _through_fp32),
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward"), _through_fp32),
    **dict.fromkeys(("_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward"), _through_fp32),
}


def _overrides() -> Iterator[AbstractContextManager[None]]:
    for name, wrapper in WRAPPERS.items():
        # Innermost, so that any other wrapper, such as a simulated fault, sees the fp16 call.
        yield wrap_kernel(f"aten::{name}", "CPU", partial(_where_wanted, wrapper), innermost=True)


def _where_wanted(wrapper: Wrapper, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper(kernel, *args, **kwargs) if KERNELS.act_here() else kernel(*args, **kwargs)


KERNELS = Overrides(_overrides)
