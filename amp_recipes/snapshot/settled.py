"""Most modules' attributes are settings that never change, so one copy of them serves for many steps."""

import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from amp_recipes.numerics import nested
from amp_recipes.snapshot.holders import GENERATORS, holder_of
from amp_recipes.snapshot.iterators import is_plain_iterator
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.snapshot.scan import FEW
from amp_recipes.torch_hooks import private_tensors

_MOST_OBJECTS = 8 * FEW  # in one module; a transformer's config has some hundreds


class _Contents(NamedTuple):
    """Live views of some containers, and what was in them."""

    views: list[Collection[Any]]
    lengths: list[int]
    items: list[Any]

    @classmethod
    def of(cls, views: list[Collection[Any]]) -> "_Contents":
        return cls(views, list(map(len, views)), list(itertools.chain.from_iterable(views)))

    def are_the_same(self) -> bool:
        """It runs in C, which makes it some twenty times faster than copying them again."""
        now = itertools.chain.from_iterable(self.views)
        return list(map(len, self.views)) == self.lengths and all(map(operator.is_, now, self.items))


class SettledModules:
    """A copy of the attributes of those modules that hold no buffer, tensor, array, generator or iterator.

    Args:
        modules: By their prefixes.
        not_state: The names of attributes that are not looked into.
        spared: Objects whose changes are never undone.

    Attributes:
        prefixes: Those of the modules that the copy covers.
        saved: The copy. It is right for a step if :meth:`drop_changed` has come before it.
    """

    def __init__(self, modules: Mapping[str, nn.Module], not_state: Collection[str], spared: Iterable[Any]) -> None:
        self._spared = list(spared)
        self._modules: dict[str, tuple[list[Any], _Contents]] = {}
        for prefix, module in modules.items():
            own = vars(module)
            held = [value for key, value in own.items() if key not in not_state]
            containers = _containers_in([*held, private_tensors.own_buffers(module)], self._spared)
            if containers is not None:
                views = [own.values(), *itertools.chain.from_iterable(map(_views_of, containers))]
                self._modules[prefix] = ([own, *containers], _Contents.of(views))
        self._copy()

    def drop_changed(self) -> bool:
        """Leave out the modules that have changed since the copy was made, and return whether there were any."""
        if self._contents.are_the_same():
            return False
        self._modules = {prefix: each for prefix, each in self._modules.items() if each[1].are_the_same()}
        self._copy()
        return True

    def _copy(self) -> None:
        self.prefixes = self._modules.keys()
        self.saved = SavedObjects(self._spared)
        views: list[Collection[Any]] = []
        for (own, *containers), _ in self._modules.values():
            self.saved.keep_entries(own)
            views.append(own.values())
            for container in containers:
                if id(container) not in self.saved.held and (holder := holder_of(container)) is not None:
                    self.saved.keep_holder(container, holder)
                    views += _views_of(container)
        self._contents = _Contents.of(views)


def _containers_in(values: list[Any], spared: list[Any]) -> list[Any] | None:
    """Return all that holds other objects, at any depth. Return None if anything may change in another way."""
    containers = []
    seen = set(map(id, spared))
    for value in values:  # it grows meanwhile
        kind: type = type(value)
        if kind in nested.ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, (Tensor, np.ndarray, *GENERATORS)) or is_plain_iterator(kind):
            return None
        if (holder := holder_of(value)) is not None:
            parts = holder.parts(value)
            if nested.slot_names(kind) or len(values) + len(parts) > _MOST_OBJECTS:
                return None
            containers.append(value)
            values += parts
    return containers


def _views_of(container: Any) -> list[Collection[Any]]:
    if isinstance(container, tuple):
        return []
    if isinstance(container, dict):
        return [dict.keys(container), dict.values(container)]
    return [container] if isinstance(container, list | set | deque) else [vars(container).values()]
