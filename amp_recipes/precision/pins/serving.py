"""Carry a run's pins over to the module that is served: a part of the model, a copy, or a merged PEFT model."""

import re
import warnings
from collections.abc import Mapping

from torch import nn

from amp_recipes.numerics.kinds import kind_of
from amp_recipes.numerics.module_tree import ModuleTree, Scope, merge_pins, without_fabric

# What PEFT adds to a path, and a merge takes away. An adapter's work goes to the layer that it is merged into.
_ADDED_BY_PEFT = re.compile(
    r"\.(base_model(\.model)?|base_layer|original_module|modules_to_save(\.[^.]+)?|lora_\w+(\..+)?)(?=\.|$)"
)


def pins_within(module: nn.Module, model: nn.Module | None, pins: Mapping[str, Scope]) -> dict[str, Scope]:
    """``pins``, which are paths in ``model``, as paths in ``module``. Those of other parts are left out.

    Args:
        module: A part of ``model``, a module around it, or a copy of a part. Adapters may have been merged since.
        model: None if it no longer exists. The paths must then fit ``module`` itself.

    Raises:
        ValueError: It is not clear which part of ``model`` the module stands for.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"fp32_modules_in takes a torch.nn.Module; got a {type(module).__name__}.")
    if not pins:
        return {}
    served = ModuleTree(without_fabric(module))
    name = type(module).__name__
    if model is None:
        found, lost = follow_pins(pins, served)
        if lost:
            raise ValueError(
                f"This {name} has no module {lost[0]!r}, and the model that the guard pinned is not in this process "
                "any more. Pass the whole model, or keep a reference to it until you have called fp32_modules_in."
            )
        return found
    trained = ModuleTree(model)
    found, lost = follow_pins(pins, trained)
    if lost:
        warnings.warn(f"The pins of {lost} are left out: the model no longer has those modules.", stacklevel=3)
    if any(trained.path_of(part) is not None for part in served.modules.values()):
        return _shared(found, trained, served)
    originals = _originals(served, trained)
    answers = [follow_pins(_shared(found, trained, original), served)[0] for original in originals.values()]
    if not answers or any(answer != answers[0] for answer in answers):
        like = f"could be a copy of any of {list(originals)}" if answers else "is neither a part nor a copy of a part"
        raise ValueError(
            f"This {name} {like} in the {type(trained.root).__name__} that the guard pinned. Call fp32_modules_in "
            "with the part itself; the result also fits its copies."
        )
    return answers[0]


def pins_of_copy(companion: nn.Module, model: nn.Module, pins: Mapping[str, Scope]) -> dict[str, Scope]:
    """Return the model's ``pins`` as paths in ``companion``, if most of that is a copy of the model or of a part."""
    tree = ModuleTree(without_fabric(companion))
    whole = ModuleTree(model)
    sizes = {path: _size(module) for path, module in tree.modules.items() if path.count(".") < 2}
    for path, size in sizes.items():
        part = tree.modules[path]
        if 2 * size > sizes[""] and whole.path_of(part) is None and len(_originals(ModuleTree(part), whole)) == 1:
            return {f"{path}.{inner}".strip("."): scope for inner, scope in pins_within(part, model, pins).items()}
    return {}


def is_part_of(module: object, whole: nn.Module) -> bool:
    root = ModuleTree(without_fabric(module)).root if isinstance(module, nn.Module) else None
    return any(part is root for part in whole.modules())


def _size(module: nn.Module) -> int:
    return sum(kind_of(weight).size(weight) for weight in module.parameters())


def _without_peft(path: str) -> str:
    return _ADDED_BY_PEFT.sub("", f".{path}").removeprefix(".")


def follow_pins(pins: Mapping[str, Scope], tree: ModuleTree) -> tuple[dict[str, Scope], list[str]]:
    """Return the pins at their paths in ``tree``, which may have been merged, and the paths that lead nowhere."""
    outermost = {_without_peft(path): path for path in reversed(tree.modules)}
    places = {path: path if path in tree.modules else outermost.get(_without_peft(path)) for path in pins}
    found = merge_pins(*({place: pins[path]} for path, place in places.items() if place is not None))
    return found, [path for path, place in places.items() if place is None]


def _shared(pins: Mapping[str, Scope], whole: ModuleTree, part: ModuleTree) -> dict[str, Scope]:
    """The pins of those modules of ``whole`` that ``part`` holds too."""
    covered = [(p, scope) for pin, scope in pins.items() for p in (whole.subtree(pin) if scope == "all" else [pin])]
    places = ((part.path_of(whole.modules[path]), scope) for path, scope in covered)
    return merge_pins(*({place: scope} for place, scope in places if place is not None))


def _originals(copy: ModuleTree, whole: ModuleTree) -> dict[str, ModuleTree]:
    """The parts of ``whole`` that have the class and the layout of ``copy``. A pin keeps a class's name."""
    name = type(copy.root).__name__
    layout = _layout(copy)
    alike = {path: ModuleTree(part) for path, part in whole.modules.items() if type(part).__name__ == name}
    return {path: tree for path, tree in alike.items() if _layout(tree) == layout}


def _layout(tree: ModuleTree) -> set[tuple[object, ...]]:
    """The paths of the modules and the shapes of their weights, as they are after a merge."""
    modules = [(_without_peft(path), module) for path, module in tree.modules.items() if "lora_" not in path]
    weights = [(path, weight) for path, module in modules for weight in module.parameters(recurse=False)]
    shapes = {(path, weight.shape) for path, weight in weights if not nn.parameter.is_lazy(weight)}
    return {(path,) for path, _ in modules} | shapes
