"""The state outside the modules that one step changes: variables, attributes of `self`, and the objects in them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import Any
from weakref import ProxyTypes

import numpy as np
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import ATOMS, MAX_DEPTH
from amp_recipes.snapshot import threads
from amp_recipes.snapshot.companions import Entry
from amp_recipes.snapshot.holders import GENERATORS, holder_of
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.snapshot.scan import MOST_ITEMS, MOST_OBJECTS, SPARE_BYTES, Part, is_writable, same_array
from amp_recipes.snapshot.slots import UNBOUND, Slot

_BUILT_IN = (list, tuple, dict, set, deque)


class Contents:
    """Which objects a slot holds at this moment, at any depth.

    Attributes:
        saved: Puts them back. It has no copies of arrays.
        arrays: The tensors and NumPy arrays among them.
        floats: The floating-point numbers and arrays among them, by ``id``.
    """

    def __init__(self, name: str, slot: Slot, spared: set[int]) -> None:
        self.value = slot.read()
        self.saved = SavedObjects()
        self.saved.keep_slot(slot)
        self.arrays: list[Part] = []
        self.floats: dict[int, Any] = {}
        self.generators: list[Part] = []
        self._containers: dict[int, tuple[Part, list[int]]] = {}
        pending = deque([Part(name, 0, self.value)])
        seen = set(spared)
        room = MOST_OBJECTS
        while pending:
            part = pending.popleft()
            value = part.value
            if type(value) in ProxyTypes:  # even isinstance raises for one whose object is gone
                continue
            if _is_floating(value):
                self.floats[id(value)] = value
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor | np.ndarray):
                if is_writable(value):
                    self.arrays.append(part)
            elif (holder := holder_of(value)) is not None and len(holder.parts(value)) <= MOST_ITEMS:
                inner = list(holder.parts(value))  # at once, since another thread may be changing it
                self.saved.keep_holder(value, holder)
                self._containers[id(value)] = (part, list(map(id, inner)))
                if isinstance(value, GENERATORS):
                    self.generators.append(part)
                if part.depth < MAX_DEPTH and room > 0:
                    pending.extend(Part(name, part.depth + 1, each) for each in inner[-room:])  # the newest are last
                    room -= len(inner)

    def changed_since(self, earlier: Contents) -> list[Part]:
        """Return the containers whose items are other ones than in ``earlier``."""
        then = earlier._containers
        return [part for key, (part, items) in self._containers.items() if key in then and then[key][1] != items]


class OutsideState:
    """What one step does to the state outside the modules, and the way back.

    Objects are restored. So is a plain variable, if the step puts floating-point values into it. Any other, such as a
    count of calls, tells of what has really run, and is left alone.

    Attributes:
        iterators: Where the step may find an iterator.
        is_looked_at: Whether all that the step reaches is copied, to find out what it changes.
        repeated: The names of what keeps the effect of every run.
    """

    def __init__(self, state: ModelState, entry: Entry) -> None:
        self._state = state
        self._entry = entry
        self._known, self._reached = state.companions.begin_step(entry)
        self.iterators = self._known.iterators
        self.is_looked_at = bool(self._reached)
        self.repeated: list[str] = []
        self._spared: set[int] = set()
        self._saved: dict[str, tuple[Slot, SavedObjects]] = {}
        self._to_restore: set[str] = set()  # the rest of `_saved` has not changed so far
        self._positions: list[SavedObjects] = []
        self._look: _Look | None = None
        self._tensors: list[Part] = []

    def keep(self, spared: set[int]) -> None:
        """Copy what the step may change, but for the objects whose ``id`` is ``spared``."""
        self._spared = spared
        if self.is_looked_at:
            look = self._begin_look(self._reached)
            self._saved = {name: (slot, look.contents[name].saved) for name, slot in look.slots.items()}
            return
        for name, slot in self._without_users_affairs(self._known.changing).items():
            saved = SavedObjects()
            saved.keep_slot(slot)
            if name in self._state.changes.depths and id(value := slot.read()) not in spared:
                self._tensors += self._state.keep_within(name, value, saved, library_data=True)
                saved.seal()
            self._saved[name] = (slot, saved)

    def take_tensors(self) -> list[Part]:
        """Return the tensors without a copy that were found since the last call, to watch for a first write."""
        found = self._tensors
        self._tensors = []
        return found

    def learn(self) -> dict[str, Slot]:
        """After a run, note what it has changed, so that later steps copy it. Return what is new in that."""
        look = self._look
        if look is None:
            return {}
        changes = self._state.changes
        for part in look.changed():
            changes.add(part)
        changing = self._known.changing
        new = {name: slot for name, slot in look.slots.items() if name in changes.depths and name not in changing}
        changing.update(new)
        return new

    def after_failure(self) -> None:
        """Look at the step again. If a replay changes what no step was seen to change, so did the first attempt."""
        if not self.is_looked_at:
            reached = self._state.companions.look(self._entry, self._known)
            self._begin_look({name: slot for name, slot in reached.items() if name not in self._saved})
        self.repeated += self._known.streams

    def restore(self) -> None:
        if not self.is_looked_at:
            self.repeated += self.learn()
        for name, (slot, saved) in list(self._saved.items()):
            if name in self._to_restore:
                saved.restore()
            else:
                self._judge_change(name, slot, saved)

    def move_on(self) -> None:
        """After a skipped batch, have counters and positions go on as without the guard, to another batch."""
        for position in self._positions:
            position.restore()

    def release(self) -> None:
        self._known.closure.function = None

    def _begin_look(self, slots: dict[str, Slot]) -> _Look:
        self._look = _Look(self._without_users_affairs(slots), self._spared)
        self._tensors += self._look.tensors
        return self._look

    def _judge_change(self, name: str, slot: Slot, saved: SavedObjects) -> None:
        """Restore ``slot``, unless what the last run did to it shows that it is to be left alone."""
        after = Contents(name, slot, self._spared)
        saved.restore()
        before = Contents(name, slot, self._spared)
        written = any(array == name and shape is not None for array, shape in self._state.changes.written)
        was_replaced = after.value is not before.value
        if not (written or was_replaced or after.generators or after.changed_since(before)):
            return
        new_floats = [value for key, value in after.floats.items() if key not in before.floats]
        is_result = bool(new_floats) or written
        is_source = bool(after.generators) or isinstance(after.value, Iterator)
        is_count = name in self._known.plain and _is_plain(before.value) and not (is_result or is_source)
        is_shared = not (was_replaced or written) and threads.run_users_code() and all(map(_is_finite, new_floats))
        is_hooks_own = name in self._known.of_hooks and not is_result  # such as its count of calls
        if is_count or is_shared or is_hooks_own:
            after.saved.restore()
            del self._saved[name]
            if not is_hooks_own:
                self.repeated.append(name)
            return
        self._to_restore.add(name)
        if not is_result or isinstance(after.value, Iterator):
            self._positions.append(after.saved)

    def _without_users_affairs(self, slots: dict[str, Slot]) -> dict[str, Slot]:
        """A step that asks ``guard.replaying`` may have an effect in its first attempt alone, which must then stay."""
        if not self._known.asks:
            return slots
        sources = {name for name, slot in slots.items() if isinstance(slot.read(), (*GENERATORS, Iterator))}
        return {name: slot for name, slot in slots.items() if name in sources or name not in self._known.users}


class _Look:
    """All that some slots hold before a run. Tensors are not copied, since a write to one can be seen as it comes."""

    def __init__(self, slots: dict[str, Slot], spared: set[int]) -> None:
        self.slots = slots
        self.contents = {name: Contents(name, slot, spared) for name, slot in slots.items()}
        self.tensors: list[Part] = []
        self._spared = spared
        self._copies: list[tuple[Part, np.ndarray]] = []
        room = SPARE_BYTES
        for contents in self.contents.values():
            for part in contents.arrays:
                if isinstance(part.value, Tensor):
                    self.tensors.append(part)
                elif part.value.nbytes <= room:
                    room -= part.value.nbytes
                    copy = part.value.copy()
                    self._copies.append((part, copy))
                    contents.saved.keep_value(part.value, copy)

    def changed(self) -> list[Part]:
        """Return the containers and NumPy arrays that have changed since, and all random generators."""
        changed = [part for part, copy in self._copies if not same_array(part.value, copy)]
        for name, before in self.contents.items():
            now = Contents(name, self.slots[name], self._spared)
            changed += now.changed_since(before) + now.generators
            if now.value is not before.value:
                changed.append(Part(name, 0, None))
        return changed


def _is_plain(value: Any) -> bool:
    return type(value) in ATOMS or value is UNBOUND or isinstance(value, _BUILT_IN)


def _is_floating(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point()
    return isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")


def _is_finite(value: Any) -> bool:
    if isinstance(value, Tensor):
        return finite.is_finite(value)
    return bool(np.isfinite(value).all()) if isinstance(value, np.ndarray) else math.isfinite(value)
