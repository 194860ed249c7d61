"""Find what belongs to a step beside the model: further modules, and the state that its function reaches.

Each kind of step is looked at in its calls 0, 1, 2, 4, 8 and so on, and after a failure. Between two looks a healthy
step pays only for what it was seen to change.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from amp_recipes.numerics import kinds
from amp_recipes.numerics.module_tree import ModuleTree, without_fabric
from amp_recipes.numerics.sharding import is_distributed
from amp_recipes.snapshot.holders import is_library_data
from amp_recipes.snapshot.hooks import collections_of_hooks
from amp_recipes.snapshot.reach import Reach
from amp_recipes.snapshot.slots import Closure, Slot
from amp_recipes.torch_hooks import frames, private_deepspeed, private_fsdp

_LONGEST_GAP = 1024  # calls between two looks

_open_trees: WeakSet[ModuleTree] = WeakSet()  # two guards must not pin one module


class Entry(NamedTuple):
    """Where a step begins: its function, its arguments by name and by place, and a key for its code."""

    function: Any = None
    inputs: Mapping[str, Any] = {}
    kind: Hashable = None
    arguments: Sequence[Slot] = ()

    @property
    def owner(self) -> Any:
        """The function itself, or the object whose method it is."""
        return getattr(self.function, "__self__", self.function)


@dataclass
class Known:
    """What the latest look at one kind of step has found.

    Attributes:
        closure: The variables of the step's function, while a step runs.
        modules: Where the modules were, each with the ``id`` that it had. A slot without one may yet get one.
        iterators: Where there is an iterator, or may be one later.
        streams: The names of what no restore can undo.
        changing: The state that a step may change, by name.
        plain: The names of the variables among it.
        of_hooks: The names of the state that only module hooks reach. Only results in it are taken back.
        users: The names of those variables and attributes that the user's own code names.
        asks: Whether the step reads ``guard.replaying``, and so takes care of its own effects.
    """

    closure: Closure = field(default_factory=Closure)
    modules: list[tuple[Slot, int | None]] = field(default_factory=list)
    iterators: list[Slot] = field(default_factory=list)
    streams: list[str] = field(default_factory=list)
    changing: dict[str, Slot] = field(default_factory=dict)
    plain: set[str] = field(default_factory=set)
    of_hooks: set[str] = field(default_factory=set)
    users: set[str] = field(default_factory=set)
    asks: bool = False
    calls: int = 0
    next_look: int = 0


class Companions:
    """Keeps the tree's companions up to date.

    Args:
        adopt: Makes a module the tree's companion of that name; with None, it takes that companion away.

    Attributes:
        unpinned: Modules that are restored, but that no pin may touch: sharded, scripted or another guard's.
        version: Rises whenever a module comes or goes.
        said_to_repeat: The effects of which the user has been told that a replay repeats them.
    """

    def __init__(self, tree: ModuleTree, *, adopt: Callable[[str, nn.Module | None], None]) -> None:
        self._tree = tree
        self._adopt = adopt
        self.version = 0
        self.said_to_repeat: set[str] = set()
        self.unpinned: dict[str, nn.Module] = {}
        self._known: dict[Hashable, Known] = {}
        self._names = WeakIdKeyDictionary()  # of each module that was met; None for the model's own
        _open_trees.add(tree)

    def close(self) -> None:
        _open_trees.discard(self._tree)

    def begin_step(self, entry: Entry) -> tuple[Known, dict[str, Slot]]:
        """Return what is known of this kind of step, and all the state that it reaches if a look is due."""
        known = self._known.get(entry.kind) or self._known.setdefault(entry.kind, Known())
        known.closure.function = entry.function
        known.calls += 1
        if known.calls > known.next_look:
            known.next_look += min(max(known.next_look, 1), _LONGEST_GAP)
            return known, self.look(entry, known)
        return known, self.look(entry, known) if self._has_news(entry, known) else {}

    def look(self, entry: Entry, known: Known) -> dict[str, Slot]:
        """Bring ``known`` and the tree up to date, and return the state that the step reaches."""
        tree = self._tree
        own = {path: module for path, module in tree.modules.items() if tree.companion_of(path) is None}
        reach = Reach(entry.function, known.closure, own, given=self._given_modules(entry))
        slots = {**reach.variables, **reach.attributes}
        of_hooks = collections_of_hooks(tree.modules.values(), beside=slots)
        slots |= of_hooks
        known.of_hooks = set(of_hooks)
        before = {slot.name for slot, identity in known.modules if identity is not None}
        held = [slot for slot in reach.modules if not isinstance(slot.holder, tuple)]
        known.modules = [(slot, id(slot.read())) for slot in held] + [(slot, None) for slot in reach.vacant]
        known.iterators = reach.iterators + reach.vacant
        known.asks = "replaying" in reach.users_names
        known.streams = [] if known.asks else reach.streams
        known.plain = set(reach.variables)
        known.users = known.plain | {name for name, slot in slots.items() if slot.key in reach.users_names}
        known.changing = {
            name: slot for name, slot in slots.items() if name in known.changing or slot.key in reach.assigned
        }
        self._take_in(reach.modules, gone=before - {slot.name for slot in reach.modules})
        return slots

    def _given_modules(self, entry: Entry) -> list[Slot]:
        """Return the modules that the step is given, or that it is a call of."""
        given = [Slot(name, (value,), 0) for name, value in entry.inputs.items() if isinstance(value, nn.Module)]
        owner = entry.owner
        if isinstance(owner, nn.Module) and self._tree.path_of(owner) is None:
            given.insert(0, Slot(self._names.get(owner) or frames.name_of(owner) or type(owner).__name__, (owner,), 0))
        return given

    def _has_news(self, entry: Entry, known: Known) -> bool:
        """Return whether the step has other modules than at the last look, or a cache where there was nothing."""
        for slot, identity in known.modules:
            value = slot.read()
            if identity is None and value is None:
                continue
            if id(value) != identity and (identity or isinstance(value, nn.Module) or is_library_data(value)):
                return True
        given = (value for value in (entry.owner, *entry.inputs.values()) if isinstance(value, nn.Module))
        return any(self._tree.path_of(module) is None and module not in self._names for module in given)

    def _take_in(self, slots: list[Slot], *, gone: set[str]) -> None:
        tree = self._tree
        for name in gone:
            self._drop(name)
        # The largest first, so that a part which has a variable of its own keeps its path within the whole.
        for slot in sorted(slots, key=lambda slot: -len(list(slot.read().modules()))):
            found = slot.read()
            if found in self._names or tree.path_of(found) is not None:
                continue
            module = ModuleTree(without_fabric(ModuleTree(found).root)).root  # either wrapper may be the outer one
            if tree.path_of(module) is not None:  # a wrapper of what is known
                self._names[found] = None
                continue
            name = tree.free_name(slot.name)
            self._drop(name)
            self._names[found] = name
            companion = module if private_deepspeed.is_engine(found) else found  # as TRL wraps its reference model
            if _may_pin(companion, tree):
                self._adopt(name, companion)
            else:
                self.unpinned[name] = companion
            self.version += 1

    def _drop(self, name: str) -> None:
        name = self._tree.free_name(name)
        for module in [module for module, its_name in self._names.items() if its_name == name]:
            del self._names[module]
            self.version += 1
        self.unpinned.pop(name, None)
        if name in self._tree.companions:
            self._adopt(name, None)


def _may_pin(companion: nn.Module, tree: ModuleTree) -> bool:
    if isinstance(companion, torch.jit.ScriptModule):
        return False
    others = [other for other in _open_trees if other is not tree]
    for module in companion.modules():
        if tree.path_of(module) is not None:
            continue
        if isinstance(module, DistributedDataParallel) or private_fsdp.is_under_fsdp(module):
            return False
        if any(other.path_of(module) is not None for other in others):
            return False
    return all(kinds.kind_of(weight).can_pin and not is_distributed(weight) for weight in companion.parameters())
