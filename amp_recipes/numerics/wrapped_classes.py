"""Give a module another precision by giving it a subclass of its own class.

Hooks are ignored by code that is already compiled, and a wrapper on the instance makes a ``deepcopy`` run the
original's weights. A subclass survives both, and changes no ``state_dict`` key.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from amp_recipes.numerics import regions

_FRAMEWORKS = ("torch.nn.modules.module", "torch.nn.modules.container", "lightning", "pytorch_lightning")
_ENTRY_POINTS = frozenset({"forward", "training_step", "validation_step", "test_step", "predict_step"})


class Role(NamedTuple):
    kind: Literal["own", "all", "norm", "half"]
    weights: torch.dtype | None = None  # of the module and its children, if they are held in half precision


def role_of(module: nn.Module) -> Role | None:
    return getattr(type(module), "_precision_role", None)


def set_role(module: nn.Module, role: Role | None) -> None:
    if role != role_of(module) and not isinstance(module, torch.jit.ScriptModule):
        plain: type = getattr(type(module), "_plain_class", type(module))
        object.__setattr__(module, "__class__", plain if role is None else _wrapped_class(plain, role))
        # Compiled code may skip its check of a module's type while the module's dict is untouched, as in torch 2.11.
        vars(module)["_precision_role"] = role
        del vars(module)["_precision_role"]


def _computing_methods(plain: type) -> dict[str, FunctionType]:
    """``forward``, Lightning's steps, and the public methods that the author added, such as ``encode``."""
    inherited = {name for base in plain.__mro__ if base.__module__.startswith(_FRAMEWORKS) for name in vars(base)}
    members = {name: member for base in reversed(plain.__mro__) for name, member in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, FunctionType)
        and (name in _ENTRY_POINTS or not (name.startswith("_") or name in inherited))
        # Lightning asks which steps are overridden, so its own stay as they are.
        and not (member.__module__ or "").startswith(("lightning", "pytorch_lightning"))
    }


def _wrap(method: FunctionType, role: Role) -> Callable[..., Any]:
    kind, weights = role

    @functools.wraps(method)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(method, self)
        if kind == "half":
            return regions.call_in_half(weights, bound, args, kwargs)
        if kind == "norm":
            return regions.call_norm(bound, args, kwargs)
        if kind == "own" and weights is not None:  # its children need an autocast to go back to
            return regions.call_in_half(
                weights, functools.partial(regions.call_in_fp32, kind, bound), (args, kwargs), {}
            )
        return regions.call_in_fp32(kind, bound, args, kwargs)

    return wrapper


@functools.cache
def _wrapped_class(plain: type, role: Role) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _rebuild, (plain, role), self.__getstate__()

    namespace = {name: _wrap(method, role) for name, method in _computing_methods(plain).items()}
    identity = {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    marks = {"_plain_class": plain, "_precision_role": role, "__reduce_ex__": reduce}
    metaclass: Any = type(plain)
    return metaclass(plain.__name__, (plain,), {**namespace, **identity, **marks})


def _rebuild(plain: type, role: Role) -> Any:
    """Pickled models name this function, so it must keep its name and place."""
    return object.__new__(_wrapped_class(plain, role))
