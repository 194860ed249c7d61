"""Places that hold a value: a module's attribute, a global, a variable of a closure, an item of a container."""

from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

from amp_recipes.numerics.nested import MAX_DEPTH

_MOST_ITEMS = 4096  # a longer container is a data set, or a list of numbers
UNBOUND: Any = type("Unbound", (), {})()


class Slot(NamedTuple):
    """A place whose value a step may write to or replace. ``name`` is the one that the user knows."""

    name: str
    holder: Any
    key: Any

    def read(self) -> Any:
        try:
            return self.holder[self.key]
        except LookupError:
            return UNBOUND

    def write(self, value: Any) -> None:
        if self.read() is value:
            return
        if value is UNBOUND:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value


class Closure:
    """The variables that a function shares with the code around it, by name."""

    def __init__(self, function: Any = None) -> None:
        self.function = function

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cell(name).cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self.cell(name).cell_contents = value

    def __delitem__(self, name: str) -> None:
        del self.cell(name).cell_contents

    def cell(self, name: str) -> CellType:
        function = self.function
        if not isinstance(function, FunctionType) or function.__closure__ is None:
            raise ValueError(name)
        return function.__closure__[function.__code__.co_freevars.index(name)]


def places_in(name: str, holder: Any, wanted: Callable[[Any], bool], depth: int = 0) -> list[Slot]:
    """Return the places of the ``wanted`` values in nested dicts and lists. A tuple's own items cannot be replaced."""
    if not isinstance(holder, dict | list | tuple) or len(holder) > _MOST_ITEMS or depth > MAX_DEPTH:
        return []
    found = []
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list | tuple):
            found += places_in(f"{name}[{key!r}]", value, wanted, depth + 1)
        elif not isinstance(holder, tuple) and wanted(value):
            found.append(Slot(f"{name}[{key!r}]", holder, key))
    return found
