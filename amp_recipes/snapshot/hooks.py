"""The state that the user's module hooks reach, such as a list in which one collects activations."""

from collections.abc import Iterable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from amp_recipes.snapshot.holders import is_guards_module, is_library_class, is_library_file
from amp_recipes.snapshot.reach import Reach
from amp_recipes.snapshot.slots import Closure, Slot
from amp_recipes.torch_hooks import private_tensors


def collections_of_hooks(modules: Iterable[nn.Module], *, beside: Mapping[str, Slot]) -> dict[str, Slot]:
    """Return the lists and dicts that the hooks of ``modules`` reach, but for those that are known already."""
    known = {id(slot.read()) for slot in beside.values()}
    found: dict[str, Slot] = {}
    for hook in (hook for module in modules for hook in private_tensors.hooks_of(module) if _is_users(hook)):
        reach = Reach(hook, Closure(hook), {})
        for name, slot in (reach.variables | reach.attributes).items():
            if isinstance(value := slot.read(), list | dict) and id(value) not in known:
                known.add(id(value))
                while name in beside or name in found:
                    name += "'"
                found[name] = slot
    return found


def _is_users(hook: Any) -> bool:
    if type(hook) in (partial, MethodType):
        return _is_users(hook.func if type(hook) is partial else hook.__func__)
    if type(hook) is FunctionType:
        is_library = is_library_file(hook.__code__.co_filename)
    else:
        is_library = is_library_class(type(hook))
    return not (is_library or is_guards_module(getattr(hook, "__module__", None) or ""))


def remove_users_hooks(modules: Iterable[nn.Module], numbers: range) -> None:
    """A library's stay, since it may have put them in the place of its earlier ones, as TRL does under ZeRO 3."""
    for module in modules:
        private_tensors.remove_hooks(module, lambda number, hook: number in numbers and _is_users(hook))
