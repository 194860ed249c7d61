"""Scale the losses that the user gives to a scaler, and tell whether a backward pass carries the scale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_recipes.engine.checks import check_loss
from amp_recipes.engine.step import Step
from amp_recipes.numerics.autograd_graph import nodes_behind
from amp_recipes.torch_hooks.private_autograd import BackwardCall


class ScaledLosses:
    """What a scaler has scaled in one run of a step."""

    def __init__(self) -> None:
        self._scaled: dict[int, tuple[Tensor, Tensor]] = {}  # by its id, each scaled loss and the loss itself

    def scale(self, step: Step, outputs: Any, by_scaler: Callable[[Tensor], Tensor]) -> Any:
        """Do what ``GradScaler.scale`` does. A trial may have another scale than the scaler."""
        if not isinstance(outputs, Tensor):
            each = (self.scale(step, output, by_scaler) for output in outputs)
            return type(outputs)(each) if isinstance(outputs, list | tuple) else each
        if step.trial is None or step.loss_scale is None:
            scaled = by_scaler(outputs)
        else:
            scaled = outputs * torch.full((), step.scale, dtype=torch.float32, device=outputs.device)
        self._scaled[id(scaled)] = (scaled, outputs)
        return scaled

    def are_behind(self, call: BackwardCall) -> bool:
        if any(id(tensor) in self._scaled for tensor in (*call.roots, *call.gradients)):
            return True
        scaling = {scaled.grad_fn for scaled, _ in self._scaled.values()}
        return bool(scaling) and any(node in scaling for node in nodes_behind(call.roots))

    def check(self, step: Step, roots: Sequence[Tensor]) -> None:
        """Check the losses behind the ``roots`` of a scaled pass."""
        losses = [self._scaled[id(root)][1] if id(root) in self._scaled else root for root in roots]
        check_loss(step, losses, scaled=not all(id(root) in self._scaled for root in roots))
