"""Pins that are the model's own: they outlive a guard, and follow the model through a cast or a pickle."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_recipes.numerics import sharding
from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.numerics.module_tree import ModuleChoice, ModuleTree, Scope, is_within, merge_pins, without_fabric
from amp_recipes.precision.masters.masters import Masters, slots_in
from amp_recipes.precision.pins.modes import PinMode, mode_of, pins_of
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.precision.pins.pipelines import parts_of
from amp_recipes.precision.pins.weights import NORMS, forget_dtypes, narrow_for_good
from amp_recipes.precision.pins.wrapped_classes import set_mode, wrapped_class
from amp_recipes.snapshot.gradients import match_gradient_dtypes
from amp_recipes.torch_hooks import private_fsdp

Model = TypeVar("Model", bound=nn.Module)
ModelOrPipeline = TypeVar("ModelOrPipeline")
Conversion = Callable[[Tensor], Tensor]

_pinned_by_guards = WeakIdKeyDictionary()  # a set of modules, which need not be hashable


def keep_in_fp32(model: Model, modules: ModuleChoice) -> Model:
    """Make some modules of ``model`` compute in fp32, under autocast or among half-precision weights.

    The model is changed in place and returned. Its ``state_dict`` keys stay the same, and it can still be copied,
    pickled and compiled. Half-precision weights of those modules become fp32, as do norm layers'. It may come before
    or after ``model.half()``; before, those weights are never rounded. ``docs/serving.md`` is its guide.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        >>> _ = keep_in_fp32(model, ["1"])
        >>> with torch.autocast("cpu", dtype=torch.float16):
        ...     model(torch.ones(4)).dtype
        torch.float32

    Args:
        model: Any module.
        modules: Paths and globs over ``model.named_modules()``, or a mapping such as a guard's ``fp32_modules``, from
            path to scope. Scope ``"own"`` covers the module's own code and leaves its children in half precision;
            ``"all"``, which a list implies, covers the children too. ``"no_float8"`` makes one of torchao's float8
            layers a plain one, in half precision.

    Raises:
        ValueError: A path matches no module. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"keep_in_fp32 takes a torch.nn.Module as its first argument; got a {type(model).__name__}.")
    tree = ModuleTree(without_fabric(model))
    pins = _with_whole_adapted_layers(tree, tree.resolve(modules))
    for path in pins:
        if isinstance(tree.modules[path], torch.jit.ScriptModule):
            name = repr(path) if path else "The model"
            warnings.warn(
                f"{name} is TorchScript, whose autocast cannot be switched, so its pin may do nothing. "
                "Pin a module around it.",
                stacklevel=2,
            )
    Pins(tree, on_cast=_cast_pinned).apply(pins)
    return model


def remove_pins(model: ModelOrPipeline) -> ModelOrPipeline:
    """Take all pins off ``model``, in place, and return it. Close its guard first.

    Weights that a pin had widened go back to half precision, which rounds them and makes inf of any that is too large.

    Example:
        >>> model = keep_in_fp32(nn.Sequential(nn.Linear(4, 2)).half(), ["0"])
        >>> remove_pins(model)[0].weight.dtype
        torch.float16

    Args:
        model: A module, or a pipeline: an object or a mapping that holds several.
    """
    for part in parts_of(model).values():
        for module in filter(mode_of, part.modules()):
            narrow_for_good(module)
            set_mode(module, None)
            _pinned_by_guards.pop(module, None)
        for unit in sharding.units_of(part):
            private_fsdp.set_casts(unit, enabled=True)
        match_gradient_dtypes(part.parameters())
    return model


def make_lasting(pins: Pins) -> None:
    """End a run: its pins become the model's own, or a companion's. A model that has none is left as it was found."""
    tree = ModuleTree(pins.tree.root)  # the user may have changed it since the last step
    wanted = pins_of(tree.root) if pins.mapping else {}
    if "" in pins.mapping and not pins.wrap_root:
        wanted[""] = pins.mapping[""]
    owners = [(tree, wanted)]
    for companion in pins.tree.companions.values() if pins.mapping else ():
        held = ModuleTree(companion)
        if held.path_of(tree.root) is None or any(map(pins.tree.companion_of, pins.mapping)):  # it may wrap the model
            owners.append((held, pins_of(companion)))
    for owner, its_pins in owners:
        if its_pins:
            Pins(owner, masters=pins.masters, on_cast=_cast_pinned).apply(_with_whole_adapted_layers(owner, its_pins))
    _pinned_by_guards.update((pins.tree.modules[path], True) for path in pins.mapping if path in pins.tree.modules)
    pins.remove()


def left_by_guards(tree: ModuleTree) -> dict[str, Scope]:
    """Return the pins that earlier runs have left on a model. The next guard counts them as its own."""
    modes = {path: mode_of(module) for path, module in tree.modules.items() if module in _pinned_by_guards}
    return {path: mode.scope for path, mode in modes.items() if mode and mode.scope}


def blank_module(plain: type, kind: Any, weights: torch.dtype | None, lasting: bool) -> nn.Module:
    """Return a pinned module without attributes, for pickle to fill."""
    mode = PinMode(kind, weights, _cast_pinned if lasting else None) if kind else None
    return object.__new__(wrapped_class(plain, mode))


def _with_whole_adapted_layers(tree: ModuleTree, pins: Mapping[str, Scope]) -> dict[str, Scope]:
    """PEFT's merge needs an adapter's weights in one dtype, and keeps only the base layer, with that one's pin."""
    layers = [path.removesuffix(".base_layer") for path in tree.modules if path.endswith(".base_layer")]
    outside_base = [pin for pin in pins if "base_layer" not in pin.split(".")]
    return merge_pins(pins, {layer: "all" for layer in layers if any(is_within(pin, layer) for pin in outside_base)})


def _cast_pinned(model: nn.Module, apply: Callable[..., Any], fn: Conversion, *args: Any, **kwargs: Any) -> Any:
    """Have ``apply`` run ``fn`` on the model's tensors. A cast takes the pins off, and then applies them anew."""
    if mode_of(model) is None or not _sets_dtype(fn):
        return apply(fn, *args, **kwargs)
    modes = [(module, mode) for module in model.modules() if (mode := mode_of(module))]
    pinned = {id(module) for module, mode in modes if mode.kind in ("own", "all")}
    before = {
        (module, name): tensor.detach()
        for (module, name), tensor in slots_in(model)
        if is_dense(tensor) and (id(module) in pinned or isinstance(module, NORMS))
    }
    for module, _ in modes:
        set_mode(module, None)
        forget_dtypes(module)
    try:
        return apply(fn, *args, **kwargs)
    finally:
        for module, mode in modes:
            set_mode(module, PinMode(mode.kind if mode.scope or mode.kind == "holder" else "half"))
        exact = Masters()
        for slot, tensor in slots_in(model):
            if slot in before and tensor.dtype in HALF_DTYPES and not tensor.is_meta:
                exact.offer(tensor, before[slot], slot)
        Pins(ModuleTree(model), masters=exact, on_cast=_cast_pinned).apply({})
        match_gradient_dtypes(model.parameters())


def _sets_dtype(fn: Conversion) -> bool:
    """Tell a conversion such as that of ``half`` from one such as that of ``cuda``."""
    wide, narrow = (fn(torch.empty(0, dtype=dtype, device="cpu")) for dtype in (torch.float32, torch.float16))
    return wide.dtype == narrow.dtype
