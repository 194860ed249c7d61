"""Python objects that hold state: what is in each kind, and how to copy one level of it and restore that in place."""

import functools
import itertools
import random
import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp_recipes.numerics import nested
from amp_recipes.numerics.kinds import describes_packed_bytes

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARY_RECORDS = (SimpleNamespace, UserDict, UserList, LRScheduler)
FRAMEWORKS = ("torch", "lightning", "lightning_fabric", "pytorch_lightning", "accelerate")
_DATA = (torch.Tensor, np.ndarray, np.generic, torch.nn.Module, type, Enum, PurePath, range, BuiltinFunctionType)
_MOST_JUDGED = 1000  # objects within one
GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


class Holder(NamedTuple):
    """One kind of object. ``restore`` takes the object and what ``save`` gave."""

    parts: Callable[[Any], Collection[Any]]
    save: Callable[[Any], Any]
    restore: Callable[[Any, Any], object]


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _refill_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> None:
    same = len(mapping) == len(saved) and all(a is b for a, b in zip(mapping.values(), saved.values(), strict=True))
    if same and list(mapping) == list(saved):
        return  # some dicts are read-only
    mapping.clear()
    for key, value in saved.items():
        mapping[key] = value


def _restore_attributes(target: Any, saved: dict[str, Any]) -> None:
    kind: type = type(target)
    slots = nested.slot_names(kind)
    for name in saved.keys() & slots:
        object.__setattr__(target, name, saved[name])
    _refill_dict(nested.own_dict(target), {name: value for name, value in saved.items() if name not in slots})


def _nothing(*_: Any) -> tuple[()]:
    return ()


DICT = Holder(dict.values, dict, _refill_dict)
MEMORY = Holder(_nothing, lambda tensor: tensor.data, lambda tensor, data: setattr(tensor, "data", data))  # no copy
_RECORD = Holder(lambda value: nested.attributes(value).values(), nested.attributes, _restore_attributes)
_HOLDERS: dict[type | tuple[type, ...], Holder] = {
    dict: DICT,
    (list, deque, set): Holder(lambda value: value, list, _refill),
    tuple: Holder(lambda value: value, _nothing, _nothing),
    (torch.Generator, np.random.RandomState): Holder(_nothing, lambda g: g.get_state(), lambda g, s: g.set_state(s)),
    np.random.Generator: Holder(
        _nothing, lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)
    ),
}
_by_class: dict[type, Holder | None] = {}


@functools.cache
def holder_for(kind: type, library_objects: bool = False) -> Holder | None:
    """Return how to save and restore objects of this class, or None if they are not looked into.

    Args:
        library_objects: Whether to look into classes that are not the user's own, such as a logger or a lock.
    """
    if kind is random.Random:
        return Holder(_nothing, random.Random.getstate, random.Random.setstate)
    for kinds, holder in _HOLDERS.items():
        if issubclass(kind, kinds):
            return holder
    if issubclass(kind, (*nested.OPAQUE, Optimizer)) or is_guards_class(kind) or describes_packed_bytes(kind):
        return None
    is_record = issubclass(kind, _LIBRARY_RECORDS) or is_dataclass(kind) or kind.__name__.endswith("Meter")
    return _RECORD if library_objects or is_record or not is_library_class(kind) else None


def holder_of(value: Any) -> Holder | None:
    """Return how to save and restore ``value``. A library's object is looked into if it holds data alone.

    A cache or an average does. A logger, a trainer or a connection also holds a lock, a file or the like, with which
    its other attributes must stay in step. The first object of a class decides for all.
    """
    kind: type = type(value)
    if kind not in _by_class:
        _by_class[kind] = holder_for(kind) or (_RECORD if _may_be_data(kind) and _holds_data(value) else None)
    return _by_class[kind]


def is_library_data(value: Any) -> bool:
    """Return whether only :func:`holder_of` looks into ``value``. It is copied once a step was seen to change it."""
    kind: type = type(value)
    return holder_for(kind) is None and holder_of(value) is not None


def is_guards_class(kind: type) -> bool:
    """Return whether the class is the guard's. A model may hold its guard, whose record must outlast a restore."""
    return any(is_guards_module(base.__module__) for base in kind.__mro__)


def is_guards_module(module_name: str) -> bool:
    return module_name.startswith("amp_recipes.") and not module_name.startswith("amp_recipes.recipes.")


@functools.cache
def is_library_file(file: str | None) -> bool:
    return file is None or file.startswith((*_LIBRARY_FOLDERS, "<frozen")) or "site-packages" in file


def is_library_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ in sys.builtin_module_names if file is None else is_library_file(file)


def _may_be_data(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    is_python = kind.__new__ is object.__new__
    is_machinery = package in sys.stdlib_module_names or package in FRAMEWORKS
    is_config = issubclass(kind, Mapping | Sequence)  # such as OmegaConf's, which fills caches as it is read
    return is_python and not (is_machinery or is_config) and holder_for(kind, library_objects=True) is not None


def _holds_data(value: Any) -> bool:
    found = [value]
    seen = {id(value)}
    for each in itertools.islice(found, _MOST_JUDGED):  # it grows meanwhile
        kind: type = type(each)
        holder = holder_for(kind, _may_be_data(kind))
        if holder is not None:
            parts = list(itertools.islice(holder.parts(each), _MOST_JUDGED))  # at once, for other threads' sake
            new = [part for part in parts if id(part) not in seen]
            seen.update(map(id, new))
            found += new
        elif kind not in nested.ATOMS and not issubclass(kind, _DATA):
            return False
    return True
