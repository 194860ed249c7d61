"""Every use of torch's private API. `tests/numerics/test_torch_private.py` fails when one of them moves."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

from amp_recipes.numerics.kernel_overrides import SharedOverrides

BACKWARD_ENTRY = "_engine_run_backward"  # the Python frame in which every backward pass starts
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
METRIC_INTERNALS = frozenset({"_defaults", "_persistent", "_reductions"})  # torchmetrics' constant tables


class OpObserver(TorchDispatchMode):
    """A dispatch mode that only looks on, so compiled code stays compiled under it."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not hasattr(cls, "_should_skip_dynamo"):  # torch 2.10 would compile the observer's own code
            cls.__torch_dispatch__ = torch.compiler.disable(cls.__torch_dispatch__)  # type: ignore[method-assign]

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
    """Another library's op may call anything, as one made with ``torch.library.custom_op`` does."""
    if type(op) is not torch._ops.OpOverload or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return op.namespace != "aten" or op.name() in _CALLING_OTHER_OPS


def _autocast_ends_above(op: Any, device: str) -> bool:
    """Whether a rule of autocast has been applied on the way to ``op``, which switches it off for all below."""
    key = f"Autocast{torch._C._dispatch_key_for_device(device)}"
    names = filter(None, (op.name(), _CALLING_OTHER_OPS.get(op.name())))
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for name in names)


def device_types() -> tuple[str, ...]:
    """Those that may have an autocast, the accelerator's first."""
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else (accelerator.type, "cpu")


def without_modes() -> AbstractContextManager[Any]:
    """For ops that are not the model's, and that a mode of the user's, such as a counter, should not see."""
    return _disable_current_modes()


# Operators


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
    """Empty for a higher-order op, which declares none."""
    return tuple(a.name for a in op._schema.arguments) if isinstance(op, torch._ops.OpOverload) else ()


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


# Tensors and modules


def largest_magnitudes(tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Sequence[Tensor]:
    """One fused pass on an accelerator. Only this norm cannot overflow on finite input."""
    return torch._foreach_norm(list(tensors), float("inf"), dtype=dtype)


def highest_values(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """One fused pass on an accelerator, which passes NaN on. CUDA may give 0 in place of a negative result."""
    return torch._foreach_max(list(tensors))


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The length of each, in fp32 at least. One fused pass on an accelerator."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.promote_types(tensors[0].dtype, torch.float32))


def set_data(tensor: Tensor, value: Tensor) -> None:
    """``tensor.data = value``, for a subclass that overrides that property."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, value)


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """``torch.cat`` of the flattened tensors, in one call that autograd does not see. A lone tensor is not copied."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._C._nn.flatten_dense_tensors(list(tensors))


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(others))


def multiply_all(targets: Sequence[Tensor], factor: float) -> None:
    """Where the op is not fused, a plain number would first be rounded to half precision. CUDA unpacks this one."""
    dtype = torch.promote_types(targets[0].dtype, torch.float32).to_real()
    torch._foreach_mul_(list(targets), torch.tensor(factor, dtype=dtype, device="cpu"))


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a COO tensor, without the sort that ``coalesce`` needs."""
    return tensor._values()


def stamps(tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor a number that changes when it is written to or given other memory, unless through ``.data``."""
    with suppress(RuntimeError):  # asking each tensor for its kind first would double the time
        return [t.data_ptr() + t._version for t in tensors]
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
    return _as_dict(module._parameters)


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
    half, held = (torch.float16, torch.bfloat16), vars(module)
    for name in metric_state_names(module):
        for table in (held, held["_defaults"]):
            if isinstance(state := table.get(name), Tensor) and state.dtype in half:
                table[name] = state.float()
    if held.get("_dtype") in half:  # MeanMetric and its kin cast their inputs to it
        held["_dtype"] = torch.float32


# Autograd


def next_sequence_number() -> int:
    return torch.autograd._get_sequence_nr()


def sequence_number(node: Node) -> int:
    return node._sequence_nr()


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def saving_hooks() -> Any:
    """Autograd's hooks that pack and unpack saved tensors, such as a checkpoint's, or None. Only the innermost run."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """What ``node`` keeps for backward, except what a hook holds: unpacking that would recompute or fetch it."""
    for name in _saved_names(type(node)):
        with suppress(RuntimeError):  # freed, or changed in place since
            raw = getattr(node, name)
            slots = raw if isinstance(raw, tuple) else (raw,)
            # A pre-release of torch 2.10 may lack `unpack_hook`, and then any slot may have a hook.
            if all(hasattr(slot, "unpack_hook") and slot.unpack_hook is None for slot in slots):
                saved = getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
                for tensor in saved if isinstance(saved, tuple) else (saved,):
                    # A Python number is saved as a tensor, which turns back into a number under a dispatch mode.
                    if tensor is not None and (tensor.dim() > 0 or tensor.requires_grad):
                        yield tensor


class BackwardCall(NamedTuple):
    """A call of ``backward``, which ``accumulates``, or of ``autograd.grad``, which returns the gradients."""

    run: Callable[[], Any]
    roots: Sequence[Tensor]
    gradients: Sequence[Tensor | None]
    accumulates: bool


BackwardHandler = Callable[[BackwardCall], Any]


class _ThreadHandlers(threading.local):
    open: tuple[BackwardHandler, ...] = ()  # the innermost last


_of_thread = _ThreadHandlers()
_of_process: list[BackwardHandler] = []
_OF_PASS = "amp_recipes.backward_handlers"  # a key in the state that autograd hands on to its own threads


@contextmanager
def intercepting_backward(handler: BackwardHandler) -> Iterator[None]:
    """Have ``handler`` take the place of this thread's ``backward`` and ``autograd.grad``, however they were imported.

    That includes the passes that such a pass starts, which on an accelerator run on autograd's own threads.
    """
    outer = _of_thread.open
    with _ENTRY:
        _of_thread.open = (*_open_handlers(), handler)
        try:
            yield
        finally:
            _of_thread.open = outer


@contextmanager
def intercepting_all_threads(handler: BackwardHandler) -> Iterator[None]:
    """Have ``handler`` take the place of every thread's backward passes, below that thread's own handlers."""
    with _ENTRY:
        _of_process.append(handler)
        try:
            yield
        finally:
            _of_process.remove(handler)


def _open_handlers() -> tuple[BackwardHandler, ...]:
    return _of_thread.open or _handlers_of_pass()


def _handlers_of_pass() -> tuple[BackwardHandler, ...]:
    return torch._C._get_obj_in_tls(_OF_PASS) if torch._C._is_key_in_tls(_OF_PASS) else ()


@torch.compiler.disable  # the caller may be compiled
def _intercept(original: Callable[..., Any], roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, roots, gradients, *args, **kwargs)
    if handlers := _open_handlers():
        run = functools.partial(_handing_on, handlers, run)
    tensors = [root for root in roots if isinstance(root, Tensor)]  # the others are edges of the graph
    for handler in (*_of_process, *handlers):
        run = functools.partial(handler, BackwardCall(run, tensors, gradients, kwargs["accumulate_grad"]))
    return run()


@contextmanager
def _replaced_entry() -> Iterator[None]:
    original = getattr(torch.autograd, BACKWARD_ENTRY)
    setattr(torch.autograd, BACKWARD_ENTRY, functools.partial(_intercept, original))
    try:
        yield
    finally:
        setattr(torch.autograd, BACKWARD_ENTRY, original)


def _handing_on(handlers: tuple[BackwardHandler, ...], run: Callable[[], Any]) -> Any:
    outer = _handlers_of_pass()
    torch._C._stash_obj_in_tls(_OF_PASS, handlers)
    try:
        return run()
    finally:
        # A thread that ends with an object there may deadlock, but older releases of torch cannot take one out.
        if outer or not hasattr(torch._C, "_remove_obj_from_tls"):
            torch._C._stash_obj_in_tls(_OF_PASS, outer)
        else:
            torch._C._remove_obj_from_tls(_OF_PASS)


_ENTRY = SharedOverrides(lambda: [_replaced_entry()])  # one replacement for all threads


def around_backward(context: Callable[[], Any]) -> AbstractContextManager[None]:
    """Run this thread's every ``backward`` and ``autograd.grad`` inside ``context()``."""

    def handler(call: BackwardCall) -> Any:
        with context():
            return call.run()

    return intercepting_backward(handler)


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether a GradScaler leaves the unscaling to ``optimizer``, as it does for the fused ones."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


# torch.compile


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside a ``torch.compile`` wrapper, or None if ``module`` is no such wrapper."""
    return module._modules.get("_orig_mod")


def has_compiled_anything() -> bool:
    """In this process, since the last ``torch.compiler.reset``."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


def without_compile_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def compiled_callables(module: nn.Module) -> list[Any]:
    """What of ``module`` itself is compiled: by ``torch.compile(module)``, ``module.compile()`` or as a method."""
    # A pin or a hook may have wrapped it.
    held = (vars(v).get("__wrapped__") if type(v) is functools.partial else v for v in vars(module).values())
    functions = (value for value in held if type(value) is FunctionType)
    return [*filter(_is_compiled, functions), *_compiled_methods(type(module))]  # type: ignore[arg-type]


@functools.cache
def _compiled_methods(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is FunctionType and _is_compiled(member)]


def _is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def _backend_name(function: Any) -> str | None:
    backend: Any = inspect.getclosurevars(function).nonlocals.get("callback")
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_name", None)


def uses_cuda_graphs(module: nn.Module) -> bool:
    if "make_graphed_callables" in getattr(vars(module).get("forward"), "__qualname__", ""):
        return True
    if "cudagraphs" in map(_backend_name, compiled_callables(module)):
        return True
    configs: Iterator[Any] = (getattr(c, "get_compiler_config", dict)() or {} for c in compiled_callables(module))
    return any(config.get("triton.cudagraphs") for config in configs)


# Distributed


def collectives_so_far() -> int:
    """A count that rises with every collective of this process, in any group."""
    groups: Any = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def is_under_fsdp(module: nn.Module) -> bool:
    """In either version of FSDP, and also while the module's weights are gathered."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


def detach_reducer(ddp: DistributedDataParallel) -> None:
    """Make ``ddp`` deaf to backward passes, for good."""
    ddp._remove_autograd_hooks()


def renew_reducer(ddp: DistributedDataParallel) -> DistributedDataParallel:
    """Give ``ddp`` a new reducer for its weights as they are now, as unpickling it does. Its hooks are dropped."""
    fresh = {"_comm_hooks": [], "_static_graph_delay_allreduce_enqueued": False, "require_forward_param_sync": True}
    ddp.__setstate__(ddp.__getstate__() | fresh)
    return ddp


def communicate_as_before_forward(ddp: DistributedDataParallel, *, buffers: bool) -> None:
    """Agree on the buckets, which happens once in a reducer's life, and share the ``buffers``."""
    ddp.reducer._rebuild_buckets()
    if buffers:
        ddp._sync_buffers()


def expects_uneven_inputs(ddp: DistributedDataParallel) -> bool:
    """Whether ``ddp`` was given to a ``Join``."""
    return ddp._join_config.enable


def communication_hooks(ddp: DistributedDataParallel) -> list[tuple[Any, Any]]:
    """The ``(hook, state)`` pairs that were registered on ``ddp``."""
    return list(ddp._comm_hooks)


# Others


def drop_event_files(writer: Any) -> None:
    """Leave a ``SummaryWriter`` as its ``close`` would, were that not to raise."""
    writer.file_writer = writer.all_writers = None


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether ``scaler`` has ever scaled a loss."""
    return scaler._scale is not None


def dispatch_key(device: torch.device) -> str:
    """The dispatcher's name for the back end of ``device``, such as ``"CUDA"``."""
    return torch._C._dispatch_key_for_device(device.type)
