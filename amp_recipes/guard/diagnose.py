"""`diagnose`, for a plain PyTorch loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from amp_recipes.numerics.device_asserts import keeping_first_error, ordinary_errors
from amp_recipes.numerics.diagnosis.diagnostician import Diagnostician
from amp_recipes.numerics.diagnosis.inspection import Inspection, may_be_numerical
from amp_recipes.numerics.diagnosis.messages import write_incident
from amp_recipes.numerics.diagnosis.outcome import Trial
from amp_recipes.numerics.diagnosis.replay import Step
from amp_recipes.numerics.gradients import Gradients, attach_gradient
from amp_recipes.numerics.incident import Action, Incident
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.nested import tensors_in
from amp_recipes.numerics.precision.pins import Pins
from amp_recipes.numerics.ranks import Ranks
from amp_recipes.numerics.rollback.model_state import ModelState
from amp_recipes.numerics.rollback.snapshot import Snapshot
from amp_recipes.numerics.sharding import refuse_sharded

_MOST_ROUNDS = 4


@keeping_first_error
def diagnose(model: nn.Module, step: Callable[[], Any]) -> Incident | None:
    """Explain why ``step`` gives a non-finite result, or return None if all is well.

    ``step`` is run several times. Afterwards the model, its gradients and the random generators are as they were.
    An exception that has nothing to do with precision passes through.

    Example:
        >>> model, batch = nn.Sequential(nn.Linear(4, 2)), torch.full((1, 4), 1e6)
        >>> def step():
        ...     with torch.autocast("cpu", dtype=torch.float16):
        ...         return model(batch).sum()
        >>> incident = diagnose(model, step)
        >>> print(incident.cause, incident.module)
        precision 0

    Args:
        model: The model that ``step`` calls.
        step: Runs the forward pass, with its own autocast, and returns the loss or the outputs. If it returns one
            number that requires a gradient, the backward pass is checked too. It must not change its batch.

    Raises:
        ValueError: The model's weights are sharded.
    """
    if not isinstance(model, nn.Module) or not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "diagnose takes a torch.nn.Module and a function without arguments that runs it, as in "
            f"diagnose(model, lambda: model(batch)); got a {type(model).__name__} and a {type(step).__name__}."
        )
    refuse_sharded(model, "diagnose")
    plain = _PlainStep(ModuleTree(model), step)
    gradients = [(weight, weight.grad) for weight in plain.gradients.weights]
    try:
        with ordinary_errors(plain.state.device):
            return _explain(plain)
    finally:
        plain.pins.remove()
        plain.roll_back()
        plain.snapshot.release()
        for weight, gradient in gradients:
            attach_gradient(weight, gradient)


def _explain(step: _PlainStep) -> Incident | None:
    diagnostician = Diagnostician()
    for _ in range(_MOST_ROUNDS):  # values that prove harmless may hide others that are not
        step.roll_back()
        step.first, error = step.inspect(), None
        try:
            with step.snapshot.attempt():
                step.execute(Trial(backward=True), step.first)
        except Exception as caught:
            if not may_be_numerical(caught):
                raise
            step.first.error(error := caught)
            step.first.release(error)
        failure = step.agreed(step.first.outcome())
        if failure.ok:
            failure = replace(failure, overflows=step.replay(Trial(trace=True)).overflows)
        verdict = diagnostician.explain(step, failure, None)
        if verdict.cause is not None:
            return write_incident(verdict, Action.REPORTED, step.state.tree, step=0, stage="diagnose", done="")
        if failure.error and error is not None:
            raise error
        if not verdict.harmless:
            break
        step.state.exempt.update(verdict.harmless)
    return None


class _PlainStep(Step):
    evaluating = True

    def __init__(self, tree: ModuleTree, function: Callable[[], Any]) -> None:
        weights: list[torch.Tensor] = list(tree.root.parameters())
        device = weights[0].device if weights else torch.device("cpu")
        state, gradients = ModelState(tree, device), Gradients(weights, in_fp32=False)
        super().__init__(state, Pins(tree), Ranks(device), None, gradients, Snapshot(state, None, training=True))
        self._function = function

    @override
    def execute(self, trial: Trial, inspection: Inspection) -> None:
        with self.pins.step_region(self.state.device.type) if trial.pins else nullcontext():
            with inspection.watching_outputs():
                returned = self._function()
            results = tensors_in(returned)
            inspection.forward(results)
            if trial.backward and len(results) == 1 and results[0].numel() == 1 and results[0].requires_grad:
                results[0].backward()
                inspection.gradients(self.gradients.weights)
