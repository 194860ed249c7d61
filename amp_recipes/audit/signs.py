"""Cheap signs of a fault that leaves every value finite. A hidden overflow cuts off the gradient behind it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.slicing import sample
from amp_recipes.torch_hooks import private_tensors

_LOOK_EVERY = 15  # backward passes; odd, since two optimizers may take turns
_FALL = 100
_LONGEST_REST = 4096  # backward passes


class FallingGradients:
    """Notices a gradient that has fallen to zero, or a hundredfold, with no read from the device of its own.

    The norm of all gradients is followed at every backward pass, and that of each matrix now and then. Healthy ones
    fall too, as an idle expert's does, so after each sign the watch rests for twice as long.

    For each backward pass: sum each group of :meth:`probes` over the ranks, and give the sums to :meth:`judge`.
    """

    def __init__(self) -> None:
        self._until_look = 0
        self._rest = _LOOK_EVERY
        self._resting = False
        self._norm = 0.0
        self._sizes: dict[int, tuple[Tensor, float]] = {}  # by the weight's id: a norm on the device, and its scale
        self._new_sizes: dict[int, tuple[Tensor, float]] = {}

    def probes(self, weights: Sequence[Tensor], scale: float) -> tuple[Sequence[Tensor], ...]:
        """Return no group as a rule, or else one whose sum counts the matrices with a fallen gradient."""
        if self._until_look > 0:
            return ()
        self._new_sizes = {key: (size, scale) for key, size in _gradient_sizes(weights).items()}
        groups: dict[tuple[torch.device, float], list[tuple[Tensor, Tensor]]] = {}
        for key, (size, _) in self._new_sizes.items():
            if key in self._sizes:
                old_size, old_scale = self._sizes[key]
                groups.setdefault((size.device, old_scale), []).append((size, old_size))
        counts = []
        for (_, old_scale), pairs in groups.items():
            now, before = map(torch.stack, zip(*pairs, strict=True))
            counts.append((now * (_FALL * old_scale / scale) < before).sum(dtype=torch.float32))
        return (counts,)

    def judge(self, norm: float, fallen: float | None = None) -> bool:
        """Return whether this pass, whose gradients have that unscaled ``norm``, calls for an audit."""
        if not math.isfinite(norm):
            return False
        has_fallen = bool(fallen) or (_FALL * norm < self._norm and not self._resting)
        self._norm = norm
        self._until_look -= 1
        if fallen is not None:
            self._sizes |= self._new_sizes
            self._until_look = _LOOK_EVERY - 1
            self._resting = False
        if has_fallen:
            self._until_look = self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST)
            self._resting = True
        return has_fallen


def _gradient_sizes(weights: Sequence[Tensor]) -> dict[int, Tensor]:
    """Return the norm of each matrix's gradient; on a CPU, where another pass over them would show, a sample's."""
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    for weight in weights:
        if weight.grad is not None and weight.dim() > 1 and (values := finite.real_values(weight.grad)) is not None:
            group = groups.setdefault((values.device, values.dtype), {})
            group[id(weight)] = sample(values) if values.is_cpu else values
    sizes: dict[int, Tensor] = {}
    for group in groups.values():
        sizes.update(zip(group, private_tensors.norms(list(group.values())), strict=True))
    return sizes
