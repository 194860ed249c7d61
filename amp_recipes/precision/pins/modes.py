"""The precision that a module has been given, and the pins that can be read from it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from amp_recipes.numerics.module_tree import SCOPES, ModuleTree, Scope, ancestors, without_fabric


class PinMode(NamedTuple):
    """The precision in which a module computes.

    Attributes:
        kind: A pin's scope, or one of these. ``"half"`` resumes autocast, ``"norm"`` computes in fp32 and answers in
            the input's dtype, ``"bf16"`` is a recurrent layer's, and a ``"holder"`` only has a pin somewhere below it.
        weights: The dtype of the module and its children, if they are held in half precision.
        on_cast: Called in place of ``half`` and ``to``, with the module and its own ``_apply``. Lasting pins have it.
    """

    kind: Literal["own", "all", "no_float8", "norm", "half", "bf16", "holder"]
    weights: torch.dtype | None = None
    on_cast: Callable[..., Any] | None = None

    @property
    def scope(self) -> Scope | None:
        """None unless the module is pinned."""
        return next((scope for scope in SCOPES if scope == self.kind), None)


def mode_of(module: nn.Module) -> PinMode | None:
    return getattr(type(module), "_pin_mode", None)


def pins_of(model: nn.Module) -> dict[str, Scope]:
    """Return the pins that are on ``model`` now, whoever put them there."""
    pins: dict[str, Scope] = {}
    for path, module in ModuleTree(without_fabric(model)).modules.items():
        mode = mode_of(module)
        if mode and mode.scope and all(pins.get(up) != "all" for up in ancestors(path)):
            pins[path] = mode.scope
    return pins
