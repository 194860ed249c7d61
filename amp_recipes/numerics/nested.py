"""Find the tensors in batches and outputs: dicts, lists, dataclasses and objects of the user's own."""

from __future__ import annotations

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import is_dataclass
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

ATOMS = frozenset(
    {bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, FunctionType, MethodType}
)
MAX_DEPTH = 6
OPAQUE = (nn.Module, Dataset, DataLoader, type, Enum, FunctionType, MethodType, ModuleType, Tensor, np.ndarray)


@functools.cache
def slot_names(kind: type) -> tuple[str, ...]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    names = (name for slots in declared for name in ([slots] if isinstance(slots, str) else slots))
    return tuple(name for name in names if not name.startswith("__"))


def own_dict(value: Any) -> dict[str, Any]:
    """Return the object's own dict, without running any of its code, as a proxy's ``__getattr__`` would."""
    try:
        held = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return held if isinstance(held, dict) else {}


def attributes(value: Any) -> dict[str, Any]:
    """Return the attributes of an object that holds data; empty for modules, data sets, classes and functions."""
    if isinstance(value, OPAQUE):
        return {}
    kind: type = type(value)
    slots = {name: getattr(value, name) for name in slot_names(kind) if hasattr(value, name)}
    return {**own_dict(value), **slots}


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ((f".{name}", item) for name, item in zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple | deque):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    return ((f".{name}", item) for name, item in attributes(value).items())


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in ``value`` with the expression that reaches it, and each float array as a tensor."""
    visited: set[int] = set()

    def visit(node: Any, path: str, depth: int) -> Iterator[tuple[str, Tensor]]:
        if isinstance(node, Tensor):
            yield path, node
        elif isinstance(node, np.ndarray):
            ascends = node.flags.forc and min(node.strides, default=0) >= 0  # an axis of one may have been reversed
            if node.dtype in (np.float16, np.float32, np.float64) and node.flags.writeable and ascends:
                yield path, torch.from_numpy(node)
        elif type(node) not in ATOMS and depth < MAX_DEPTH and id(node) not in visited:
            visited.add(id(node))
            for step, part in _parts(node):
                yield from visit(part, path + step, depth + 1)

    return visit(value, name, 0)


def tensors_in(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def floats_in(value: Any) -> list[float]:
    """Return ``value`` itself if it is a number, or the numbers that it holds directly."""
    parts = [value, *(part for _, part in _parts(value))]
    return [float(part) for part in parts if isinstance(part, float | np.floating)]


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of ``value`` with ``function`` applied to each tensor in its containers and dataclasses."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return with_items(value, [map_tensors(item, function) for item in value])
    if isinstance(value, MutableMapping):
        value = copy.copy(value)
        for key, item in list(value.items()):
            value[key] = map_tensors(item, function)
    elif is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for name, item in attributes(value).items():
            object.__setattr__(value, name, map_tensors(item, function))
    return value


def with_items(sequence: Any, items: list[Any]) -> Any:
    """Return a list or tuple of the same class as ``sequence``. A subclass's constructor may take anything."""
    kind = type(sequence)
    if hasattr(sequence, "_make"):
        return sequence._make(items)
    if not (isinstance(sequence, tuple) and hasattr(sequence, "__dict__")):
        return kind(items)
    made = tuple.__new__(kind, items)
    vars(made).update(vars(sequence))
    return made
