"""Run an op in fp32 on a piece of its tensors, so that an audit takes little memory beside a large step's."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.audit import attention
from amp_recipes.numerics import finite, ops
from amp_recipes.precision.pins.regions import new_tensors_in_fp32
from amp_recipes.precision.pins.tf32 import without_tf32
from amp_recipes.tracing.op_axes import Cutter
from amp_recipes.tracing.recomputation import run_wider

_PIECE = 2**13  # elements of a result
_FURTHER_CUTS = 3  # halvings, to reach the part of an input that has an fp32 copy


class Piece(NamedTuple):
    """An op's result and its arguments by name, or parts of them that belong together."""

    result: Tensor
    named: dict[str, Any]


def piece_of(call: ops.Call, result: Tensor, index: int, most: int, has_copy: Callable[[Tensor], bool]) -> Piece | None:
    """Return the whole call if no tensor has over ``most`` elements, or else the last rows in the result's memory.

    The next op's last rows come from those, as a rule, and the last positions of a sequence are the largest.
    Return None if a large op cannot be cut.
    """
    if attention.is_fused(call):
        rows = attention.last_rows(call, most) if index == 0 else None
        return rows and Piece(result[rows.block], rows.named)
    if max(tensor.numel() for tensor in (result, *ops.dense_tensors(call.named.values()))) <= most:
        return Piece(result, call.named)
    cutter = Cutter(call, result, index)
    # An axis that a number gives, such as that of the groups, stays whole.
    numbered = {axis for name, axes in cutter.axes.items() if type(call.named[name]) is int for axis in axes.values()}
    cuts = (cutter.cuttable - numbered) & set(range(result.dim()))
    to_cut = [call.named[name] for name, axes in cutter.axes.items() if cuts.intersection(axes.values())]
    largest = max(tensor.numel() for tensor in (result, *ops.dense_tensors(to_cut)))
    lengths = list(result.shape)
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
    blocks = [tuple(slice(-length, None) for length in each) for each in candidates or [lengths]]
    pieces = [Piece(result[block], cutter.cut(call.named, dict(enumerate(block)))) for block in blocks]
    return max(pieces, key=lambda piece: sum(map(has_copy, ops.dense_tensors(piece.named.values()))))


def in_fp32(call: ops.Call, piece: Piece, index: int, true_values: Callable[[Tensor], Tensor]) -> Piece | None:
    """Return ``piece`` of the call's ``index``-th result, computed in fp32. None for want of memory or of a kernel."""
    keeps_statistics = "norm" in call.name  # which it writes to without declaring it

    def widen(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.float32 if isinstance(value, torch.dtype) and value in finite.HALF_DTYPES else value
        if not finite.is_dense(value):
            raise TypeError
        return true_values(value).clone() if keeps_statistics and value.dim() == 1 else true_values(value)

    try:
        wide = ops.map_arguments(widen, piece.named)
        multiplies = ops.is_product(call.name) or ops.is_attention(call.name)
        true_products = without_tf32(piece.result.device.type) if multiplies else nullcontext()
        with true_products, new_tensors_in_fp32():  # the latter for whole numbers that are divided
            return Piece(attention.by_formula(wide) if attention.is_fused(call) else run_wider(call, wide)[index], wide)
    except Exception:
        return None
