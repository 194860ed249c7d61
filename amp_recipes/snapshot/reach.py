"""What a step's function reaches through `self`, closures and globals. It is read from the code, and nothing is run."""

import dis
import functools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import ProxyTypes

import numpy as np
from torch import Tensor, nn

from amp_recipes.numerics import nested
from amp_recipes.snapshot.holders import (
    FRAMEWORKS,
    holder_of,
    is_guards_class,
    is_guards_module,
    is_library_class,
    is_library_data,
    is_library_file,
)
from amp_recipes.snapshot.iterators import RewindableIterator, is_plain_iterator
from amp_recipes.snapshot.scan import FEW
from amp_recipes.snapshot.slots import UNBOUND, Closure, Slot
from amp_recipes.torch_hooks import private_tensors

_CALLED_BY_SYNTAX = frozenset({"forward", "__call__", "__next__", "__iter__", "__getitem__", "__enter__", "__exit__"})
_STREAM_MODULES = ("_io", "_csv", "csv", "socket", "sqlite3", "tempfile")
_FUNCTIONS = (FunctionType, MethodType, partial)
_DEEPEST = 5  # attributes and items, from a variable


class _Names(NamedTuple):
    """What a function's code names, the functions defined inside it included."""

    of_globals: tuple[str, ...]
    of_attributes: frozenset[str]
    assigned: frozenset[str]


class _Object(NamedTuple):
    """An object whose attributes are followed as the code names them. ``splits`` makes each a state of its own."""

    prefix: str
    value: Any
    depth: int
    splits: bool = False


class Reach:
    """Follows the user's functions, and the attributes and methods whose names occur in them.

    Args:
        entry: The step's function.
        closure: Gives the variables of ``entry``, which may be made anew for each batch.
        modules: Those whose own state is kept elsewhere, by path.
        given: Further places to begin at.

    Attributes:
        variables: The globals and the variables of closures, by name.
        attributes: Those of the ``self`` whose method the step is, and those that lead out of a library's objects.
        modules: Where the modules are, those within another aside.
        iterators: Where the iterators are that can be replaced for the length of a step.
        vacant: Where there is nothing yet, but may be a module or an iterator later.
        streams: The names of files, queues and the like, which cannot be rewound.
        assigned: The names of variables and attributes to which the code assigns.
        users_names: The attributes that the user's own code names.
    """

    def __init__(
        self, entry: Any, closure: Closure, modules: Mapping[str, nn.Module], *, given: Iterable[Slot] = ()
    ) -> None:
        self.variables: dict[str, Slot] = {}
        self.attributes: dict[str, Slot] = {}
        self.modules: list[Slot] = []
        self.iterators: list[Slot] = []
        self.vacant: list[Slot] = []
        self.streams: list[str] = []
        self.assigned: set[str] = set()
        self.users_names: set[str] = set()
        self._names = set(_CALLED_BY_SYNTAX)
        self._users_package = _package_of_step(entry)
        self._seen = set(map(id, modules.values()))
        self._slots: set[tuple[int, Any]] = set()
        self._objects = [_Object(f"{path}." if path else "", module, 0) for path, module in modules.items()]
        for slot in given:
            self._visit(slot)
        self._follow_callable(entry, "step", closure=closure, is_step=True)
        self._follow_names()

    def _visit(self, slot: Slot, depth: int = 0, *, splits: bool = False) -> None:
        """Look at what ``slot`` holds."""
        value = slot.read()
        kind: type = type(value)
        if kind in ProxyTypes:
            return
        if kind in _FUNCTIONS:
            self._follow_callable(value, slot.name)
        elif value is None or value is UNBOUND:
            if not isinstance(slot.holder, tuple):
                self.vacant.append(slot)
        elif (is_plain_iterator(kind) or kind is RewindableIterator) and not isinstance(slot.holder, tuple):
            self.iterators.append(slot)
        elif _is_stream(kind):
            self.streams.append(slot.name)
        elif kind not in nested.ATOMS and depth <= _DEEPEST and id(value) not in self._seen:
            self._seen.add(id(value))
            self._enter(slot, value, depth, splits)

    def _enter(self, slot: Slot, value: Any, depth: int, splits: bool) -> None:
        kind: type = type(value)
        if issubclass(kind, nn.Module):
            self.modules.append(slot)
            for path, module in value.named_modules(prefix=slot.name):
                if module is value or id(module) not in self._seen:
                    self._objects.append(_Object(f"{path}.", module, depth))
        elif issubclass(kind, list | tuple | dict):
            keys = list(value) if issubclass(kind, dict) else range(len(value))
            for key in keys if len(keys) <= FEW else ():
                item = Slot(f"{slot.name}[{key!r}]", value, key)
                if item.read() is not None and not issubclass(type(item.read()), Tensor):
                    self._visit(item, depth + 1)
        elif kind is ModuleType:
            if not is_library_file(vars(value).get("__file__")):
                self._objects.append(_Object(f"{slot.name}.", value, depth))
        elif not (issubclass(kind, Tensor | np.ndarray | type) or is_guards_class(kind)):
            if is_library_data(value) and slot.name not in self.variables and not splits:  # as a model's cache is
                self.attributes.setdefault(slot.name, slot)
            self._objects.append(_Object("" if splits else f"{slot.name}.", value, depth, splits))

    def _follow_callable(self, value: Any, name: str, *, closure: Closure | None = None, is_step: bool = False) -> None:
        """``is_step`` tells that it is the step's function, or what a wrapper of that calls."""
        if type(value) is FunctionType:
            self._follow_function(value, closure or Closure(value), is_step)
        elif type(value) is MethodType:
            self._follow_callable(value.__func__, name, is_step=is_step)
            self._follow_owner(value.__self__, name, is_step)
        elif type(value) is partial:
            self._follow_callable(value.func, name, is_step=is_step)
            for argument in (*value.args, *value.keywords.values()):
                if type(argument) in (FunctionType, MethodType):
                    self._follow_callable(argument, name, is_step=is_step)
            for slot in _arguments_of(value):
                self._note(self.variables, slot)
        elif value is not None:
            self._follow_owner(value, name, is_step)

    def _follow_owner(self, owner: Any, name: str, is_step: bool) -> None:
        if isinstance(owner, nn.Module):
            self._visit(Slot(type(owner).__name__ if is_step else name, (owner,), 0))
        elif is_step:
            self._visit(Slot(name, (owner,), 0), splits=True)
        elif id(owner) not in self._seen:
            self._note(self.attributes, Slot(name, (owner,), 0))

    def _follow_function(self, function: FunctionType, closure: Closure, is_step: bool) -> None:
        if id(function) in self._seen:
            return
        self._seen.add(id(function))
        code = function.__code__
        module_name = function.__globals__.get("__name__") or ""
        is_guards = is_guards_module(module_name)
        names = _names_in(code)
        if not is_guards:
            self._names |= names.of_attributes
            self.assigned |= names.assigned
        if is_guards or (is_library_file(code.co_filename) and _package(module_name) != self._users_package):
            for name in code.co_freevars:  # it may be a wrapper of the user's function
                if type(inner := Slot(name, closure, name).read()) in _FUNCTIONS:
                    self._follow_callable(inner, name, is_step=is_step)
            return
        self.users_names |= names.of_attributes
        for name in code.co_freevars:
            self._note(self.variables, Slot(name, closure, name))
        for name in names.of_globals:
            if name in function.__globals__ or name in names.assigned:
                self._note(self.variables, Slot(name, function.__globals__, name))
            elif name == "open" and "write" in names.of_attributes:
                self.streams.append("a file that it opens")
        defaults = function.__defaults__ or ()
        for index, name in enumerate(code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]):
            self._note(self.variables, Slot(name, defaults, index))

    def _note(self, table: dict[str, Slot], slot: Slot, depth: int = 0) -> None:
        """Enter ``slot`` as state that the step may change, and look into it."""
        is_cell = isinstance(slot.holder, Closure)
        place = (id(slot.holder.cell(slot.key) if is_cell else slot.holder), slot.key)
        if place in self._slots:
            return
        self._slots.add(place)
        if slot.name == "self":
            self._visit(slot, splits=True)
            return
        name = slot.name
        while name in self.variables or name in self.attributes:
            name += "'"
        table[name] = slot
        self._visit(slot, depth)

    def _follow_names(self) -> None:
        """Each method that is followed names further attributes, so go round until nothing is new."""
        followed: set[tuple[object, str]] = set()
        known = -1
        while known != len(followed):
            known = len(followed)
            for holder in self._objects:  # it grows meanwhile
                kind: type = type(holder.value)
                methods = _methods_of(kind, of_libraries=holder.splits, users_package=self._users_package)
                for name in sorted(methods.keys() & self._names):
                    if (kind, name) not in followed:
                        followed.add((kind, name))
                        for method in methods[name]:
                            self._follow_callable(method, name)
                for name in self._attributes_to_follow(holder):
                    if (id(holder.value), name) not in followed:
                        followed.add((id(holder.value), name))
                        self._follow_attribute(holder, name)

    def _attributes_to_follow(self, holder: _Object) -> list[str]:
        held = dict(nested.own_dict(holder.value))  # at once, since another thread may be changing it
        if holder.splits:
            return sorted((held.keys() & self._names) | (self.assigned & self.users_names))
        if isinstance(holder.value, nn.Module):  # a library's code may run a module that is held in a list
            own = (name for name in held if name not in private_tensors.MODULE_INTERNALS)
            return [name for name in own if self._is_named(name) or _may_hold_state(held[name])]
        kind: type = type(holder.value)
        may_run_any = is_library_class(kind) and (callable(holder.value) or holder_of(holder.value) is not None)
        modules = [name for name in held if may_run_any and issubclass(type(held[name]), nn.Module)]
        return [name for name in held if self._is_named(name) or name in modules]

    def _is_named(self, attribute: str) -> bool:
        """Return whether the user's code names it, or a property that may stand for it, as ``trainer`` does."""
        names = self.users_names
        return attribute in names or attribute.removeprefix("_") in names or attribute in _CALLED_BY_SYNTAX

    def _follow_attribute(self, holder: _Object, name: str) -> None:
        slot = Slot(holder.prefix + name, nested.own_dict(holder.value), name)
        kind: type = type(slot.read())
        if isinstance(holder.value, ModuleType):
            self._note(self.variables, slot, holder.depth + 1)
        elif holder.splits:
            self._note(self.attributes, slot)
        elif isinstance(holder.value, nn.Module) or holder_of(holder.value) or is_library_class(kind):
            self._visit(slot, holder.depth + 1)  # it is kept with its holder, or is the library's own affair
        else:
            self._note(self.attributes, slot, holder.depth + 1)


def _may_hold_state(value: Any) -> bool:
    return type(value) in (list, tuple, dict) or is_library_data(value)


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _package_of_step(entry: Any) -> str | None:
    """Return the package in which the step is written. It is the user's own, even if it is installed."""
    is_step = type(entry) is FunctionType or getattr(entry, "__qualname__", "").endswith("_step")
    package = _package(entry.__module__ or "") if is_step else None
    return None if package in FRAMEWORKS else package


def _is_stream(kind: type) -> bool:
    by_name = kind.__module__ in _STREAM_MODULES or kind.__name__.endswith(("Queue", "SummaryWriter"))
    return is_library_class(kind) and (by_name or issubclass(kind, Iterator))


def _arguments_of(call: partial[Any]) -> list[Slot]:
    code = getattr(call.func, "__code__", None)
    names = code.co_varnames[isinstance(call.func, MethodType) : code.co_argcount] if code else ()
    given = [Slot(name, call.args, index) for index, name in enumerate(names[: len(call.args)])]
    return given + [Slot(name, call.keywords, name) for name in call.keywords]


@functools.lru_cache(maxsize=1024)
def _methods_of(kind: type, *, of_libraries: bool, users_package: str | None) -> dict[str, list[FunctionType]]:
    """Return the functions of a class by name, with those that they override."""
    found: dict[str, list[FunctionType]] = {}
    for base in kind.__mro__:
        if of_libraries or not is_library_class(base) or _package(base.__module__) == users_package:
            for name, member in vars(base).items():
                function = member.fget if isinstance(member, property) else member
                function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
                if type(function) is FunctionType and name != "__init__":
                    found.setdefault(name, []).append(function)
    return found


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    of_globals: dict[str, None] = {}
    of_attributes = {text for text in code.co_consts if isinstance(text, str) and text.isidentifier()}  # for getattr
    assigned = set()
    for instruction in dis.get_instructions(code):
        action, _, place = instruction.opname.partition("_")
        if place == "GLOBAL":
            of_globals[instruction.argval] = None
        elif place in ("ATTR", "METHOD", "SUPER_ATTR"):
            of_attributes.add(instruction.argval)
        if action in ("STORE", "DELETE") and place in ("GLOBAL", "DEREF", "ATTR"):
            assigned.add(instruction.argval)
    for inner in (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)):
        of_globals.update(dict.fromkeys(inner.of_globals))
        of_attributes |= inner.of_attributes
        assigned |= inner.assigned
    return _Names(tuple(of_globals), frozenset(of_attributes), frozenset(assigned))
