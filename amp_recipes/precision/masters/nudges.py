"""Follow in fp32 what a rule of the user's does to a half-precision tensor, as in ``average.lerp_(weight, 0.001)``.

The tensor keeps its dtype, and so does every result, so all code that ran before still runs. Only its class changes.
Its arithmetic is then done a second time in fp32. A result carries that exact value along, in case it is written back.
"""

import copy
import sys
import traceback
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.weak import WeakIdKeyDictionary

from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.precision.masters.masters import Masters, Slot
from amp_recipes.torch_hooks import private_ops, private_tensors

_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "neg", "lerp", "addcmul", "addcdiv", "clamp", "where"})
_BY_INDEX = frozenset({"index_add", "scatter_add", "getitem", "setitem"})
_CASTS = frozenset({"float", "half", "bfloat16", "to", "type", "type_as"})
_FOLLOWED = _ARITHMETIC | _BY_INDEX | _CASTS | {"copy"}
_LARGEST_INDEXED = 2**16  # elements; a larger tensor that is read by index is a cache or a table

_values = WeakIdKeyDictionary()  # by tensor; its aliases, such as `.data`, share the entry
_counters = WeakIdKeyDictionary()  # likewise: two empty tensors, which count its own writes and those through `.data`


class Exact:
    """The fp32 value of one tensor, until it is written to in a way that is not followed.

    Attributes:
        cures: Whether the tensor is given this value, rounded. Otherwise it has what it would have without the guard.
    """

    def __init__(self, *, cures: bool) -> None:
        self.cures = cures
        self._value: Tensor | None = None
        self._stamp = 0

    def is_known(self, tensor: Tensor) -> bool:
        return self._value is not None and self._stamp == write_count(tensor)

    def read(self, tensor: Tensor) -> Tensor:
        """A new fp32 tensor."""
        if self._value is None or not self.is_known(tensor):
            return tensor.detach().to(torch.float32, copy=True)
        if self.cures:  # under inference_mode no write is counted
            return torch.where(self._value.to(tensor.dtype) == tensor, self._value, tensor.detach())
        return self._value.clone()

    def write(self, tensor: Tensor, value: Tensor) -> None:
        self._value = value
        self._stamp = write_count(tensor)


class Kept(Exact):
    """One that is kept with the masters, and so is saved and restored with them."""

    def __init__(self, masters: Masters, tensor: Tensor, slot: Slot) -> None:
        super().__init__(cures=True)
        self._masters = masters
        self._tensor = tensor
        self._slot = slot

    def read(self, tensor: Tensor) -> Tensor:
        value = self._masters.value(self._tensor, self._slot)
        return value if self._tensor.dtype in HALF_DTYPES else value.clone()  # a pin has widened it

    def write(self, tensor: Tensor, value: Tensor) -> None:
        self._masters.nudge(self._tensor, value, self._slot)


class _Disguised(Tensor):
    """Is saved, copied and printed as the ordinary tensor that it is to the user."""

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def __format__(self, spec: str) -> str:
        return format(self._ordinary(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._ordinary(), memo)

    def _ordinary(self) -> Tensor:
        with private_tensors.without_subclass_overrides():
            plain = Tensor.detach(self)
        ordinary = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        vars(ordinary).update(vars(self))
        return ordinary


class _Counted(_Disguised):
    __torch_function__ = nn.Parameter.__torch_function__  # which switches it off

    @property
    def data(self) -> Tensor:
        return _counted_data(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        private_tensors.DATA.__set__(self, new)

    def detach(self) -> Tensor:
        return _fit_for_parameter(super().detach(), self)


class _Followed(_Disguised):
    """It overrides none of the methods that compute, since compiled code could not call those."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private_tensors.without_subclass_overrides():
            if torch.compiler.is_compiling() or private_tensors.inside_function_transform():
                return function(*args, **(kwargs or {}))
            return _call(function, args, kwargs or {})


class _CountedParameter(_Counted, nn.Parameter):
    pass


class _FollowedParameter(_Followed, nn.Parameter):
    pass


def can_follow(tensor: object) -> bool:
    """Another library's subclass has behaviour of its own."""
    return type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, _Disguised)


def count_writes(tensor: Tensor) -> None:
    """Have a write through ``.data`` show in :func:`write_count`. Values cannot show one that is rounded away."""
    _set_class(tensor, _Counted, _CountedParameter)


def write_count(tensor: Tensor) -> int:
    """Return a number that changes with each write."""
    if tensor not in _counters:
        return private_tensors.write_count([tensor])
    return tensor.data_ptr() + private_tensors.write_count(_counters[tensor])


def follow(tensor: Tensor, exact: Exact) -> None:
    """Keep ``exact`` up to date with ``tensor``."""
    _set_class(tensor, _Followed, _FollowedParameter)
    _values[tensor] = exact


def exact_of(tensor: Tensor) -> Exact | None:
    return _values.get(tensor)


def pause(tensor: Tensor) -> None:
    """Give it its ordinary class, but keep its count of writes."""
    _set_class(tensor, Tensor, nn.Parameter)


def release(tensor: Tensor) -> None:
    """Make it an ordinary tensor again."""
    pause(tensor)
    _values.pop(tensor, None)
    _counters.pop(tensor, None)


def _set_class(tensor: Tensor, plain: type, parameter: type) -> None:
    tensor.__class__ = parameter if isinstance(tensor, nn.Parameter) else plain


def _counted_data(tensor: Tensor) -> Tensor:
    """Return ``tensor.data``, with one count of writes for all such aliases. Each would have a count of its own.

    It cannot be the tensor's own count, since a backward pass refuses a saved tensor if that has changed.
    """
    data = private_tensors.uncounted(tensor)
    if data.is_inference() or private_tensors.inside_function_transform():
        return data
    with private_ops.without_modes(), torch.inference_mode(False):
        if tensor not in _counters:
            own = Tensor.detach(tensor)
            own.data = data.new_empty(0)  # new memory leaves a tensor its count
            _counters[tensor] = own, own.data
        alias = _counters[tensor][1].detach()
        alias.data = data
    return alias


def _fit_for_parameter(detached: Tensor, tensor: Tensor) -> Tensor:
    """``nn.Parameter(tensor)`` raises unless ``detach`` keeps the class. Other callers get no parameter from it."""
    callers = islice(traceback.walk_stack(sys._getframe(1)), 4)
    if any(frame.f_code is nn.Parameter.__new__.__code__ for frame, _ in callers):
        detached.__class__ = type(tensor)
    return detached


def _followed_like(alias: Tensor, tensor: Tensor) -> Tensor:
    if tensor in _values:
        follow(alias, _values[tensor])
    if tensor in _counters:
        _counters[alias] = _counters[tensor]
    return alias


def _set_data(tensor: Tensor, new: Tensor) -> None:
    tensor.data = new
    if tensor in _values and new in _values and _values[tensor] is not _values[new]:
        _values[tensor].write(tensor, _values[new].read(new))


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    full_name = getattr(function, "__name__", "")
    name = full_name.removeprefix("_foreach_").strip("_")
    if function is F.batch_norm and kwargs["training"] and all(map(exact_of, args[1:3])):
        return _batch_norm(*args, **kwargs)
    if function == private_tensors.DATA.__get__:
        return _followed_like(_counted_data(args[0]), args[0])
    if function == private_tensors.DATA.__set__:
        return _set_data(*args)
    if full_name == "detach" and args:
        return _fit_for_parameter(_followed_like(function(*args), args[0]), args[0])
    if not args or name not in _FOLLOWED or (name.endswith("item") and args[0].numel() > _LARGEST_INDEXED):
        return function(*args, **kwargs)
    in_place = name == "setitem" or (full_name.endswith("_") and not full_name.endswith("__"))
    if not full_name.startswith("_foreach_"):
        return _twice(function, name, args, kwargs, target=args[0] if in_place else kwargs.get("out"))

    by_tensor = [each for each in kwargs.values() if isinstance(each, list | tuple)]
    if by_tensor or any(isinstance(each, Tensor) and each.dim() for each in (*args, *kwargs.values())):
        return function(*args, **kwargs)  # it has a factor for each tensor, in a form that is not cut up below

    def on_one(*row: Any, **options: Any) -> Tensor:
        listed = ([item] if isinstance(arg, list | tuple) else item for arg, item in zip(args, row, strict=True))
        return function(*listed, **options)[0]

    # One tensor at a time, or all of them would be in fp32 at once.
    rows = zip(*(arg if isinstance(arg, list | tuple) else [arg] * len(args[0]) for arg in args), strict=True)
    return tuple(_twice(on_one, name, row, kwargs, target=row[0] if in_place else None) for row in rows)


def _twice(function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], *, target: Tensor | None) -> Any:
    """Call ``function`` in fp32 and as it was called. It writes to ``target``, or else returns a new tensor."""
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        return function(*args, **kwargs)
    if target is None:
        return _carrying(function, name, args, kwargs, [each for each in operands if each in _values])
    is_plain_copy = name == "copy" and all(each.dtype in HALF_DTYPES and each not in _values for each in operands[1:])
    if is_plain_copy or (exact := exact_of(target)) is None:
        return function(*args, **kwargs)
    value = exact.read(target)
    _in_fp32(function, args, kwargs, lambda each: value if each is target else _widened(each))
    result = function(*args, **kwargs)
    if exact.cures:
        target.copy_(value)
    exact.write(target, value)
    return result


def _carrying(
    function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], followed: list[Tensor]
) -> Any:
    result = function(*args, **kwargs)
    is_new = type(result) is Tensor and result.dtype in (*HALF_DTYPES, torch.float32)
    # A larger result is an activation. A cast takes only its dtype from a second tensor.
    if (
        not (is_new and followed)
        or result.numel() > followed[0].numel()
        or (name in _CASTS and followed[0] is not args[0])
    ):
        return result
    value = _widened(args[0]).to(result.device) if name in _CASTS else _in_fp32(function, args, kwargs, _widened)
    exact = Exact(cures=all(_values[each].cures for each in followed))
    if exact.cures and name != "getitem":  # that may be a view
        result.copy_(value)
    exact.write(result, value)
    follow(result, exact)
    return result


def _batch_norm(inputs: Tensor, mean: Tensor, variance: Tensor, **options: Any) -> Tensor:
    """Its kernel nudges the running statistics."""
    running = [(tensor, _widened(tensor)) for tensor in (variance, mean)]
    result = F.batch_norm(inputs, mean, variance, **options)
    measured = torch.var_mean(inputs.detach().float(), [0, *range(2, inputs.dim())])
    for (tensor, value), statistic in zip(running, measured, strict=True):
        value.lerp_(statistic, options["momentum"])
        if _values[tensor].cures:
            private_tensors.uncounted(tensor).copy_(value)  # the backward pass would refuse a counted write
        _values[tensor].write(tensor, value)
    return result


def _in_fp32(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], widen: Callable[[Any], Any]) -> Any:
    return function(*map(widen, args), **{key: widen(each) for key, each in kwargs.items()})


def _widened(operand: Any) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    if operand in _values:
        return _values[operand].read(operand)
    return operand.float() if operand.dtype in HALF_DTYPES else operand
