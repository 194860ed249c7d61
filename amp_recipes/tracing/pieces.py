"""Run an op in fp32 on a piece of its tensors, so that an audit takes little memory beside a large step's."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops
from amp_recipes.numerics.ops import Call
from amp_recipes.precision.pins.regions import new_tensors_in_fp32
from amp_recipes.precision.pins.tf32 import without_tf32
from amp_recipes.tracing.op_axes import SUMMED, axes_of
from amp_recipes.tracing.recomputation import without_tuning

_PIECE = 2**13  # elements of a result
_FURTHER_CUTS = 3  # halvings, to reach the part of an input that has a shadow

Axes = dict[int, int]  # for a dimension of an argument, that of the result along which it runs


class Piece(NamedTuple):
    """Views of an op's result and of its arguments, by name, that belong together."""

    result: Tensor
    named: dict[str, Any]


def piece_of(call: Call, result: Tensor, most: int, has_shadow: Callable[[Tensor], bool]) -> Piece | None:
    """All of it, if no tensor has over ``most`` elements. Otherwise the rows that lie last in the result's memory.

    The next op's last rows come from those, as a rule, and the last positions of a sequence are the largest.
    None if a large op cannot be cut.
    """
    tensors = list(ops.dense_tensors(call.named.values()))
    if max(tensor.numel() for tensor in (result, *tensors)) <= most:
        return Piece(result, call.named)
    axes = _axes(call, result)
    lengths = list(result.shape)
    cuts = {axis for found in axes.values() for axis in found.values()}
    largest = max([result.numel(), *(t.numel() for t in tensors if axes.get(id(t)))])
    candidates: list[list[int]] = []
    for dim in sorted((dim for dim in range(result.dim()) if lengths[dim] > 1), key=result.stride, reverse=True):
        while dim in cuts and lengths[dim] > 1 and len(candidates) <= _FURTHER_CUTS:
            lengths[dim] //= 2
            if largest * math.prod(lengths) <= _PIECE * result.numel():
                candidates.append(list(lengths))
        if lengths[dim] > 1:
            break
    if not candidates and (lengths == list(result.shape) or math.prod(lengths) > most):
        return None
    pieces = [_cut(call, result, axes, each) for each in candidates or [lengths]]
    return max(pieces, key=lambda piece: sum(map(has_shadow, ops.dense_tensors(piece.named.values()))))


def run_in_fp32(call: Call, named: dict[str, Any], true_values: Callable[[Tensor], Tensor]) -> Call | None:
    """The call on ``named``, with what it returned. None for want of memory, or of a kernel."""
    keeps_statistics = "norm" in call.name  # which it writes to without declaring it

    def widen(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.float32 if isinstance(value, torch.dtype) and value in finite.HALF_DTYPES else value
        if not finite.is_dense(value):
            raise TypeError
        return true_values(value).clone() if keeps_statistics and value.dim() == 1 else true_values(value)

    try:
        wide = _mapped(named, widen)
        if "half_to_float" in wide:
            wide["half_to_float"] = False
        again = Call(call.op, list(wide.values())[: len(call.args)], {name: wide[name] for name in call.kwargs})
        true_products = without_tf32(again.args[0].device.type) if ops.is_product(call.name) else nullcontext()
        with true_products, without_tuning(), new_tensors_in_fp32():  # the last for whole numbers that are divided
            again.returned = call.run(wide)
    except Exception:
        return None
    return again


def _axes(call: Call, result: Tensor) -> dict[int, Axes]:
    """By the ``id`` of each tensor that can be cut."""
    named = call.named
    if call.name == "cat":
        others = {dim: dim for dim in range(result.dim()) if dim != named.get("dim", 0) % result.dim()}
        return {id(tensor): others for tensor in named["tensors"] if tensor.dim() == result.dim()}
    try:
        rules = axes_of(call, result, 0)
    except (KeyError, ValueError):  # an overload with other arguments than its namesakes
        return {}
    # An axis that a number gives, such as that of the groups, stays whole.
    numbered = (found for name, found in rules.items() if type(named.get(name)) is int)
    whole = {SUMMED, *(axis for found in numbered for axis in found.values())}
    axes: dict[int, Axes] = {}
    for name, found in rules.items():
        if isinstance(tensor := named.get(name), Tensor):
            shared = {d: a for d, a in found.items() if a not in whole and d < tensor.dim() and 0 <= a < result.dim()}
            shared = {dim: axis for dim, axis in shared.items() if tensor.shape[dim] == result.shape[axis]}
            if axes.setdefault(id(tensor), shared) != shared:  # as in x @ x
                return {}
    return axes


def _cut(call: Call, result: Tensor, axes: dict[int, Axes], lengths: list[int]) -> Piece:
    def last_rows(value: Any, found: Axes) -> Any:
        for dim, axis in found.items():
            value = value.narrow(dim, value.shape[dim] - lengths[axis], lengths[axis])
        return value

    named = _mapped(call.named, lambda value: last_rows(value, axes.get(id(value), {})))
    return Piece(last_rows(result, {dim: dim for dim in range(result.dim())}), named)


def _mapped(named: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """Not recursive: a closure that calls itself would keep the step's tensors until Python's collector runs."""
    return {
        name: type(value)(map(function, value)) if isinstance(value, list | tuple) else function(value)
        for name, value in named.items()
    }
