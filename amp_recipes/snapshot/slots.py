"""Places that hold a value: a module's attribute, a global, a variable of a closure, an item of a container."""

from types import CellType, FunctionType
from typing import Any, NamedTuple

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
