"""Replace a method on one object, until an `ExitStack` closes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any


def patch(stack: ExitStack, target: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have ``target.name(...)`` call ``replacement(original, ...)``. The target's class is not touched."""
    attributes = vars(target)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = partial(replacement, getattr(target, name))
