"""Replace an attribute or a method of one object for a while."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def assigned(target: Any, /, **values: Any) -> Iterator[None]:
    """Give attributes of ``target`` these ``values``, and afterwards those that they had."""
    before = {name: getattr(target, name) for name in values}
    try:
        for name, value in values.items():
            setattr(target, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)


def patch(stack: ExitStack, target: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have ``target.name(...)`` call ``replacement(original, ...)``. The target's class is not touched."""
    attributes = vars(target)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = partial(replacement, getattr(target, name))
