"""Private API of torch's tensors and modules."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from amp_recipes.torch_hooks import private_deepspeed

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
METRIC_INTERNALS = frozenset({"_defaults", "_persistent", "_reductions"})  # torchmetrics' constant tables
_VERSION = operator.attrgetter("_version")
DATA = vars(torch._C.TensorBase)["data"]  # the property, for a subclass that overrides it


def largest_magnitudes(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    """Return each tensor's inf norm, the only one that cannot overflow. One fused pass on an accelerator."""
    return torch._foreach_norm(list(tensors), float("inf"), dtype=dtype)


def highest_values(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's maximum, or NaN, in one fused pass. CUDA may give 0 in place of a negative result."""
    return torch._foreach_max(list(tensors))


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each tensor's 2-norm, in fp32 at least. One fused pass on an accelerator."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.promote_types(tensors[0].dtype, torch.float32))


def uncounted(tensor: Tensor) -> Tensor:
    """``tensor.data``, for a subclass that overrides that property."""
    return DATA.__get__(tensor)


# A context in which no subclass's `__torch_function__` is called.
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """``torch.cat`` of the flattened tensors, in one call that autograd does not see. A lone tensor is not copied."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._C._nn.flatten_dense_tensors(list(tensors))


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def clone_all(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return copies of floating-point tensors, allocated and filled in one call. A product with 1 is exact."""
    return torch._foreach_mul(list(tensors), 1)


def any_requires_grad(tensors: list[Tensor]) -> bool:
    return torch._C._any_requires_grad(tensors)


def add_all(targets: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(others))


def multiply_all(targets: Sequence[Tensor], factor: float) -> None:
    """Multiply in place. The factor goes as a tensor, since an unfused op would round a number to half precision."""
    dtype = torch.promote_types(targets[0].dtype, torch.float32).to_real()
    torch._foreach_mul_(list(targets), torch.tensor(factor, dtype=dtype, device="cpu"))


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a COO tensor, without the sort that ``coalesce`` needs."""
    return tensor._values()


def inner_tensors(wrapper: Any) -> list[Tensor]:
    """The tensors that a traceable wrapper subclass is made of."""
    return [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]


def stamps(tensors: Sequence[Tensor]) -> list[int]:
    """Return a number for each tensor that changes with a write or new memory, unless through ``.data``."""
    with suppress(RuntimeError):  # asking each tensor for its kind first would double the time
        return list(map(operator.add, map(Tensor.data_ptr, tensors), map(_VERSION, tensors)))
    return [(id(t) if t.is_sparse else t.data_ptr()) + (0 if t.is_inference() else t._version) for t in tensors]


def write_count(tensors: Sequence[Tensor]) -> int:
    return sum(stamps(tensors))


# Whether a tensor is one of forward-mode AD's zeros, which have no memory. It is asked too often for a wrapper.
is_implicit_zero: Callable[[Tensor], bool] = Tensor._is_zerotensor


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def inside_function_transform() -> bool:
    """Whether ``vmap`` or the like is running: its tensors must not be kept."""
    return torch._C._are_functorch_transforms_active()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    held = module._parameters
    return dict(held.items()) if private_deepspeed.gathers_when_read(module) else _as_dict(held)


def own_children(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._modules)


def hooks_of(module: nn.Module) -> list[Any]:
    """Return what is called before and after the module's forward and backward passes."""
    return [hook for table in _hook_tables(module) for hook in table.values()]


def next_hook_number() -> int:
    return RemovableHandle.next_id


def remove_hooks(module: nn.Module, chosen: Callable[[int, Any], bool]) -> None:
    """Remove those that are ``chosen`` by their number and their function."""
    for table in _hook_tables(module):
        for number in [number for number, hook in table.items() if chosen(number, hook)]:
            del table[number]


def _hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def _as_dict(held: Any) -> dict[str, Any]:
    """The module's own dict; of a TorchScript module, which has none, a copy."""
    return held if isinstance(held, dict) else dict(held.items())


def metric_state_names(module: nn.Module) -> Sequence[str]:
    """The states of a torchmetrics ``Metric``; empty for any other module."""
    return list(vars(module).get("_defaults", ())) if hasattr(type(module), "metric_state") else ()


def widen_metric_states(module: nn.Module) -> None:
    """Have a torchmetrics ``Metric`` count in fp32, also after a reset. Its child modules and buffers stay."""
    if not hasattr(type(module), "metric_state"):
        return
    half = (torch.float16, torch.bfloat16)
    held = vars(module)
    for name in metric_state_names(module):
        for table in (held, held["_defaults"]):
            if isinstance(state := table.get(name), Tensor) and state.dtype in half:
                table[name] = state.float()
    if held.get("_dtype") in half:  # MeanMetric and its kin cast their inputs to it
        held["_dtype"] = torch.float32
