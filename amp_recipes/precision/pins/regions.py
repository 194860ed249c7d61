"""Regions of a forward pass that run in fp32, and the way back to half precision inside them.

A region of scope "own" must tell the modules that it calls which autocast to resume. It leaves a mark: the dtype of the
CPU's disabled autocast, which is otherwise unused. Unlike a variable of ours, activation checkpointing restores that
state when it runs a forward pass again, and ``torch.compile`` follows it. An accelerator's own dtype would not do: a
bare ``autocast("cuda")`` inherits it unchecked, while the CPU's refuses a mark.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.nested import with_items
from amp_recipes.torch_hooks.private_ops import device_types

_DEVICE_TYPES = device_types()
_AUTOCASTS = [(device, dtype) for device in reversed(_DEVICE_TYPES) for dtype in HALF_DTYPES]
_RESUMED_AFTER = dict(zip((torch.float32, torch.float64, torch.complex64, torch.complex128), _AUTOCASTS, strict=False))
_MARK_FOR = {autocast: mark for mark, autocast in _RESUMED_AFTER.items()}
_open = threading.local()  # .depth: how deeply autocast was nested where the innermost "own" region began


def cast(value: Any, sources: tuple[torch.dtype, ...] = HALF_DTYPES, target: torch.dtype = torch.float32) -> Any:
    """Cast the tensors in ``value``. Lists, dicts and dataclasses change in place, since a callee may fill them."""
    if isinstance(value, Tensor):
        return value.to(target) if value.dtype in sources else value
    if isinstance(value, tuple):
        items = [cast(item, sources, target) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return with_items(value, items)
    if isinstance(value, (list, dict)):  # torch.compile cannot trace a union of types
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := cast(item, sources, target)) is not item:
                value[key] = new
    elif not isinstance(value, (type, torch.dtype)) and is_dataclass(value):  # torch 2.10 cannot trace it for a dtype
        for field in fields(value):
            item = getattr(value, field.name, None)
            if (new := cast(item, sources, target)) is not item:
                object.__setattr__(value, field.name, new)
    return value


def active_autocast() -> tuple[str, torch.dtype] | None:
    for device in _DEVICE_TYPES:
        if torch.is_autocast_enabled(device):
            return device, torch.get_autocast_dtype(device)
    return None


def _suspended_autocast() -> tuple[str, torch.dtype] | None:
    suspended = _RESUMED_AFTER.get(torch.get_autocast_dtype("cpu"))
    return None if suspended is None or torch.is_autocast_enabled(suspended[0]) else suspended


@contextmanager
def _autocast(device: str, dtype: torch.dtype, *, enabled: bool, mark: torch.dtype | None = None) -> Iterator[None]:
    """Switch the autocast of ``device``, and set the mark or clear it."""
    # Both may be on, as in a model that has moved to the CPU with an accelerator's autocast around its forward pass.
    cpu_is_set = torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") in _RESUMED_AFTER
    if device != "cpu" and (mark is not None or cpu_is_set):
        with (
            torch.autocast("cpu", enabled=False, dtype=torch.bfloat16 if mark is None else mark),
            torch.autocast(device, enabled=enabled, dtype=dtype),
        ):
            yield
    else:
        with torch.autocast(device, enabled=enabled, dtype=dtype if mark is None else mark):
            yield


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _device_type(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    usual = _DEVICE_TYPES[0] if torch.accelerator.is_available() else "cpu"
    return _first_device_type((args, kwargs)) or usual


def _first_device_type(value: Any) -> str | None:
    if isinstance(value, Tensor):
        return value.device.type
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if (found := _first_device_type(item)) is not None:
                return found
    return None


@contextmanager
def fp32_region(scope: str) -> Iterator[None]:
    """Switch autocast off: for good (``"all"``), or until a module wrapped by :func:`call_in_half` (``"own"``)."""
    state = active_autocast() or _suspended_autocast()
    if state is None or state[1] not in HALF_DTYPES:
        yield
        return
    with _autocast(*state, enabled=False, mark=_MARK_FOR[state] if scope == "own" else None):
        if torch.compiler.is_compiling():
            yield
            return
        # Below "all" a mark can come only from a checkpoint's recomputation, to which no depth of ours applies.
        outer = getattr(_open, "depth", None)
        _open.depth = _autocast_depth() if scope == "own" else None
        try:
            yield
        finally:
            _open.depth = outer


def without_autocast() -> AbstractContextManager[Any]:
    return fp32_region("all")


@contextmanager
def half_weight_region(device: str, dtype: torch.dtype, *, pinned: bool) -> Iterator[None]:
    """Let half-precision weights meet fp32 values, such as a pin's output or a loss, as autocast arranges it."""
    with ExitStack() as stack:
        if not torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, dtype=dtype, cache_enabled=False))
        if pinned:
            stack.enter_context(new_tensors_in_fp32())
        yield


@contextmanager
def new_tensors_in_fp32() -> Iterator[None]:
    """Lightning's "16-true" sets the default dtype, so the tensors that a pinned module makes would be half."""
    default = torch.get_default_dtype()
    if default not in HALF_DTYPES:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def call_in_fp32(scope: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result stays fp32, since it may not fit."""
    with fp32_region(scope), new_tensors_in_fp32():
        return method(*cast(args), **cast(kwargs))


def call_norm(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute in fp32 and answer in the input's dtype: a normalised value always fits."""
    dtype = next((value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), torch.float32)
    with without_autocast():
        result = method(*cast(args), **cast(kwargs))
    return cast(result, (torch.float32,), dtype) if dtype in HALF_DTYPES else result


def call_in_bf16(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a recurrent layer with bf16 weights: CUDA's autocast would run it in fp16, whatever its own dtype."""
    others = (torch.float32, torch.float16)
    with without_autocast():
        return method(*cast(args, others, torch.bfloat16), **cast(kwargs, others, torch.bfloat16))


def call_in_half(
    weights: torch.dtype | None, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Resume autocast if an "own" region calls. A module with half-precision ``weights`` always gets autocast."""
    suspended = _suspended_autocast()
    if suspended is not None and not _user_disabled_autocast():
        with _autocast(*suspended, enabled=True):
            return cast(method(*args, **kwargs))
    if weights is not None and active_autocast() is None:
        with torch.autocast(_device_type(args, kwargs), dtype=weights, cache_enabled=False):
            return method(*args, **kwargs)
    return method(*args, **kwargs)


def _user_disabled_autocast() -> bool:
    """The user's own ``autocast(enabled=False)`` inside an "own" region inherits its mark, but nests deeper."""
    if torch.compiler.is_compiling():
        return False
    depth = getattr(_open, "depth", None)
    return depth is not None and _autocast_depth() > depth
