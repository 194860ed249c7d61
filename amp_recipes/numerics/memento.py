"""Remember Python objects and tensors, and put them back in place, so that every reference to them stays good."""

from __future__ import annotations

import functools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_recipes.numerics import nested, torch_private
from amp_recipes.numerics.finite import is_dense

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


@dataclass(frozen=True)
class Reach:
    """How much of an object is worth copying at every step."""

    elements: float  # a larger tensor or array is not copied
    items: int  # the items of a longer container are not looked into
    library_objects: bool  # whether to look into objects whose class is not the user's own
    weights: bool  # whether to copy parameters, whose rightful updates must not be undone


BATCH = Reach(elements=float("inf"), items=4096, library_objects=True, weights=True)
# A module may hold a data set, a logger or a lock.
MODULE = Reach(elements=2**18, items=16, library_objects=False, weights=False)
_LONG = 4096  # of a longer container only the length is kept, which undoes appending


@functools.cache
def _is_plain_record(kind: type) -> bool:
    if kind is SimpleNamespace or is_dataclass(kind) or kind.__name__.endswith("Meter"):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if file is None:
        return kind.__module__ not in sys.builtin_module_names
    return not file.startswith(_LIBRARY_FOLDERS) and "site-packages" not in file


class Memento:
    """Call :meth:`keep` for what may change, then :meth:`seal`; :meth:`restore` then works any number of times."""

    def __init__(self) -> None:
        self._undo: list[tuple[Callable[[Any, Any], object], Any, Any]] = []
        self._visited: set[int] = set()
        self._unsealed: list[Tensor] = []
        self._tensors: dict[int, tuple[Tensor, Tensor, bool, bool]] = {}  # itself, copy, requires_grad, is_leaf

    def keep(self, value: Any, reach: Reach, depth: int = 0) -> None:
        if type(value) in nested.ATOMS or id(value) in self._visited or depth > nested.MAX_DEPTH:
            return
        if isinstance(value, Tensor):
            wanted = reach.weights or not isinstance(value, torch.nn.Parameter)
            if wanted and is_dense(value) and value.numel() <= reach.elements:
                self._visited.add(id(value))
                self._unsealed.append(value)
            return
        self._visited.add(id(value))
        for part in self._keep_shell(value, reach):
            self.keep(part, reach, depth + 1)

    def keep_entries(self, mapping: dict[Any, Any]) -> None:
        """Keep which value stands under which key, but not what is inside the values."""
        self._undo.append((_refill_dict, mapping, dict(mapping)))

    def seal(self) -> None:
        """Copy the tensors that were kept, with one fused call for each accelerator and dtype."""
        if not self._unsealed:
            return
        groups: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for tensor in self._unsealed:
            source = tensor.detach() if tensor.requires_grad else tensor
            if source.is_cpu:
                self.keep_value(tensor, source.clone())
                continue
            copies, sources = groups.setdefault((source.device, source.dtype), ([], []))
            copies.append(torch.empty_like(source))
            sources.append(source)
            self.keep_value(tensor, copies[-1])
        for copies, sources in groups.values():
            torch_private.copy_all(copies, sources)
        self._unsealed = []

    def keep_value(self, tensor: Tensor, value: Tensor) -> None:
        """Have ``tensor`` restored to ``value``, a copy that the caller made."""
        self._tensors[id(tensor)] = (tensor, value, tensor.requires_grad, tensor.is_leaf)

    def value_of(self, tensor: Tensor) -> Tensor | None:
        kept = self._tensors.get(id(tensor))
        return kept[1] if kept else None

    def restore(self, *, parameters: bool = True) -> None:
        for undo, target, saved in self._undo:
            undo(target, saved)
        for tensor, value, requires_grad, was_leaf in self._tensors.values():
            if isinstance(tensor, torch.nn.Parameter):
                if parameters:
                    _restore_values(tensor, value)
                continue
            _restore_values(tensor, value)
            if was_leaf and not tensor.is_leaf and not torch_private.is_view(tensor):
                tensor.detach_()
            if tensor.is_leaf and tensor.requires_grad and not requires_grad:
                tensor.requires_grad_(False).grad = None

    def _keep_shell(self, value: Any, reach: Reach) -> Iterable[Any]:
        """Keep ``value`` itself, and return the parts that may change in their turn."""
        kind: type = type(value)
        if kind is dict and not value:
            self._undo.append((_truncate, value, 0))
            return ()
        if kind is list and len(value) <= reach.items:  # the usual batch
            self._undo.append((_refill, value, value.copy()))
            return value
        if isinstance(value, tuple):
            return value if len(value) <= reach.items else ()
        if isinstance(value, list | dict | set | deque):
            if len(value) > _LONG:
                if not isinstance(value, set):
                    self._undo.append((_truncate, value, len(value)))
            elif isinstance(value, dict):
                self.keep_entries(value)
                return value.values() if len(value) <= 4 * reach.items else ()
            else:
                self._undo.append((_refill, value, list(value)))
            return value if len(value) <= reach.items else ()
        if isinstance(value, np.ndarray):
            if value.size <= reach.elements and value.flags.writeable:
                self._undo.append((np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append((type(value).set_state, value, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undo.append((_set_bit_state, value, value.bit_generator.state))
        elif type(value) is random.Random:
            self._undo.append((random.Random.setstate, value, value.getstate()))
        elif (reach.library_objects or _is_plain_record(kind)) and (fields := nested.attributes(value)):
            self._undo.append((_restore_attributes, value, fields))
            return fields.values()
        return ()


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


def _truncate(container: Any, length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


def _set_bit_state(generator: np.random.Generator, state: Any) -> None:
    generator.bit_generator.state = state


def _restore_attributes(target: Any, saved: dict[str, Any]) -> None:
    kind: type = type(target)
    slots = nested.slot_names(kind)
    for name in saved.keys() & slots:
        object.__setattr__(target, name, saved[name])
    if hasattr(target, "__dict__"):
        _refill_dict(vars(target), {name: value for name, value in saved.items() if name not in slots})


def _restore_values(tensor: Tensor, value: Tensor) -> None:
    current = tensor.data
    if current.shape != value.shape:
        tensor.data = value.clone()
    # Write only what has changed: a tensor may be expanded, lie on a read-only file, or have been widened by a pin.
    elif ((current.to(value.dtype) != value) & ~(current.isnan() & value.isnan())).any():
        current.copy_(value)
