"""What is read from the user's step function: a key for its code, and the names of its arguments."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count
from types import FunctionType
from typing import Any

from torch import nn

from amp_recipes.snapshot.slots import Slot


def identity_of(function: Callable[..., Any]) -> object:
    """Return a key for a step function that stays the same when the function is redefined.

    A decorator has the same code for all that it decorates, so the functions inside it count too.
    """
    seen: dict[int, object] = {}  # by the id of each function, its code
    waiting = [function]
    while waiting:
        function = waiting.pop()
        if isinstance(function, partial):
            waiting.append(function.func)
        elif id(function) not in seen:
            seen[id(function)] = getattr(function, "__code__", type(function))
            waiting += _functions_inside(function)
    return tuple(seen.values())


def _functions_inside(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        return [wrapped]
    found: list[Callable[..., Any]] = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            if type(cell.cell_contents) is FunctionType:
                found.append(cell.cell_contents)
    return found


def argument_names(function: Callable[..., Any]) -> list[str]:
    if not callable(function):
        raise TypeError(
            f"The guard takes a function and its arguments, as in guard.run(f, x); got a {type(function).__name__}."
        )
    if isinstance(function, FunctionType) and not vars(function):  # a signature takes as long as a small layer
        return list(function.__code__.co_varnames[: function.__code__.co_argcount])
    with suppress(TypeError, ValueError):  # a built-in may have no signature
        found = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
        return [name for name, each in found.items() if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return []


def by_name(names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**dict(zip(chain(names, map("args[{}]".format, count())), args, strict=False)), **kwargs}


def places_of(args: list[Any], kwargs: dict[str, Any], names: Iterable[str]) -> list[Slot]:
    """Return the place of each argument. ``names`` are those of :func:`by_name`."""
    positional = [Slot(name, args, index) for index, name in zip(range(len(args)), names, strict=False)]
    return positional + [Slot(name, kwargs, name) for name in kwargs]
