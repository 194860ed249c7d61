"""Which part of its arguments an op needs for a part of its result."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import Call, map_arguments

SUMMED = -1  # the result is the sum of the results for the parts along this axis

# For each argument by name, the dimension of the result that each of its dimensions runs along, or SUMMED.
# Dimensions that are not listed are needed whole. An integer argument is the length of its axis, given under 0.
Axes = dict[str, dict[int, int]]

_ELEMENTWISE = frozenset({"_to_copy", "to", "copy", "masked_fill", "where", "native_dropout_backward"})
_ALONG_ONE = frozenset({"softmax", "log_softmax", "softmax_backward_data", "log_softmax_backward_data", "cumsum"})
_ALONG_ONE |= {"topk", "sort", "argsort"}
_REDUCING = frozenset({"sum", "mean", "prod", "var", "std", "norm", "linalg_vector_norm", "logsumexp"})
_REDUCING |= {"max", "min", "amax", "amin", "argmax", "argmin"}


class Cutter:
    """Cuts the arguments of a call to fit a part of ``result``, the op's ``index``-th. An unknown op has no axes.

    Attributes:
        axes: Those of the op, less any along which an argument is broadcast.
        sizes: The length of each axis.
    """

    def __init__(self, call: Call, result: Tensor, index: int = 0) -> None:
        self.axes: Axes = {}
        self.sizes = dict(enumerate(result.shape))
        if not call.is_aten or not all(finite.is_dense(v) for v in call.named.values() if isinstance(v, Tensor)):
            return
        try:
            rules = _axes_of(call, result, index)
        except (KeyError, ValueError):  # an overload with other arguments than its namesakes
            return
        for name, axes in rules.items():
            value = call.named.get(name)
            if isinstance(value, list | tuple):
                self.axes[name] = axes
            elif value is not None:
                shape = value.shape if isinstance(value, Tensor) else (value,)
                sizes = [(dim, axis, shape[dim]) for dim, axis in axes.items() if dim < len(shape)]
                self.axes[name] = {dim: axis for dim, axis, size in sizes if self.sizes.setdefault(axis, size) == size}

    @property
    def cuttable(self) -> set[int]:
        return {axis for axes in self.axes.values() for axis in axes.values()}

    def cut(self, named: Mapping[str, Any], spans: Mapping[int, slice]) -> dict[str, Any]:
        """Return views of the arguments that cover ``spans``, which are given by axis."""
        parts = dict(named)
        for name, axes in self.axes.items():
            if by_dim := {dim: spans[axis] for dim, axis in axes.items() if axis in spans}:
                parts[name] = map_arguments(partial(_part, by_dim), named[name])
        return parts


def _part(spans: Mapping[int, slice], value: Any) -> Any:
    if isinstance(value, Tensor):
        return value[tuple(spans.get(dim, slice(None)) for dim in range(value.dim()))]
    return len(range(value)[spans[0]])


def _axes_of(call: Call, result: Tensor, index: int) -> Axes:
    name = call.name.rstrip("_")
    tensors = {key: value for key, value in call.named.items() if isinstance(value, Tensor)}
    if name in _RULES:
        return _RULES[name](call.named, result, index)
    if name in _ELEMENTWISE or torch.Tag.pointwise in getattr(call.op, "tags", ()):
        return {key: _broadcast(tensor, result) for key, tensor in tensors.items()}
    if name.lstrip("_") in _ALONG_ONE:
        return dict.fromkeys(tensors, _all_but(call.named.get("dim", -1), result))
    if call.name == "cat":
        return {"tensors": _all_but(call.named.get("dim", 0), result)}
    if name in _REDUCING and call.named["self"].dim():
        return {"self": _reduction(call.named, adds_up=name == "sum")}
    if "batch_norm" in name and "input" in tensors:
        channels = int(result.dim() > 1)
        return {key: {int(tensor.dim() > 1): channels} for key, tensor in tensors.items()}
    if "scaled_dot_product" in name and tensors["query"].dim() == tensors["key"].dim() == 4 and result.dim() > 2:
        apart = (0, 1) if tensors["query"].shape[1] == tensors["key"].shape[1] else (0,)
        axes = {key: {dim: dim for dim in apart} for key, tensor in tensors.items() if tensor.dim() > 2}
        for key, tensor in tensors.items():
            if key.startswith("attn_"):
                axes[key] = {dim: axis for dim, axis in _broadcast(tensor, result).items() if axis in apart}
        return axes
    return {}


def _all_but(whole: int, result: Tensor) -> dict[int, int]:
    return {dim: dim for dim in range(result.dim()) if dim != whole % result.dim()}


def _broadcast(tensor: Tensor, result: Tensor) -> dict[int, int]:
    return {dim: dim + result.dim() - tensor.dim() for dim in range(tensor.dim())}


def _reduction(named: Mapping[str, Any], *, adds_up: bool) -> dict[int, int]:
    tensor = named["self"]
    given = named.get("dim")
    reduced = {dim % tensor.dim() for dim in ([given] if isinstance(given, int) else given or range(tensor.dim()))}
    kept = [dim for dim in range(tensor.dim()) if dim not in reduced]
    axes = {dim: dim if named.get("keepdim") else axis for axis, dim in enumerate(kept)}
    return axes | {max(reduced, key=tensor.size): SUMMED} if adds_up else axes


def _product(named: Mapping[str, Any], result: Tensor, index: int) -> Axes:
    *added, (left, first), (right, second) = ((k, v) for k, v in named.items() if isinstance(v, Tensor) and k != "out")
    if min(first.dim(), second.dim()) < 2:
        return {}
    return {
        **{key: _broadcast(tensor, result) for key, tensor in added},
        left: _broadcast(first, result) | {first.dim() - 1: SUMMED},
        right: _broadcast(second, result) | {second.dim() - 2: SUMMED},
    }


def _linear(named: Mapping[str, Any], result: Tensor, index: int) -> Axes:
    last = result.dim() - 1
    axes = {"input": _broadcast(result, result) | {last: SUMMED}, "weight": {0: last, 1: SUMMED}, "bias": {0: last}}
    return axes if named["weight"].dim() == 2 else {}


def _convolution(named: Mapping[str, Any], result: Tensor, index: int) -> Axes:
    weight = named["weight"]
    groups = named.get("groups", 1)
    if weight.dim() != result.dim():
        return {}
    if groups == 1:
        channels = {0: SUMMED, 1: 1} if named.get("transposed") else {0: 1, 1: SUMMED}
        return {"input": {0: 0, 1: SUMMED}, "weight": channels, "bias": {0: 1}}
    if weight.shape[:2] == (groups, 1):
        return {"input": {0: 0, 1: 1}, "weight": {0: 1}, "bias": {0: 1}, "groups": {0: 1}}
    return {"input": {0: 0}}


def _convolution_backward(named: Mapping[str, Any], result: Tensor, index: int) -> Axes:
    """The results are the gradients of the input, the weight and the bias."""
    samples = SUMMED if index else 0
    if named["groups"] == 1 and index < 2:
        outgoing, incoming = ((1, 0) if named["transposed"] else (0, 1)) if index else (SUMMED, 1)
        weight = {0: incoming, 1: outgoing} if named["transposed"] else {0: outgoing, 1: incoming}
        return {"grad_output": {0: samples, 1: outgoing}, "input": {0: samples, 1: incoming}, "weight": weight}
    if named["weight"].shape[:2] == (named["groups"], 1) and index < 2:
        both = {0: samples, 1: 1 - index}
        return {"grad_output": both, "input": both, "weight": {0: 1 - index}, "groups": {0: 1 - index}}
    return {"grad_output": {0: samples}, "input": {0: samples}}


def _layer_norm(named: Mapping[str, Any], result: Tensor, index: int) -> Axes:
    rows = range(named["input"].dim() - len(named["normalized_shape"]))
    of_weights = "grad_out" in named and index > 0 and len(rows) > 0
    axes = {max(rows, key=named["input"].size): SUMMED} if of_weights else {dim: dim for dim in rows}
    return dict.fromkeys(("input", "grad_out", "mean", "rstd"), axes)


def _group_norm(named: Mapping[str, Any], result: Tensor, index: int) -> Axes:
    of_weights = "grad_out" in named and index > 0
    return {key: {0: SUMMED if of_weights else 0} for key in ("input", "grad_out", "mean", "rstd", "N")}


_RULES: dict[str, Callable[[Mapping[str, Any], Tensor, int], Axes]] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "matmul"), _product),
    "linear": _linear,
    **dict.fromkeys(("convolution", "conv1d", "conv2d", "conv3d"), _convolution),
    "convolution_backward": _convolution_backward,
    **dict.fromkeys(("layer_norm", "native_layer_norm", "native_layer_norm_backward"), _layer_norm),
    **dict.fromkeys(("group_norm", "native_group_norm", "native_group_norm_backward"), _group_norm),
}
