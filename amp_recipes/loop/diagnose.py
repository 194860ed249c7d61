"""`diagnose`: a session that only explains, and leaves everything as it was."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.engine.session import Session
from amp_recipes.incident import Action, Cause, Incident, Position
from amp_recipes.loop.diagnosed_step import DiagnosedStep
from amp_recipes.numerics.finite import is_finite, non_finite_kinds
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import refuse_sharded
from amp_recipes.precision.pins.weights import NORMS
from amp_recipes.reporting.messages.incidents import write_incident
from amp_recipes.reporting.messages.phrases import as_text
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.run.host import PlainHost
from amp_recipes.run.options import Options
from amp_recipes.run.precision import trains_in_fp16
from amp_recipes.run.run_state import RunState
from amp_recipes.snapshot.gradients import attach_gradient
from amp_recipes.torch_hooks.device_asserts import keeping_first_error
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_ADAM_IN_FP16 = (
    "Adam's eps and second moment round to zero in fp16, so its update makes NaN. "
    "Keep the weights in fp32 under autocast, or train with Guard or AmpGuard, which keep fp32 master weights."
)


@keeping_first_error
def diagnose(model: nn.Module, step: Callable[[], Any]) -> Incident | None:
    """Explain why ``step`` gives a non-finite result, or return None if all is well.

    ``step`` is run several times. Afterwards the model, its gradients and the random generators are as they were.
    An exception that has nothing to do with precision passes through. A weight or buffer that is already non-finite
    is an incident too. If the result is None but something could not be checked, a warning says what.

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
        step: Runs the forward pass, with its own autocast, and returns the loss or the outputs. The loss may be in
            a dict, a tuple or a transformers output, and its backward pass is checked too, unscaled. The step may
            also call ``backward`` itself. It must not change its batch.

    Raises:
        ValueError: The model's weights are sharded.
        UsageError: The step updates the weights.
    """
    if not isinstance(model, nn.Module) or not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            "diagnose takes a torch.nn.Module and a function without arguments that runs it, as in "
            f"diagnose(model, lambda: model(batch)); got a {type(model).__name__} and a {type(step).__name__}."
        )
    refuse_sharded(model, "diagnose")
    record = RunState()
    options = Options(only_explains=True, audits=True, audit_every=1)
    session = Session(PlainHost(), options, record, Reporter(silent=True))
    session.prepare(model, torch.float16, trains=False)  # the step has its own autocast, which may be any
    tree = session.precision.pins.tree
    session.start(tree.device)
    work = DiagnosedStep(step, list(tree.root.parameters()))
    tree.root.zero_grad()
    try:
        session.evaluate(work)
    finally:
        session.close()
        for weight, gradient in work.gradients.items():
            attach_gradient(weight, gradient)
    if incident := next(iter(record.incidents), None) or _non_finite_state(tree):
        return _with_advice_on_adam(incident, tree)
    for gap in _unchecked(work, tree):
        warnings.warn(f"diagnose found nothing, but that is no all-clear. {gap}", stacklevel=3)
    return None


def _non_finite_state(tree: ModuleTree) -> Incident | None:
    """State that this step does not read, such as an embedding's other rows, would fail a later one."""
    for path, module in tree.modules.items():
        for name, tensor in chain(module.named_parameters(path, False), module.named_buffers(path, False)):
            # -inf is a mask, and a buffer that tracks a minimum starts at inf.
            meant = {"-inf"} if isinstance(tensor, nn.Parameter) or isinstance(module, NORMS) else {"-inf", "inf"}
            if non_finite_kinds(tensor) - meant:
                origin = Origin(OriginKind.STATE, Site(path), name=name)
                verdict = Verdict(Outcome(), Cause.STATE, origin, remark="This step's result does not show it.")
                return write_incident(
                    verdict, Action.REPORTED, tree, step=0, position=Position(), stage="diagnose", done=""
                )
    return None


def _with_advice_on_adam(incident: Incident, tree: ModuleTree) -> Incident:
    module = tree.modules.get(incident.module or "") if incident.cause is Cause.STATE else None
    weights = module.parameters(recurse=False) if module is not None else ()
    if any(w.dtype == torch.float16 and w.requires_grad and not is_finite(w) for w in weights):
        return replace(incident, message=f"{incident.message}\n  If it was finite before an update: {_ADAM_IN_FP16}")
    return incident


def _unchecked(work: DiagnosedStep, tree: ModuleTree) -> Iterator[str]:
    """Why a step without an incident may be no all-clear."""
    if work.ran_in_half is None:
        yield "Memory was short for tracing it, so overflows that a later op hides were not looked for."
    elif not work.ran_in_half:
        yield "Nothing ran in half precision. Put torch.autocast inside the step, for the device that the model is on."
    if not work.gave_result:
        yield "The step returned no tensor, so only the modules' outputs were checked. Return the loss."
    elif work.left_graph:
        yield (
            "The backward pass was not checked, or not all of it. Return the whole loss as one tensor with its graph, "
            "and detach any metrics. For inference, run the step under torch.no_grad()."
        )
    for name, weight in tree.root.named_parameters():
        if weight.dtype == torch.float16 and "-inf" in non_finite_kinds(weight):
            yield f"{as_text(name)} holds -inf, which was taken for a mask. It may have overflowed in half()."
    if work.differentiated and trains_in_fp16(tree):
        yield f"The update was not checked, and the weights are fp16. {_ADAM_IN_FP16}"
