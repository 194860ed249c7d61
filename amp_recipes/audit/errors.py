"""How far a result is from the one that fp32 gives, as a share from 0 to 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_recipes.numerics.ops import dense_tensors
from amp_recipes.numerics.slicing import sample

SELECTING = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort"})
_FEWEST_WRONG = 4  # of a handful of decisions, one or two may flip by chance
_NEAR_TIES = 0.25  # the share of a mask's rarer value that may flip; values crowd round a threshold early in training
_HEAD_OF_SORT = 16  # a sort is judged by this part of its ranks, the first


def relative_error(result: Tensor, true: Tensor) -> float:
    """Return the norm of the difference over the larger norm, from a sample without non-finite values and masks."""
    ours = sample(result).double().numpy()
    theirs = sample(true).double().numpy()
    ordinary = np.maximum(np.abs(ours), np.abs(theirs)) < min(torch.finfo(result.dtype).max / 2, 1e30)
    if not ordinary.all():
        ours = ours[ordinary]
        theirs = theirs[ordinary]
    size = max(ours.dot(ours), theirs.dot(theirs))
    difference = ours - theirs
    return min(float(difference.dot(difference) / size) ** 0.5, 1.0) if size > 0 else 0.0


def wrong_choices(op: str, arguments: Mapping[str, Any], chosen: Tensor) -> float:
    """Return the share of the indices ``chosen`` that are no near tie: k of them are not among the true best 2k.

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
    return wrong / chosen.numel() if wrong >= _FEWEST_WRONG else 0.0


def wrong_entries(result: Tensor, true: Tensor, arguments: Mapping[str, Any]) -> float:
    """Return the wrong share of a mask, or of numbers that were made whole. ``arguments`` are the op's, in fp32."""
    if result.shape != true.shape:  # as from nonzero or unique
        wrong = abs(result.numel() - true.numel())
        total = max(result.numel(), true.numel())
    else:
        wrong = int((result != true).sum())
        total = true.numel()
        if wrong and all(bool((part == part.round()).all()) for part in map(sample, dense_tensors(arguments.values()))):
            return 1.0  # positions, labels and counts have no near ties
        if true.dtype == torch.bool:
            total = min(int(true.sum()), int((~true).sum()))
    return _share(wrong, total)


def wrong_survivors(kept: Tensor, true: Tensor) -> float:
    """Return the wrong share of what NMS kept. The order does not count: one near tie shifts all later places."""
    ours = set(kept.tolist())
    theirs = set(true.tolist())
    return _share(max(len(ours - theirs), len(theirs - ours)), max(len(ours), len(theirs)))


def _share(wrong: int, total: int) -> float:
    return min(wrong / max(total, 1), 1.0) if wrong >= max(_FEWEST_WRONG, _NEAR_TIES * total) else 0.0
