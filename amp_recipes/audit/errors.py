"""How far a result is from the one that fp32 gives, as a share from 0 to 1."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amp_recipes.numerics.ops import dense_tensors
from amp_recipes.numerics.slicing import sample

SELECTING = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort"})
_STEPWISE = frozenset({"round", "floor", "ceil", "trunc", "fix", "floor_divide", "sign", "sgn", "heaviside"})
_PERIODS = {"frac": 1.0, "angle": 2 * math.pi, "atan2": 2 * math.pi}
_FEWEST_WRONG = 4  # of a handful of decisions, one or two may flip by chance
_NEAR_TIES = 0.25  # the share of a mask's rarer value that may flip; values crowd round a threshold early in training
_HEAD_OF_SORT = 16  # a sort is judged by this part of its ranks, the first


class Wrong(NamedTuple):
    """How wrong an op's indices or flags are."""

    error: float  # from 0, if only near ties differ, to 1
    share: float  # of all of them


def relative_error(result: Tensor, true: Tensor, dtype: torch.dtype | None = None) -> float:
    """Return the norm of the difference over the larger norm, from a sample without non-finite values and masks.

    Args:
        dtype: The one whose limit the masks are made of, unless that is the dtype of ``result``.
    """
    ours = sample(result).double().numpy()
    theirs = sample(true).double().numpy()
    ordinary = np.maximum(np.abs(ours), np.abs(theirs)) < min(torch.finfo(dtype or result.dtype).max / 2, 1e30)
    if not ordinary.all():
        ours = ours[ordinary]
        theirs = theirs[ordinary]
    size = max(ours.dot(ours), theirs.dot(theirs))
    difference = ours - theirs
    return min(float(difference.dot(difference) / size) ** 0.5, 1.0) if size > 0 else 0.0


def wrong_choices(op: str, arguments: Mapping[str, Any], chosen: Tensor) -> Wrong:
    """Count the indices ``chosen`` that are no near tie: k of them are not among the true best 2k.

    Args:
        arguments: Those of one of the ``SELECTING`` ops, in fp32.
    """
    scores = arguments["self"]
    dim = arguments.get("dim", None if op.endswith(("max", "min")) else -1)
    if dim is None or scores.dim() == 0:
        scores = scores.reshape(-1)
        chosen = chosen.reshape(-1)
        dim = 0
    if chosen.dim() < scores.dim():
        chosen = chosen.unsqueeze(dim)
    count = scores.shape[dim]
    largest = arguments.get("largest", not op.endswith("min"))
    if op.endswith("sort"):
        chosen = chosen.narrow(dim, 0, -(-count // _HEAD_OF_SORT))
        largest = arguments.get("descending", False)
    bar = scores.topk(min(2 * chosen.shape[dim], count), dim, largest).values.narrow(dim, -1, 1)
    got = scores.gather(dim, chosen)
    wrong = int((got < bar if largest else got > bar).sum())
    share = wrong / chosen.numel()
    return Wrong(share if wrong >= _FEWEST_WRONG else 0.0, share)


def wrong_entries(result: Tensor, true: Tensor, arguments: Mapping[str, Any]) -> Wrong:
    """Count the wrong entries of a mask, or of numbers that were made whole. ``arguments`` are the op's, in fp32."""
    if result.shape != true.shape:  # as from nonzero or unique
        return _beyond_near_ties(abs(result.numel() - true.numel()), max(result.numel(), true.numel()))
    wrong = int((result != true).sum())
    if wrong and all(bool((part == part.round()).all()) for part in map(sample, dense_tensors(arguments.values()))):
        return Wrong(1.0, wrong / true.numel())  # positions, labels and counts have no near ties
    counted = min(int(true.sum()), int((~true).sum())) if wrong and true.dtype == torch.bool else true.numel()
    return Wrong(_beyond_near_ties(wrong, counted).error, wrong / true.numel())


def wrong_survivors(kept: Tensor, true: Tensor) -> Wrong:
    """Count the wrong boxes that NMS kept. The order does not count: one near tie shifts all later places."""
    ours = set(kept.tolist())
    theirs = set(true.tolist())
    return _beyond_near_ties(max(len(ours - theirs), len(theirs - ours)), max(len(ours), len(theirs)))


def _beyond_near_ties(wrong: int, total: int) -> Wrong:
    share = min(wrong / max(total, 1), 1.0)
    return Wrong(share if wrong >= _FEWEST_WRONG and share >= _NEAR_TIES else 0.0, share)


def granting_near_ties(op: str, arguments: Mapping[str, Any], result: Tensor, true: Tensor) -> Tensor:
    """Return ``true``, on the side of each jump that ``result`` is on, if ``op`` is ``round`` or one of its kin.

    An input next to a jump may fall on either side, and neither is wrong.
    """
    op = op.rstrip("_")
    quantises = "fake_quant" in op
    if quantises or op in _STEPWISE or arguments.get("rounding_mode"):
        is_wrong = wrong_entries(result, true.to(result.dtype) if quantises else true, arguments).error > 0
        return true if is_wrong else result.to(true.dtype)
    period = arguments["other"] if op in ("remainder", "fmod") else _PERIODS.get(op)
    return true if period is None else true + period * ((result - true) / period).round()
