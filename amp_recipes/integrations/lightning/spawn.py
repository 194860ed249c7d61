"""Pass a spawned worker's record and pins back to the callbacks and the model of the main process."""

import uuid
import weakref
from typing import Any

from amp_recipes.integrations.lightning import private
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.pins.lasting import make_lasting
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.run.run_state import RunState

_by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def register(callback: Any, token: str | None = None) -> str:
    """Return a token by which a copy of ``callback`` in another process can find it: ``token``, if that is free."""
    if token is None or token in _by_token:
        token = uuid.uuid4().hex
    _by_token[token] = callback
    return token


class Parcel:
    """The main process calls no hook when a worker ends, so being unpickled there delivers it."""

    def __init__(self, callbacks: list[Any], record: RunState) -> None:
        self._contents = ([callback._token for callback in callbacks], record)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(tokens: list[str], record: RunState) -> None:
    for token in tokens:
        if (callback := _by_token.get(token)) is not None:
            callback._record = record
    if (trainer := private.launching_trainer()) is not None:  # which loads the weights next, and so does not round them
        pins = Pins(ModuleTree(trainer.lightning_module))
        pins.apply({path: scope for path, scope in record.fp32_modules.items() if path in pins.tree.modules})
        make_lasting(pins)
