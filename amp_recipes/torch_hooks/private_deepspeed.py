"""Every use of DeepSpeed's private API. `tests/distributed/test_zero.py` fails when one of them moves.

DeepSpeed is never imported here: until the program has imported it, there is nothing of it to find.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.torch_hooks import private_ops
from amp_recipes.torch_hooks.patching import patch

TESTED_RELEASES = ((0, 20),)
# In which ZeRO 3 keeps its own state on modules.
MODULE_ATTRIBUTES = (
    "_external_params",
    "_original_parameters",
    "all_parameters",
    "applied_pre_backward_ref_cnt",
    "ds_external_parameters",
    "ds_grads_remaining",
    "ds_inflight_param_registry",
    "ds_recompute_parameters",
    "post_bwd_fn",
    "pre_bwd_fn",
)
MOVING_METHODS = (
    "_backward_epilogue",
    "process_gradients",
    "reduce_ready_partitions_and_remove_grads",
    "pre_sub_module_forward_function",
    "pre_sub_module_backward_function",
)
PASSING_NODES = ("PreBackwardFunctionForModule", "PostBackwardFunctionModule")  # ZeRO 3's, around each module
_OPTIMIZERS = ("DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "DeepSpeedZeRoOffload")

# The engine


def is_engine(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ()))


def unsupported(engine: Any) -> str | None:
    """Name the first thing that the engine has beyond ZeRO 1, 2 or 3."""
    package = sys.modules["deepspeed"]
    if (package.__version_major__, package.__version_minor__) not in TESTED_RELEASES:
        return f"release {package.__version__}"
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    quantizes = engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    in_use = {
        type(engine).__name__: type(engine) is not package.DeepSpeedEngine,  # for pipelines, or for generation
        "offload": engine.zenflow or any(each is not None and each.device != "none" for each in offloads),
        "mixture of experts (MoE)": engine.has_moe_layers,
        "tensor or sequence parallelism": engine.mpu is not None or engine.sequence_parallel_size > 1,
        "ZeRO++": quantizes or engine.zero_quantized_gradients() or engine.zero_hpz_partition_size() > 1,
        "DeepCompile": engine.is_deepcompile_enabled(),
        "torch_autocast": engine.torch_autocast_enabled(),
        "managed_gradient_accumulation=false": not engine.managed_gradient_accumulation(),
        "Muon": any(getattr(weight, "use_muon", False) for weight in engine.parameters()),
        "ZeRO 3 around quantized weights": any(is_partitioned(w) and not is_zeros(w) for w in engine.parameters()),
        "ZeRO stage 0": not engine.zero_optimization(),
        type(engine.optimizer).__name__: type(engine.optimizer).__name__ not in _OPTIMIZERS,
    }
    return next((name for name, is_used in in_use.items() if is_used), None)


def inner_optimizer(engine: Any) -> torch.optim.Optimizer | None:
    """Return the optimizer that updates this rank's part of the masters. None if the engine only evaluates."""
    return getattr(engine.optimizer, "optimizer", None)


def scaler_of(engine: Any) -> Any:
    """It has ``cur_scale``, and ``min_scale`` if it is ``dynamic``. Loading a checkpoint replaces it."""
    return engine.optimizer.loss_scaler


def is_at_minimum_scale(engine: Any) -> bool:
    """Return whether a further overflow would make the engine end the run."""
    scaler = scaler_of(engine)
    return bool(scaler.dynamic and scaler.cur_scale <= scaler.min_scale)


def watch_scaling(stack: ExitStack, engine: Any, scale: Callable[[Callable[..., Any], Any], Any]) -> None:
    """Until ``stack`` closes, have ``scale(original, loss)`` scale the loss, in ``backward`` as in ``scale``."""
    patch(stack, engine.optimizer, "scale_if_loss", scale)


def hide_from_tracer(stack: ExitStack, engine: Any) -> None:
    """Until ``stack`` closes, no dispatch mode sees ZeRO gather or reduce. Its buffers are unwritten in parts."""

    def hidden(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with private_ops.without_modes():
            return original(*args, **kwargs)

    for part in (engine, engine.optimizer, getattr(engine.optimizer, "parameter_offload", None)):
        for name in MOVING_METHODS:
            if hasattr(type(part), name):
                patch(stack, part, name, hidden)


# The gradients since the last update


def drop_gradients(engine: Any) -> None:
    """It is no collective."""
    zero = engine.optimizer
    engine.zero_grad()
    zero.zero_grad()
    zero.averaged_gradients.clear()
    getattr(zero, "all_grad_tensors", {}).clear()


def reduce_gradients(engine: Any, weights: Iterable[Tensor]) -> None:
    """Make a backward pass that adds nothing. ZeRO completes the gradients only in the last pass before an update."""
    with torch.enable_grad():
        start = torch.zeros((), device=engine.device, requires_grad=True)
        nothing = sum((weight.flatten()[:0].sum() for weight in weights if not is_partitioned(weight)), start.clone())
        nothing.register_hook(lambda _: engine._backward_prologue())
        engine.backward(nothing)


def end_backward(engine: Any) -> None:
    """Empty the buckets that a backward pass has left when it raised. A collective."""
    engine._backward_epilogue()


@contextmanager
def leaving_out_update(engine: Any) -> Iterator[None]:
    """Have ``engine.step()`` count a skipped update, as after an overflow, but keep its loss scale."""
    zero = engine.optimizer

    def step(_: Any) -> None:
        drop_gradients(engine)
        zero.overflow = True

    with ExitStack() as stack:
        patch(stack, zero, "step", step)
        yield


# The weights


def is_zeros(weight: Tensor) -> bool:
    """Return whether ZeRO holds the weight's memory, so that its dtype must not change."""
    return type(weight) is nn.Parameter and ("ds_tensor" in vars(weight) or "_hp_mapping" in vars(weight))


def is_partitioned(weight: Tensor) -> bool:
    """Return whether it is ZeRO 3's, and so empty except while it is gathered."""
    return hasattr(weight, "ds_tensor")


def values_here(weight: Any) -> Tensor:
    """Return the weight, or this rank's part of it unless it is gathered."""
    return weight.ds_tensor if is_partitioned(weight) and weight.ds_status.name != "AVAILABLE" else weight


def whole_size(weight: Tensor) -> int:
    return getattr(weight, "ds_numel", weight.numel())


def gathered_in_fp32(weight: Any) -> Tensor:
    """Return an fp32 copy of the whole weight. A collective, if ZeRO 3 has freed it."""
    if not (is_partitioned(weight) and weight.ds_status.name == "NOT_AVAILABLE"):
        return weight.detach().float()
    weight.all_gather()
    copy = weight.detach().float()
    weight.partition()
    return copy


def gathers_when_read(module: nn.Module) -> bool:
    """Return whether ZeRO 3 has replaced its dict of weights, by one that gathers what a forward pass looks up."""
    return type(module._parameters).__name__ == "ZeROOrderedDict"


@contextmanager
def reading_weights(modules: Iterable[nn.Module], convert: Callable[[Any], Any]) -> Iterator[None]:
    """Have ``module.weight`` give ``convert(weight)``. ZeRO 3's hooks go through ``parameters()``, and see none."""
    holders: list[Any] = [module._parameters for module in modules if gathers_when_read(module)]
    with ExitStack() as stack:
        for holder in holders:
            if "convert" not in vars(holder):
                stack.callback(setattr, holder, "__class__", type(holder))
                stack.callback(delattr, holder, "convert")
                holder.convert = convert
                holder.__class__ = _converting(holder.__class__)
        yield


@functools.cache
def _converting(plain: Any) -> type:
    return type(plain.__name__, (plain,), {"__getitem__": lambda self, key: self.convert(plain.__getitem__(self, key))})


def watch_gathers(stack: ExitStack, engine: Any, note: Callable[[list[int]], None]) -> None:
    """Until ``stack`` closes, call ``note`` before each gather of ZeRO 3's, with the numbers of its weights."""

    def gather(original: Callable[..., None], weights: Any, *args: Any, **kwargs: Any) -> None:
        if numbers := [weight.ds_id for weight in weights if weight.ds_status.name == "NOT_AVAILABLE"]:
            note(numbers)
        original(weights, *args, **kwargs)

    coordinator = _offload_of(engine).get_param_coordinator()
    patch(stack, coordinator, "_PartitionedParameterCoordinator__all_gather_params_", gather)


def gather_and_free(engine: Any, numbers: list[int]) -> None:
    """Make the gather that :func:`watch_gathers` gave these ``numbers``. End the forward pass first."""
    weights = [weight for weight in engine.parameters() if weight.ds_id in numbers]
    with torch.no_grad():
        weights[0].all_gather_coalesced(weights).wait()
    _offload_of(engine).partition_all_parameters()


def end_forward(engine: Any) -> None:
    """Forget a forward pass of ZeRO 3's that raised. Call it on all ranks, which then gather alike again."""
    offload = _offload_of(engine)
    running = sys.modules[type(offload).__module__].FWD_MODULE_STACK
    # The model is there once from the start, and again while it runs.
    starts = [index for index, module in enumerate(running) if module is engine.module]
    if len(starts) > 1:
        del running[starts[1] :]
        engine._forward_epilogue()
    offload.partition_all_parameters()


def forget_order(engine: Any) -> None:
    """Drop the order of modules by which ZeRO 3 gathers ahead. Call it on all ranks."""
    coordinator = _offload_of(engine).get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


def _offload_of(engine: Any) -> Any:
    """Return what gathers and frees ZeRO 3's weights, whether or not anything is offloaded."""
    return getattr(engine.optimizer, "parameter_offload", engine.optimizer)
