"""Private API of torch's dispatcher and operators."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from amp_recipes.torch_hooks.private_compile import never_compile_alone


class OpObserver(TorchDispatchMode):
    """A dispatch mode that only looks on, so compiled code stays compiled under it."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        never_compile_alone(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's own way to do that imports Dynamo

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Pass ``op`` on. Autocast is off inside a mode, but an op that calls other ops needs it for those."""
        whole = torch.is_inference_mode_enabled() and is_composite(op)
        if not (whole or _calls_other_ops(op)):
            return op(*args, **kwargs)
        with torch.overrides.enable_reentrant_dispatch():  # the state in which the op was called
            devices = [device for device in device_types() if torch.is_autocast_enabled(device)]
        devices = [device for device in devices if whole or not _autocast_ends_above(op, device)]
        try:
            for device in devices:
                torch.set_autocast_enabled(device, True)
            return op(*args, **kwargs)
        finally:
            for device in devices:
                torch.set_autocast_enabled(device, False)

    def set_aside(self) -> AbstractContextManager[Any]:
        """Leave the stack of modes for a while, unless another mode lies on top."""
        return _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext()

    def leave_for_this_node(self) -> None:
        """Leave the stack of modes, from a node's pre-hook. Autograd sets the stack anew for each node."""
        if _get_current_dispatch_mode() is self:
            torch._C._pop_torch_dispatch_stack(None)


# torch's ops whose kernels call ops that autocast casts, each with the op that leads to it and may have a rule.
_CALLING_OTHER_OPS = {
    "aten::_trilinear": "aten::bilinear",
    "aten::linalg_pinv.atol_rtol_tensor": "aten::pinverse",
    "aten::affine_grid_generator": None,
    "aten::_transformer_encoder_layer_fwd": None,
}


@functools.cache
def _calls_other_ops(op: Any) -> bool:
    """Return whether the op's kernel may call ops that autocast casts, as any ``torch.library.custom_op`` may."""
    if type(op) is not torch._ops.OpOverload or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return op.namespace != "aten" or op.name() in _CALLING_OTHER_OPS


def _autocast_ends_above(op: Any, device: str) -> bool:
    """Whether a rule of autocast has been applied on the way to ``op``, which switches it off for all below."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device)}"
    names = filter(None, (op.name(), _CALLING_OTHER_OPS.get(op.name())))
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for name in names)


def device_types() -> tuple[str, ...]:
    """Return the device types that may have an autocast, the accelerator's first."""
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else (accelerator.type, "cpu")


def without_modes() -> AbstractContextManager[Any]:
    """Hide the guard's own ops from the user's dispatch modes, such as a counter."""
    return nullcontext() if _get_current_dispatch_mode() is None else _disable_current_modes()


@functools.cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that ``op`` declares it writes to."""
    arguments = op._schema.arguments if isinstance(op, torch._ops.OpOverload) else ()
    return tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info is not None and a.alias_info.is_write)


@functools.cache
def out_arguments(op: Any) -> tuple[str, ...]:
    """The names of the arguments, such as ``out``, that one of torch's own ops resizes and fills with its results."""
    return tuple(a.name for a in op._schema.arguments if a.is_out) if getattr(op, "namespace", None) == "aten" else ()


_BELOW_CPU_AUTOCAST = torch._C._dispatch_keyset_full_after(torch.DispatchKey.AutocastCPU)


def below_cpu_autocast(op: Any, keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    """Go on with a call as if ``op`` had no rule of autocast, which stays on for the ops that it is made of."""
    return op.redispatch(keyset & _BELOW_CPU_AUTOCAST, *args, **kwargs)


@functools.cache
def argument_names(op: Any) -> tuple[str, ...]:
    """Return the names of the op's arguments. A higher-order op declares none."""
    return tuple(a.name for a in op._schema.arguments) if isinstance(op, torch._ops.OpOverload) else ()


@functools.cache
def op_name(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op).__name__)


def is_collective(op: Any) -> bool:
    return getattr(op, "namespace", None) in ("c10d", "_c10d_functional")


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether ``op`` is made of other ops. A mode sees such an op whole only under ``inference_mode``."""
    # The op's own has_kernel_for_dispatch_key also counts decompositions that only export uses.
    known = isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


@functools.cache
def is_view(op: Any) -> bool:
    """Whether ``op`` always returns a view of an argument that was there before."""
    return bool(getattr(op, "is_view", False)) and not is_composite(op) and op_name(op) != "lift_fresh"


def dispatch_key(device: torch.device) -> str:
    """The dispatcher's name for the back end of ``device``, such as ``"CUDA"``."""
    return torch._C._dispatch_key_for_device(device.type)
