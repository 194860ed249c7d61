"""Most modules' attributes are settings that never change, so one copy of them serves for many steps."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from amp_recipes.numerics import finite, nested
from amp_recipes.snapshot.holders import GENERATORS, holder_of, is_guards_module, is_library_class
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
    def of(cls, views: list[Collection[Any]]) -> _Contents:
        return cls(views, list(map(len, views)), list(itertools.chain.from_iterable(views)))

    def are_the_same(self) -> bool:
        """It runs in C, which makes it some twenty times faster than copying them again."""
        now = itertools.chain.from_iterable(self.views)
        return list(map(len, self.views)) == self.lengths and all(map(operator.is_, now, self.items))


class _Module(NamedTuple):
    """One module's attributes, as they were.

    Attributes:
        own: Its dict, which had ``entries``.
        held: The containers in them, by ``id``: of each, live views.
        saved: A copy of those containers, which had ``contents``.
    """

    own: dict[str, Any]
    entries: dict[str, Any]
    held: dict[int, list[Collection[Any]]]
    saved: SavedObjects
    contents: _Contents
    is_users: bool

    def in_its_mode(self) -> _Module:
        """Return the copy with the module's present ``training``, which every validation changes."""
        if (mode := self.own.get("training")) is self.entries.get("training"):
            return self
        return self._replace(entries=self.entries | {"training": mode})

    def is_the_same(self) -> bool:
        same_keys = self.own.keys() == self.entries.keys()
        same_values = all(map(operator.is_, self.own.values(), self.entries.values()))
        return same_keys and same_values and self.contents.are_the_same()


class SettledModules:
    """A copy of the attributes of those modules that hold no buffer, tensor, array, generator or iterator.

    The user's own modules are compared with it before every step. A library's, of which an adapter brings hundreds,
    are compared only in a *survey*, and after a failure.

    Args:
        restless: The prefixes of the modules that were seen to change. It is added to, and outlasts this object.

    Attributes:
        prefixes: Those of the modules that the copy covers.
    """

    def __init__(self, modules: dict[str, _Module], restless: set[str]) -> None:
        self._modules = modules
        self._restless = restless
        self.prefixes = modules.keys()
        views: dict[int, list[Collection[Any]]] = {}  # many modules share one config
        for module in modules.values():
            if module.is_users:
                views |= {id(module.own): [module.own.values()], **module.held}
        self._users = _Contents.of(list(itertools.chain.from_iterable(views.values())))

    @classmethod
    def of(
        cls, modules: Mapping[str, nn.Module], not_state: Collection[str], spared: Iterable[Any], restless: set[str]
    ) -> SettledModules:
        """Copy ``modules``, by their prefixes, but for the attributes named in ``not_state`` and what is ``spared``."""
        spared = list(spared)
        copies = {prefix: _copy(each, not_state, spared) for prefix, each in modules.items() if prefix not in restless}
        return cls({prefix: copy for prefix, copy in copies.items() if copy is not None}, restless)

    def before_step(self, *, survey: bool) -> SettledModules:
        """Return a copy that is right for the step, without the modules that have changed: as a rule, this one."""
        if not survey and self._users.are_the_same():
            return self
        modules = {prefix: module.in_its_mode() for prefix, module in self._modules.items()}
        self._restless.update(prefix for prefix, module in modules.items() if not module.is_the_same())
        return SettledModules({p: module for p, module in modules.items() if p not in self._restless}, self._restless)

    def keep(self, saved: SavedObjects, *, surveyed: bool) -> None:
        """Have ``saved`` restore the modules. It may be called after the step has run.

        Unless the step was ``surveyed``, a library's module may have changed before it. So that stays as it is now,
        but for the attributes that have taken in NaN or inf.
        """
        for prefix, module in self._modules.items():
            if not (surveyed or module.is_users):
                module = module.in_its_mode()
                if not module.is_the_same():
                    self._restless.add(prefix)
                    _keep_as_it_is(module, saved)
                    continue
            saved.keep_entries(module.own, module.entries)
            saved.include(module.saved)
        saved.seal()


def _keep_as_it_is(module: _Module, saved: SavedObjects) -> None:
    attributes = {key: value for key, value in module.own.items() if key not in private_tensors.MODULE_INTERNALS}
    corrupt = {key for key, value in attributes.items() if _is_corrupt(value)}
    earlier = {key: module.entries[key] for key in corrupt & module.entries.keys()}
    saved.keep_entries(module.own, {key: value for key, value in module.own.items() if key not in corrupt} | earlier)
    if any(value is module.own[key] for key, value in earlier.items()):  # a container has taken it in
        saved.include(module.saved)
    saved.keep([value for key, value in attributes.items() if key not in corrupt], library_objects=False)


def _is_corrupt(value: Any) -> bool:
    """A mask holds -inf by design."""
    return any(finite.non_finite_kinds(tensor) - {"-inf"} for tensor in nested.tensors_in(value))


def _copy(module: nn.Module, not_state: Collection[str], spared: list[Any]) -> _Module | None:
    own = vars(module)
    values = [value for key, value in own.items() if key not in not_state]
    containers = _containers_in([*values, private_tensors.own_buffers(module)], spared)
    if containers is None:
        return None
    saved = SavedObjects()
    for container in containers:
        if (holder := holder_of(container)) is not None:
            saved.keep_holder(container, holder)
    held = {id(container): _views_of(container) for container in containers}
    contents = _Contents.of(list(itertools.chain.from_iterable(held.values())))
    is_users = not all(is_library_class(kind) for kind in type(module).__mro__ if not is_guards_module(kind.__module__))
    return _Module(own, dict(own), held, saved, contents, is_users)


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
