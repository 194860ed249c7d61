"""Tell whether a backward pass that the user starts carries the loss scale."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from amp_recipes.engine.step import Step
from amp_recipes.numerics.autograd_graph import nodes_behind
from amp_recipes.torch_hooks.private_autograd import BackwardCall


class ScaledLosses:
    """What a scaler has scaled in one run of a step."""

    def __init__(self) -> None:
        self._scaled: dict[int, tuple[Tensor, Tensor]] = {}  # by its id, each scaled loss and the loss itself

    def note(self, scaled: Tensor, loss: Tensor) -> None:
        self._scaled[id(scaled)] = (scaled, loss)

    def are_behind(self, call: BackwardCall) -> bool:
        if any(id(tensor) in self._scaled for tensor in (*call.roots, *call.gradients)):
            return True
        scaling = {scaled.grad_fn for scaled, _ in self._scaled.values()}
        return bool(scaling) and any(node in scaling for node in nodes_behind(call.roots))

    def check(self, step: Step, roots: Sequence[Tensor]) -> None:
        """Show ``step`` the losses behind the ``roots`` of a scaled pass."""
        losses = [self._scaled[id(root)][1] if id(root) in self._scaled else root for root in roots]
        step.check_loss(losses, scaled=not all(id(root) in self._scaled for root in roots))
