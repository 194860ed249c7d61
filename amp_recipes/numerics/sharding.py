"""Models whose weights are spread over the ranks: FSDP2's and ZeRO's are supported, all others refused."""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.numerics.module_tree import ModuleTree, ancestors
from amp_recipes.torch_hooks import private_autograd, private_deepspeed, private_fsdp, private_tensors


def is_distributed(tensor: Tensor) -> bool:
    # That module is slow to import, and until it is imported there are no such tensors.
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def sharded_like(shard: Tensor, weight: Any) -> Tensor:
    """``shard`` as this rank's part of a tensor that is spread like ``weight``, if that is sharded."""
    if not is_distributed(weight):
        return shard
    whole = {"shape": weight.shape, "stride": weight.stride()}
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        shard, weight.device_mesh, weight.placements, **whole
    )


def units_of(model: nn.Module) -> list[Any]:
    """Return the modules on which ``fully_shard`` was called, the outermost first."""
    return [module for module in model.modules() if private_fsdp.is_unit(module)]


def is_under_zero(model: nn.Module) -> bool:
    return any(map(private_deepspeed.is_zeros, model.parameters()))


def is_managed(module: nn.Module) -> bool:
    """Return whether FSDP or ZeRO holds its weights, which a pin must then widen at each call."""
    return private_fsdp.is_under_fsdp(module) or is_under_zero(module)


def is_partitioned(model: nn.Module) -> bool:
    """Return whether ZeRO 3 holds any of its weights, so that no rank can run it alone."""
    return any(map(private_deepspeed.is_partitioned, model.parameters()))


def gathered_dtypes(tree: ModuleTree) -> dict[str, torch.dtype]:
    """Return the modules whose weights a ``MixedPrecisionPolicy`` gathers in half precision."""
    policies = {path: private_fsdp.policy_of(m) for path, m in tree.modules.items() if private_fsdp.is_unit(m)}
    found = {}
    for path in tree.modules:
        policy = next((policies[holder] for holder in (path, *ancestors(path)) if holder in policies), None)
        if policy is not None and policy.param_dtype in HALF_DTYPES:
            found[path] = policy.param_dtype
    return found


def has_narrow_weights(module: nn.Module, whole: bool) -> bool:
    """Return whether a pinned module's weights are still in half precision, as ZeRO's are. One stands for a child's."""
    own = (*private_tensors.own_parameters(module).values(), *private_tensors.own_buffers(module).values())
    return any(map(_is_narrow, own)) or (whole and _is_narrow(next(module.parameters(), None)))


def call_with_wide_weights(
    module: nn.Module, whole: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``method`` with the module's weights and buffers in fp32; with ``whole``, its children's too."""
    if private_deepspeed.gathers_when_read(module):
        return _call_widening_on_read(module.modules() if whole else [module], partial(method, *args, **kwargs))
    modules = list(module.modules()) if whole else [module]
    for buffers in map(private_tensors.own_buffers, modules):  # for good, since statistics are written to
        buffers.update({name: buffer.float() for name, buffer in buffers.items() if _is_narrow(buffer)})
    holders = map(private_tensors.own_parameters, modules)
    narrow = [(holder, *item) for holder in holders for item in holder.items() if _is_narrow(item[1])]
    swapped = [(holder, name, weight, weight.float()) for holder, name, weight in narrow]
    try:
        for holder, name, _, wide in swapped:
            holder[name] = wide
        if not swapped or torch.compiler.is_compiling():
            return method(*args, **kwargs)
        with _saving_narrow(WeakKeyDictionary({wide.untyped_storage(): weight for _, _, weight, wide in swapped})):
            return method(*args, **kwargs)
    finally:
        for holder, name, weight, wide in swapped:
            if holder[name] is wide:  # a child that is a unit of its own may have gone back to its shard
                holder[name] = weight


def unsupported_sharding(model: nn.Module) -> str | None:
    """Say what of ``model`` is sharded in another way than by ``fully_shard`` over all the ranks."""
    in_units = {id(module) for unit in units_of(model) for module in unit.modules()}
    for path, module in model.named_modules():
        place = f"module {path!r}" if path else "the model"
        if private_fsdp.is_under_fsdp(module) and id(module) not in in_units:
            return f"FSDP1, which manages {place}"
        weights: list[Any] = list(filter(is_distributed, module.parameters(recurse=False)))
        for weight in weights:
            *others, _ = weight.placements
            if id(module) not in in_units or not all(placement.is_replicate() for placement in others):
                return f"tensor parallelism, by which {place} is split"
            if weight.device_mesh.size() != dist.get_world_size():
                return f"pipeline parallelism, or any mesh that leaves out some ranks, as that of {place} does"
    return None


def refuse_sharded(model: nn.Module, refuser: str) -> None:
    """Raise a ValueError, in the name of ``refuser``, if FSDP or tensor parallelism holds any part of ``model``."""
    for path, module in model.named_modules():
        if private_fsdp.is_under_fsdp(module):
            how = "is managed by FSDP"
        elif private_deepspeed.is_engine(module) or any(map(private_deepspeed.is_zeros, module.parameters(False))):
            how = "is managed by DeepSpeed"
        elif any(map(is_distributed, module.parameters(recurse=False))):
            how = "holds DTensors"
        else:
            continue
        raise ValueError(
            f"{refuser} does not support sharded weights, since it runs on one rank: "
            f"{f'module {path!r}' if path else 'the model'} {how}. "
            "Use it on an unsharded copy of the model, or guard the run, which works under FSDP2 and ZeRO."
        )


def _call_widening_on_read(modules: Iterable[nn.Module], call: Callable[[], Any]) -> Any:
    """ZeRO 3 gathers a child's weights only when the child runs, or when they are read."""
    narrow: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()

    def widen(weight: Any) -> Any:
        if not _is_narrow(weight):
            return weight
        wide = weight.float()
        narrow[wide.untyped_storage()] = weight
        return wide

    with private_deepspeed.reading_weights(modules, widen), _saving_narrow(narrow):
        return call()


def _saving_narrow(narrow: Mapping[Any, Tensor]) -> AbstractContextManager[Any]:
    """Have the graph keep the gathered weights, which are freed, and not their wide copies, which would pile up.

    Args:
        narrow: The weights, by the storage of their copies.
    """
    if not torch.is_grad_enabled():
        return nullcontext()
    pack_other, unpack_other = private_autograd.saving_hooks() or (Tensor.detach, lambda tensor: tensor)

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if (weight := narrow.get(tensor.untyped_storage()) if is_dense(tensor) else None) is None:
            return partial(unpack_other, pack_other(tensor))
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: private_deepspeed.gathered_in_fp32(weight).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, operator.call)


def _is_narrow(weight: Tensor | None) -> bool:
    return weight is not None and weight.dtype in HALF_DTYPES and is_dense(weight)
