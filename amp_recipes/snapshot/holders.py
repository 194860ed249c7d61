"""Python objects that hold state: what is in each kind, and how to copy one level of it and restore that in place."""

import functools
import random
import sys
import sysconfig
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp_recipes.numerics import nested

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARY_RECORDS = (SimpleNamespace, UserDict, UserList, LRScheduler)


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
    if hasattr(target, "__dict__"):
        _refill_dict(vars(target), {name: value for name, value in saved.items() if name not in slots})


def _nothing(*_: Any) -> tuple[()]:
    return ()


DICT = Holder(dict.values, dict, _refill_dict)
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
    if issubclass(kind, (*nested.OPAQUE, Optimizer)) or any(map(_is_the_guards, kind.__mro__)):
        return None
    return _RECORD if library_objects or _is_plain_record(kind) else None


def _is_the_guards(kind: type) -> bool:
    """Return whether the class is the guard's. A model may hold its guard, whose record must outlast a restore."""
    return kind.__module__.startswith("amp_recipes.") and not kind.__module__.startswith("amp_recipes.recipes.")


def _is_plain_record(kind: type) -> bool:
    if issubclass(kind, _LIBRARY_RECORDS) or is_dataclass(kind) or kind.__name__.endswith("Meter"):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ not in sys.builtin_module_names
    return not file.startswith(_LIBRARY_FOLDERS) and "site-packages" not in file
