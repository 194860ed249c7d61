"""The cheap checks, which a `Work` calls as it runs. Each reads from the device once.

Training calls ``step.mark_gradients()`` once it has zeroed them. For each loss it then calls :func:`check_loss`,
multiplies it by ``step.scale``, and differentiates it inside :func:`backward_pass`. Evaluation runs inside
:func:`watching_outputs`, and calls :func:`check_results`.

A backward pass runs even after a non-finite loss: its gradients may be useful, and DDP expects it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from amp_recipes.engine.step import Abandon, Step
from amp_recipes.numerics import finite
from amp_recipes.numerics.autograd_graph import nodes_behind
from amp_recipes.snapshot.gradients import multiply_gradients
from amp_recipes.torch_hooks.private_autograd import BackwardCall


def check_loss(step: Step, losses: Sequence[Tensor], *, scaled: bool = False) -> None:
    """Check the losses, if there are any, and the buffers."""
    with step.unobserved():
        scalars = [loss.detach() if loss.dim() == 0 else loss.detach().sum(dtype=torch.float32) for loss in losses]
        _check_forward(step, losses, losses=scalars, scale=step.scale if scaled else 1.0)


def watching_outputs(step: Step) -> AbstractContextManager[None]:
    """Have the modules' outputs checked too. Without replays, a harmless NaN could not be told from the others."""
    return step.current.inspection.watching_outputs() if step.setup.options.replay else nullcontext()


def check_results(step: Step, results: Mapping[str, Tensor]) -> None:
    """Check an evaluation's results, which are given by name, the buffers and the metrics."""
    with step.unobserved():
        tensors = list(results.values())
        _check_forward(step, tensors, others=tensors)
    if step.trial is not None:
        step.current.results = results


@contextmanager
def backward_pass(
    step: Step,
    *losses: Tensor,
    scaled: bool = True,
    last: bool = False,
    widen: bool = False,
    check: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Go around a backward pass: protect the gradients so far, and check the new ones.

    Args:
        scaled: Whether the losses carry the loss scale.
        last: Whether the step is over if this pass is healthy, so that nothing need be kept to restore it.
        widen: Whether half-precision gradients become fp32 at once, since more will be added to them.
        check: Checks the losses, if that is yet to do. The gradients are then copied while the device is still busy.
    """
    step.join_if_needed()
    gradients = step.gradients
    scale = step.scale if scaled else 1.0
    removed_scale = scale if step.work.unscales_gradients else 1.0
    with step.unobserved():
        gradients.before_backward(factor=removed_scale, reduced=step.averages)
    if check is not None:
        check()
    with ExitStack() as stack:
        sampled = step.trial is not None and step.trial.sample
        stack.enter_context(step.setup.parallel.backward_pass(counts=step.may_count, sampled=sampled))
        if step.trial is None and step.current.inspection.tracer is None:
            stack.enter_context(step.reads.underflow.watching(losses))
        if step.ranks.rank in step.skipping:
            stack.enter_context(gradients.discarding(leaves_zeros=not step.averages))
        if torch.is_anomaly_enabled():
            stack.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))
        yield
    with step.unobserved():
        by_hand = step.recovering or step.setup.parallel.is_retired  # replays go round DDP
        waits = step.work.ends_with_check and step.ranks.size > 1 and not (by_hand or step.is_sharded)
        _check_gradients(step, (), scale, waits=waits)
        if step.may_count and by_hand and step.averages:
            step.ranks.average_gradients(gradients.weights)
        if not last:
            step.current.recoverable = True  # the other ranks will wait in a further check
        elif step.may_count:
            step.commit()
            gradients.release(gradients.weights)
        gradients.after_backward(widen=widen or removed_scale != 1.0)
        multiply_gradients(gradients.weights, 1 / removed_scale)
        if step.trial is None:
            step.reads.readings.gradients(gradients.weights, scale / removed_scale)


def check_gradients(step: Step, returned: Sequence[Tensor | None] = ()) -> None:
    """Check the weights' gradients outside :func:`backward_pass`, and those that ``autograd.grad`` has ``returned``."""
    with step.unobserved():
        _check_gradients(step, [gradient for gradient in returned if gradient is not None], step.scale)
    step.current.recoverable = True


def _check_gradients(step: Step, returned: Sequence[Tensor], scale: float, *, waits: bool = False) -> None:
    """What is computed from bad ones, such as a gradient penalty or SAM's second pass, is not judged by itself."""
    _inspect_gradients(step, returned, scale, waits=waits)
    inspection = step.current.inspection
    if inspection.found.bad_gradients:
        inspection.judges_forward = False


def _inspect_gradients(step: Step, returned: Sequence[Tensor], scale: float, *, waits: bool) -> None:
    """If it ``waits``, the other ranks hear of the result in the next check of a loss."""
    attempt = step.current
    inspection = attempt.inspection
    parallel = step.setup.parallel
    held = parallel.whole_gradients()
    gradients = [*step.gradients.present(), *returned, *(gradient for _, gradient in held)]
    if attempt.trial is not None:
        if attempt.trial.backward:
            inspection.gradients(step.gradients.weights, returned, held)
            (squared,) = parallel.alone.sum_scalars(finite.squared_norms(gradients))
            attempt.gradient_norms.append(math.sqrt(squared) / scale)
        return
    if waits:
        norm = step.reads.after_backward(parallel.alone, gradients, step.gradients.weights, scale, audit_found=False)
        attempt.unshared_norm = norm
        if not math.isfinite(norm):
            inspection.gradients(step.gradients.weights, returned, held)
        return
    audit_found = step.auditing and not attempt.failed and step.audits.needs_replays(inspection)
    norm = step.reads.after_backward(step.ranks, gradients, step.gradients.weights, scale, audit_found=audit_found)
    if not parallel.will_skip_update:
        attempt.gradient_norms.append(norm)
    if not math.isfinite(norm):
        if not (parallel.will_skip_update and inspection.found.forward_ok):
            inspection.gradients(step.gradients.weights, returned, held)
        inspection.bad_weights = parallel.in_graph(inspection.bad_weights)
        audits, gradients_are_bad = zip(
            *step.ranks.gather((audit_found, bool(inspection.found.bad_gradients))), strict=True
        )
        attempt.failed |= any(audits) or any(gradients_are_bad)
        if any(gradients_are_bad):
            parallel.note_bad_gradients()


def _check_forward(
    step: Step,
    results: Sequence[Tensor],
    *,
    losses: Sequence[Tensor] = (),
    others: Sequence[Tensor] = (),
    scale: float = 1.0,
) -> None:
    attempt = step.current
    inspection = attempt.inspection
    step.join_if_needed()
    if inspection.tracer is not None and inspection.tracer.reference is not None:
        inspection.tracer.reference.end_pass([*results, *step.snapshot.checked(metrics=True)])
    if attempt.trial is not None:
        step.end_trial_if_another_rank_raised()
        if attempt.trial.only_loss and losses:
            attempt.losses.append(sum(map(float, losses)) / scale)
            raise Abandon
        return inspection.forward(results)

    judged = inspection.judges_forward and step.ranks.rank not in step.skipping
    has_news = bool(step.setup.precision.batch_cast.changes) and step.setup.options.replay
    norm = attempt.unshared_norm
    attempt.unshared_norm = None
    sums = step.reads.after_forward(
        step.ranks,
        losses=losses if judged else (),
        others=inspection.finite_probes(others) if judged else (),
        norm=norm,
        training=not step.evaluating,
        # It may have failed while it was still alone.
        audit_found=attempt.failed or has_news or (step.auditing and step.audits.needs_replays(inspection)),
    )
    if sums.raised:
        attempt.failed = True
        step.abandoned = True
        raise Abandon
    attempt.recoverable = step.ranks.size == 1  # the others go on to their backward pass
    if losses:
        attempt.losses.append(sums.loss / scale)
    if sums.audit_found:  # it takes the way of a failure
        attempt.failed = True
    if norm is not None:
        attempt.gradient_norms.append(math.sqrt(sums.square / step.ranks.size))
    if not math.isfinite(sums.loss + sums.others + sums.square):
        if judged and not math.isfinite(sums.loss + sums.others):
            inspection.forward(results)
        found = inspection.found
        attempt.failed |= any(step.ranks.gather(not (found.forward_ok if norm is None else found.ok)))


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
