"""The gradients that a skipped batch leaves."""

from collections.abc import Iterable

import torch
from torch import Tensor

from amp_recipes.numerics import finite


class ZeroGradients:
    """They are for the loop's own code, such as ``clip_grad_value_``, which raises without gradients.

    No optimizer may see them, since it would apply its weight decay and its momentum.

    Attributes:
        inside_closure: Whether an optimizer is calling the batches itself, and will read their gradients at once.
    """

    def __init__(self) -> None:
        self._given: dict[int, Tensor] = {}  # the weights, by id
        self.inside_closure = False

    def give(self, weights: Iterable[Tensor]) -> None:
        if self.inside_closure:
            return
        for weight in weights:
            if weight.requires_grad and weight.grad is None and not torch.nn.parameter.is_lazy(weight):
                weight.grad = torch.zeros_like(weight)
                self._given[id(weight)] = weight

    def take_back(self, weights: Iterable[Tensor] | None = None) -> None:
        """Remove the zeros of ``weights``, or all. What a backward pass has added to them meanwhile stays."""
        if not self._given:
            return
        for key in list(self._given) if weights is None else map(id, weights):
            weight = self._given.pop(key, None)
            if weight is not None and weight.grad is not None and finite.peak(weight.grad) == 0:
                weight.grad = None
