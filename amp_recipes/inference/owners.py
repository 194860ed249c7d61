"""From a module that is being called to the model that it is a part of, and to the name that the user knows it by."""

from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from amp_recipes.numerics.module_tree import without_fabric
from amp_recipes.torch_hooks import frames

_MOST_ITEMS = 64  # of a container that is searched for models


class Owner(NamedTuple):
    model: nn.Module
    name: str


def is_wrapper(module: nn.Module) -> bool:
    """Whether a call of ``module`` prepares the ranks for a backward pass, so that only its parts may run twice."""
    has_ddp = any(isinstance(part, DistributedDataParallel) for part in module.modules())
    return has_ddp or without_fabric(module) is not module


def owner_of(module: nn.Module) -> Owner:
    """Return the largest model around ``module`` that the callers hold.

    ``vae.decode`` and ``generate`` are no module calls, but they make some. Their model must be pinned as a whole,
    since its other parts have to take the fp32 results of a pin.
    """
    names: dict[int, str] = {}
    models = {id(module): module}
    seen: set[tuple[str, int]] = set()
    for variables in frames.callers_variables():
        new = {name: value for name, value in variables.items() if (name, id(value)) not in seen}
        seen.update((name, id(value)) for name, value in new.items())
        for name, model in _models_in(new):
            models[id(model)] = model
            if name != "self" and not name.startswith("args["):
                names.setdefault(id(model), name)
    around = [model for model in models.values() if any(part is module for part in model.modules())]
    model = max(around, key=lambda each: len(list(each.modules())))
    return Owner(model, names.get(id(model), type(model).__name__))


def _models_in(variables: dict[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the models in ``variables``, and those in a pipeline, a dict or a list among them."""
    for name, value in variables.items():
        for its_name, found in [(name, value), *_parts(name, value)]:
            if issubclass(type(found), nn.Module):
                while without_fabric(found) is not found or isinstance(found, DistributedDataParallel):
                    found = found.module
                if not is_wrapper(found):
                    yield its_name, found


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    """Read no attribute by its name: a lazy import or a proxy would come to life."""
    kind = type(value)
    if kind in (list, tuple, dict):
        items = list(value.items() if kind is dict else enumerate(value)) if len(value) <= _MOST_ITEMS else []
        return [(f"{name}[{key!r}]", item) for key, item in items if issubclass(type(item), nn.Module)]
    if issubclass(kind, nn.Module | type | ModuleType):
        return []
    with suppress(AttributeError):
        return list(object.__getattribute__(value, "__dict__").items())
    return []
