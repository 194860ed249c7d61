"""Every use of FSDP2's private API. `tests/distributed/test_fsdp.py` fails when one of them moves."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from amp_recipes.torch_hooks.patching import patch


def is_unit(module: object) -> bool:
    """Return whether ``fully_shard`` was called on it, without importing that slow package."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def begins_gather(op: Any) -> bool:
    """Return whether ``op`` returns the whole buffer of a gather, of which it has written only this rank's part."""
    return getattr(op, "__name__", "") == "all_gather_copy_in.default"


def leads_its_unit(module: Any) -> bool:
    """Return whether calling ``module`` gathers its unit. Of modules sharded as a list, only the first does."""
    return module._get_fsdp_state()._modules[0] is module


def state_attributes(module: nn.Module) -> list[str]:
    """The attributes in which FSDP keeps its own state."""
    return [name for name in vars(module) if name.startswith("__composable_api_")]


def policy_of(unit: Any) -> Any:
    return unit._get_fsdp_state()._mp_policy


def set_casts(unit: Any, *, enabled: bool) -> None:
    """Switch the casts of a unit's inputs and outputs off, or back to what its policy asks for."""
    state = unit._get_fsdp_state()
    own = vars(state).pop("_own_mp_policy", state._mp_policy)
    state._mp_policy = own if enabled else dataclasses.replace(own, cast_forward_inputs=False, output_dtype=None)
    if not enabled:
        state._own_mp_policy = own


def end_iteration(units: list[Any]) -> None:
    """Free the gathered weights, and forget a forward pass that had no backward pass, or that raised."""
    for unit in units:
        if not (state := unit._get_fsdp_state())._is_root:
            continue
        if hasattr(unit, "reset_iter_state"):
            unit.reset_iter_state()
            continue
        state._state_ctx.iter_forward_root = None
        state._state_ctx.post_backward_final_callback_queued = False
        state._comm_ctx.post_forward_order.clear()
        for each in state._state_ctx.all_states:
            for part in (each, *_groups(each)):
                part._training_state = type(part._training_state).IDLE
            for group in _groups(each):
                group._post_forward_indices.clear()
    for unit in units:
        unit.reshard()


def watch_gathers(stack: ExitStack, units: list[Any], note: Callable[[int], None]) -> None:
    """Until ``stack`` closes, call ``note`` before each gather from the shards, with a number for its weights."""

    def unshard(number: int, group: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if group.is_sharded and group._all_gather_result is None:
            note(number)
        original(*args, **kwargs)

    for number, group in enumerate(_groups_in(units)):
        patch(stack, group, "unshard", partial(unshard, number, group))


def gather_and_free(units: list[Any], number: int) -> None:
    """Make the gather that :func:`watch_gathers` gave this ``number``. End the iteration first."""
    group = _groups_in(units)[number]
    group.lazy_init()
    group.unshard()
    group.wait_for_unshard()
    group.reshard()


def gathered_weights(units: list[Any]) -> list[tuple[Tensor, Tensor | None]]:
    """Each sharded weight, and the one that stands for it in the graph, once it has been gathered."""
    weights = (weight for group in _groups_in(units) for weight in group.fsdp_params)
    return [(weight.sharded_param, getattr(weight, "_unsharded_param", None)) for weight in weights]


def gradient_holders(units: list[Any]) -> Iterator[tuple[Tensor, Any, str]]:
    """Yield where gradients wait while their reduction is off: a sharded weight, an object and its attribute."""
    for group in _groups_in(units):
        for weight in group.fsdp_params:
            yield weight.sharded_param, weight, "unsharded_accumulated_grad"
            if hasattr(weight, "_unsharded_param"):
                yield weight.sharded_param, weight._unsharded_param, "grad"
        if group.fsdp_params:  # under HSDP, the whole unit's, before the replicas share them
            yield group.fsdp_params[0].sharded_param, group, "_partial_reduce_output"


def whole_gradients(units: list[Any]) -> list[tuple[Tensor, Tensor]]:
    """The gradients that wait, each after its sharded weight."""
    held = ((weight, getattr(holder, name)) for weight, holder, name in gradient_holders(units))
    return [(weight, gradient) for weight, gradient in held if gradient is not None]


def end_backward(units: list[Any]) -> None:
    """Do what the end of a backward pass does: reduce the gradients that wait, unless that is switched off."""
    for group in _groups_in(units):
        if group._partial_reduce_output is not None and group.all_reduce_grads:  # it goes only along with new ones
            for weight in group.fsdp_params:
                if weight.sharded_param.requires_grad and weight.unsharded_accumulated_grad is None:
                    weight.unsharded_accumulated_grad = weight._unsharded_param.new_zeros(
                        weight._orig_size, dtype=group._partial_reduce_output.dtype
                    )
        group.post_backward()
    for unit in units:
        if (state := unit._get_fsdp_state())._is_root:
            state._root_post_backward_final_callback()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is. ``to_local`` would add to the graph."""
    return getattr(tensor, "_local_tensor", tensor)


def _groups_in(units: list[Any]) -> list[Any]:
    return [group for unit in units if leads_its_unit(unit) for group in _groups(unit._get_fsdp_state())]


def _groups(state: Any) -> list[Any]:
    """Return a unit's groups of weights. In torch 2.10 it has one at most."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def is_under_fsdp(module: nn.Module) -> bool:
    """Return whether either version of FSDP manages the module, also while its weights are gathered."""
    return bool(vars(module).get("_is_fsdp_managed_module"))
