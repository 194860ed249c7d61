"""`diagnose`: an engine that only explains, and leaves everything as it was."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from amp_recipes.guard.engine import Engine
from amp_recipes.guard.host import PlainHost, Work
from amp_recipes.guard.journal import Journal
from amp_recipes.guard.options import Options
from amp_recipes.guard.precision import Precision
from amp_recipes.guard.record import Record
from amp_recipes.guard.step import Step
from amp_recipes.numerics.device_asserts import keeping_first_error, ordinary_errors
from amp_recipes.numerics.diagnosis.outcome import Trial
from amp_recipes.numerics.gradients import attach_gradient
from amp_recipes.numerics.incident import Incident
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.nested import tensors_in
from amp_recipes.numerics.sharding import refuse_sharded
from amp_recipes.parallel import Parallel
from amp_recipes.reporting.reporter import Reporter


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
    tree, host, record = ModuleTree(model), PlainHost(), Record()
    options = Options(only_explains=True, audits=True, audit_every=1)
    # The step brings its own autocast, so any exception may be half precision's.
    precision = Precision(tree, options, record, dtype=torch.float16, scale=None)
    engine = Engine(host, options, precision, Parallel(tree.device), Journal(host, record, Reporter(silent=True)))
    work = _Diagnosis(step, list(tree.root.parameters()))
    gradients = [weight.grad for weight in work.weights]
    tree.root.zero_grad()
    try:
        with ordinary_errors(tree.device):
            engine.evaluate(work)
    finally:
        precision.pins.remove()
        for weight, gradient in zip(work.weights, gradients, strict=True):
            attach_gradient(weight, gradient)
    return next(iter(record.incidents), None)


class _Diagnosis(Work):
    stage = "diagnose"

    def __init__(self, function: Callable[[], Any], weights: list[Tensor]) -> None:
        self._function, self.weights, self.inputs = function, weights, {}

    @override
    def run(self, step: Step) -> None:
        trial = step.trial or Trial(backward=True)
        with step.pins.step_region(step.state.device.type) if trial.pins else nullcontext():
            with step.watching_outputs():
                results = tensors_in(self._function())
            step.check_results(results)
            if trial.backward and len(results) == 1 and results[0].numel() == 1 and results[0].requires_grad:
                results[0].backward()
            step.check_gradients()
