"""Which part of its arguments an op needs for a part of its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.ops import Call

SUMMED = -1  # the result is the sum of the results for the parts along this axis

# For each argument by name, the dimension of the result that each of its dimensions runs along, or SUMMED.
# Dimensions that are not listed are needed whole. An integer argument is the length of its axis, given under 0.
Axes = dict[str, dict[int, int]]

_ELEMENTWISE = frozenset({"_to_copy", "to", "copy", "masked_fill", "where", "native_dropout_backward"})
_ALONG_ONE = frozenset({"softmax", "log_softmax", "softmax_backward_data", "log_softmax_backward_data", "cumsum"})
_ALONG_ONE |= {"topk", "sort", "argsort"}
_REDUCING = frozenset({"sum", "mean", "prod", "var", "std", "norm", "linalg_vector_norm", "logsumexp"})
_REDUCING |= {"max", "min", "amax", "amin", "argmax", "argmin"}


def axes_of(call: Call, result: Tensor, index: int) -> Axes:
    """The axes along which ``result``, the op's ``index``-th, can be cut. Empty for an op that is not known here."""
    name = call.name.rstrip("_")
    tensors = {key: value for key, value in call.named.items() if isinstance(value, Tensor)}
    if name in _RULES:
        return _RULES[name](call.named, result, index)
    if name in _ELEMENTWISE or torch.Tag.pointwise in getattr(call.op, "tags", ()):
        return {key: _broadcast(tensor, result) for key, tensor in tensors.items()}
    if name.lstrip("_") in _ALONG_ONE and result.dim():
        others = {dim: dim for dim in range(result.dim()) if dim != call.named.get("dim", -1) % result.dim()}
        return dict.fromkeys(tensors, others)
    if name in _REDUCING and call.named["self"].dim():
        return {"self": _reduction(call.named, adds_up=name == "sum")}
    if "batch_norm" in name and "input" in tensors:
        channels = int(result.dim() > 1)
        return {key: {int(tensor.dim() > 1): channels} for key, tensor in tensors.items()}
    if "scaled_dot_product" in name and tensors["query"].dim() == tensors["key"].dim() == 4 and result.dim() > 2:
        apart = (0, 1) if tensors["query"].shape[1] == tensors["key"].shape[1] else (0,)
        return {key: {dim: dim for dim in apart} for key, tensor in tensors.items() if tensor.dim() > 2} | {
            key: {dim: axis for dim, axis in _broadcast(tensor, result).items() if axis in apart}
            for key, tensor in tensors.items()
            if key.startswith("attn_")
        }
    return {}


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
