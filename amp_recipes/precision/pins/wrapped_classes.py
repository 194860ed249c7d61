"""Give a module another precision by giving it a subclass of its own class.

Hooks are ignored by code that is already compiled, and a closure on the instance makes a ``deepcopy`` run the
original's weights. A subclass survives both, and changes no ``state_dict`` key. Only a method that the instance holds
itself, as with accelerate's hooks, is wrapped there. A wrapper looks up the module's mode at each call, since a hook
may keep it after the mode has changed.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from amp_recipes import _stored
from amp_recipes.numerics import kinds, sharding
from amp_recipes.precision.pins import derivatives, regions
from amp_recipes.precision.pins.modes import PinMode, mode_of
from amp_recipes.precision.pins.pretrained import saving_pins_too
from amp_recipes.torch_hooks import private_fsdp

_FRAMEWORKS = (
    "torch.nn.modules.module",
    "torch.nn.modules.container",
    "torch.distributed",
    "lightning",
    "pytorch_lightning",
)
_ENTRY_POINTS = frozenset({"forward", "training_step", "validation_step", "test_step", "predict_step"})
_NOTES = {"all": "  # pinned to fp32", "own": "  # own code pinned to fp32", "no_float8": "  # not in float8"}


def set_mode(module: nn.Module, mode: PinMode | None) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        return
    plain = _without_ours(type(module))
    wanted = _parametrized_with(mode, plain) if _is_parametrized(module, plain) else _class_with(mode, plain)
    held = vars(module)
    if wanted is not type(module):
        object.__setattr__(module, "__class__", wanted)
        # Compiled code may skip its check of a module's type while the module's dict is untouched, as in torch 2.11.
        held["_pin_mode"] = mode
        del held["_pin_mode"]
    for name in replaced_methods(module):
        if mode is None:
            held[name] = _unwrapped(held[name])
        elif _unwrapped(held[name]) is held[name]:
            _reach_inside_autocast(module, held[name], getattr(plain, name))
            held[name] = _wrap_for(module, held[name])


def _without_ours(kind: type) -> type:
    """Parametrizations and FSDP may have put a subclass of their own on top of ours, which must stay."""
    return vars(kind).get("_plain_class", kind)


def _class_with(mode: PinMode | None, plain: type) -> type:
    return plain if mode == getattr(plain, "_pin_mode", None) else wrapped_class(plain, mode)


def _parametrized_with(mode: PinMode | None, parametrized: type) -> type:
    """``remove_parametrizations`` edits the module's class and then takes its base, so ours must lie below it."""
    base = _class_with(mode, _without_ours(parametrized.__bases__[0]))
    first = vars(parametrized).get("_first_class", parametrized)
    for known in (parametrized, first):
        if known.__bases__[0] is base and _properties(known) == _properties(parametrized):
            return known
    return type(parametrized)(parametrized.__name__, (base,), {**vars(parametrized), "_first_class": first})


def _properties(kind: type) -> dict[str, property]:
    return {name: member for name, member in vars(kind).items() if isinstance(member, property)}


def _is_parametrized(module: nn.Module, kind: type) -> bool:
    return parametrize.is_parametrized(module) and kind.__module__ == parametrize.__name__


def replaced_methods(module: nn.Module) -> list[str]:
    """Return the computing methods that are attributes of the instance, and so hide those of any class."""
    held = vars(module)
    plain: type = getattr(type(module), "_plain_class", type(module))
    return [name for name in _computing_methods(plain) if callable(held.get(name))]


@functools.cache
def _computing_methods(plain: type) -> frozenset[str]:
    """Return ``forward``, Lightning's steps, and the public methods that the author added, such as ``encode``."""
    inherited = {name for base in plain.__mro__ if base.__module__.startswith(_FRAMEWORKS) for name in vars(base)}
    members = {name: member for base in reversed(plain.__mro__) for name, member in vars(base).items()}
    return frozenset(
        name
        for name, member in members.items()
        if isinstance(member, FunctionType)
        and (name in _ENTRY_POINTS or not (name.startswith("_") or name in inherited))
    )


@_stored.pickled_by_name
def call_in_mode(module: nn.Module, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``method`` in the precision that ``module`` has now."""
    mode = mode_of(module)
    if mode is None or mode.kind == "holder":
        return method(*args, **kwargs)
    kind = mode.kind
    weights = mode.weights
    if kind in ("half", "no_float8"):
        if weights == torch.float16 and isinstance(module, nn.LSTM):
            # With fp32 inputs, a CPU's autocast picks a kernel that most CPUs lack in fp16.
            args, kwargs = regions.cast((args, dict(kwargs)), (torch.float32,), torch.float16)
        return regions.call_in_half(weights, method, args, kwargs)
    if kind == "bf16":
        if next(module.parameters()).is_cpu:  # where autocast keeps to its own dtype
            return regions.call_in_half(torch.bfloat16, method, args, kwargs)
        return regions.call_in_half(None, functools.partial(regions.call_in_bf16, method), (args, kwargs), {})
    whole = kind != "own" or isinstance(module, nn.MultiheadAttention)
    if private_fsdp.is_under_fsdp(module) or (weights is not None and sharding.has_narrow_weights(module, whole)):
        method = functools.partial(sharding.call_with_wide_weights, module, whole, method)
    if kind == "norm":
        return regions.call_norm(method, args, kwargs)
    if kind == "own" and weights is not None:  # its children need an autocast to go back to
        with nullcontext() if torch.compiler.is_compiling() else _explaining_mixed_dtypes(module):
            in_fp32 = functools.partial(regions.call_in_fp32, kind, method)
            result = regions.call_in_half(weights, in_fp32, (args, kwargs), {})
    else:
        result = regions.call_in_fp32(kind, method, args, kwargs)
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and regions.active_autocast():
        derivatives.keep_from_autocast(result)
    return result


@contextmanager
def _explaining_mixed_dtypes(module: nn.Module) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "Half" in str(error) or "BFloat16" in str(error):
            error.add_note(
                f"The own code of {type(module).__name__} is pinned to fp32, and its children's weights are in half "
                "precision. If it reads one of those directly, as a tied head does, pin that child too."
            )
        raise


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_in_mode(self, functools.partial(function, self), *args, **kwargs)

    return wrapper


_WRAPPER_CODE = _wrap(call_in_mode).__code__


def _wrap_for(module: nn.Module, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``method`` so that ``deepcopy`` binds it to the copy. A bound method stays one, for accelerate's sake."""
    if isinstance(method, MethodType) and method.__self__ is module:
        return MethodType(_wrap(method.__func__), module)
    return functools.update_wrapper(functools.partial(call_in_mode, module, method), method, updated=())


def _unwrapped(method: Any) -> Any:
    """Return ``method`` without our wrapper, if that is its outermost."""
    if isinstance(method, MethodType):
        function = _unwrapped(method.__func__)
        return method if function is method.__func__ else MethodType(function, method.__self__)
    if isinstance(method, functools.partial) and method.func is call_in_mode:
        return method.args[1]
    is_ours = isinstance(method, FunctionType) and method.__code__ is _WRAPPER_CODE
    return vars(method)["__wrapped__"] if is_ours else method


def _reach_inside_autocast(module: nn.Module, method: Any, of_class: Any) -> None:
    """accelerate's ``prepare`` decorates ``forward`` with autocast, which would undo a pin that lies around it.

    So the decorator is made to call a wrapper. That stays, and does nothing while the module has no mode.
    """
    bound = False
    while method is not None and method is not of_class and _unwrapped(method) is method:
        if isinstance(method, MethodType):
            bound = method.__self__ is module
            method = method.__func__
            continue
        inner: Any = getattr(method, "__wrapped__", None)
        cells = {}
        for cell in getattr(method, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                cells[id(cell.cell_contents)] = cell
        if id(inner) in cells and any(isinstance(cell.cell_contents, torch.autocast) for cell in cells.values()):
            cells[id(inner)].cell_contents = _wrap(inner) if bound else _wrap_for(module, inner)
        method = inner


@functools.cache
def wrapped_class(plain: Any, mode: PinMode | None) -> type:
    """Return the subclass of ``plain`` whose instances have ``mode``."""
    kind, weights, on_cast = mode or (None, None, None)
    computes = kind != "holder"
    layer = kinds.layer_kind(plain)
    is_pinned = kind in ("own", "all") or (kind == "no_float8" and layer is kinds.FLOAT8_LINEAR)
    of_kind = layer.when_pinned if is_pinned else {}
    methods = {name: of_kind.get(name, getattr(plain, name)) for name in _computing_methods(plain) if computes}

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return *_stored.call_of("blank_module", plain, kind, weights, on_cast is not None), self.__getstate__()

    @functools.wraps(plain.__init__)
    def initialise(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if type(self) is wrapped_class(plain, mode):
            object.__setattr__(self, "__class__", plain)
        plain.__init__(self, *args, **kwargs)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        plain.__setattr__(self, name, value)
        if name in methods:
            set_mode(self, mode_of(self))

    def describe(self: nn.Module) -> str:
        now = mode_of(self)
        head, newline, rest = plain.__repr__(self).partition("\n")
        note = _NOTES.get(now.kind, "") if now else ""
        return f"{head.removesuffix(note)}{note}{newline}{rest}"

    def convert(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        assert on_cast is not None
        return on_cast(self, functools.partial(plain._apply, self), *args, **kwargs)

    # Lightning asks which steps are overridden, so its own stay as they are.
    namespace: dict[str, Any] = dict(of_kind) | {
        name: _wrap(method)
        for name, method in methods.items()
        if not (method.__module__ or "").startswith(("lightning", "pytorch_lightning"))
    }
    namespace |= {"__module__": plain.__module__, "__qualname__": plain.__qualname__, "__doc__": plain.__doc__}
    namespace["__setattr__"] = set_attribute
    # `type(model)(...)` makes a new model, whose layers have no pins. A slice of a Sequential shares the old ones.
    if plain.__init__ is not nn.Sequential.__init__:
        vars(initialise)["__signature__"] = inspect.signature(plain.__init__)  # `load_from_checkpoint` reads it
        namespace["__init__"] = initialise
    if hasattr(plain, "save_pretrained"):
        namespace["save_pretrained"] = saving_pins_too(plain.save_pretrained)
    if computes or plain.__reduce__ is object.__reduce__:  # a traced graph can be pickled only in its own way
        namespace["__reduce_ex__"] = reduce
    namespace |= {"__repr__": describe, "__prepare_scriptable__": _prepare_scriptable}
    if on_cast is not None:
        namespace["_apply"] = convert  # the one method that a parent's `half` or `to` calls on its children
    namespace |= {"_plain_class": plain, "_pin_mode": mode}
    metaclass: Any = type(plain)
    return metaclass(plain.__name__, (plain,), namespace)


def _prepare_scriptable(module: nn.Module) -> nn.Module:
    return for_torchscript(module)


def for_torchscript(module: nn.Module) -> nn.Module:
    """Return what TorchScript should compile in place of ``module``. The launcher replaces this refusal."""
    raise NotImplementedError(
        f"TorchScript cannot compile this {type(module).__name__}: it has pins, from a guard or from keep_in_fp32. "
        "Use torch.export or torch.compile, which keep them, or call remove_pins(model) first."
    )
