"""The work of a plain loop: a function of the user's that holds forward and backward passes."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from amp_recipes.engine import checks
from amp_recipes.engine.checks import ScaledLosses
from amp_recipes.engine.missing_loss import MissingLoss
from amp_recipes.engine.step import Abandon, Step, Work
from amp_recipes.incident import UsageError
from amp_recipes.loop.trained_weights import TrainedWeights
from amp_recipes.numerics.autograd_graph import weights_behind
from amp_recipes.numerics.nested import map_tensors, tensors_in
from amp_recipes.torch_hooks import private_autograd, private_tensors
from amp_recipes.torch_hooks.private_autograd import BackwardCall


class ProtectedCall(Work):
    """It sees each backward pass begin, however the function starts it. A failed attempt runs on to its end.

    Args:
        wrapper: DDP's, if the model has one.
        explores: Whether to look for weights that the backward passes reach, beside ``weights``.

    Attributes:
        result: What the latest attempt returned; detached if it failed, and None if it raised.
        passes: How many backward passes the latest run has begun.
        found: The further weights.
        scaled: What the guard's scaler has scaled in this run.
        checked: The stamps of the gradients as they passed their last check.
    """

    may_run_alone = True
    ends_with_check = True

    def __init__(
        self,
        call: Callable[[], Any],
        inputs: Mapping[str, Any],
        weights: TrainedWeights,
        wrapper: DistributedDataParallel | None,
        *,
        kind: Hashable,
        loss_factor: int,
        explores: bool,
    ) -> None:
        self._call = call
        self.inputs = inputs
        self._trained = weights
        self.weights = weights.all
        self.kind = kind
        self.loss_factor = loss_factor
        self._wrapper = wrapper
        self._explores = explores
        self.syncs_gradients = wrapper is None or wrapper.require_backward_grad_sync
        self.result: Any = None
        self.passes = 0
        self.found: list[Tensor] = []
        self.checked: list[int] = []
        self.scaled = ScaledLosses()
        self._missing_loss = MissingLoss()
        self._thread = threading.get_ident()
        self._marked = False
        self._first_failing_pass = 0  # or the last one; a trial of the forward passes alone can end before it

    @override
    def run(self, step: Step) -> None:
        self.passes = 0
        if step.trial is None:
            self.result = None
        try:
            with (
                private_autograd.intercepting_backward(partial(_on_backward, self, step)),
                self._missing_loss.watching(),
            ):
                result = self._call()
        except (Exception, SystemExit):
            if step.may_count:
                self._first_failing_pass = self.passes + 1
            raise
        finally:
            self.scaled = ScaledLosses()
            if not (self.passes or self._marked):
                step.gradients.weights += self._trained.take_in_thawed()
                step.mark_gradients()
            self._marked = True  # a replay starts from the mark, and perhaps at another scale
        if not self.passes:  # it may have seen a NaN itself, and returned early
            self._missing_loss.check(step, _numbers_in(result))
        elif step.trial is None and step.ranks.size > 1:
            checks.check_loss(step, [])  # the last pass's gradients, and any exception since on another rank
        if step.trial is None:
            self.result = map_tensors(result, Tensor.detach) if step.failed else result

    def on_backward(self, step: Step, call: BackwardCall) -> Any:
        if threading.get_ident() != self._thread or private_autograd.running_node() is not None:
            return call.run()  # such as that of a checkpointed segment, inside ours
        if not self.scaled.are_behind(call):
            if not call.accumulates:
                return call.run()
            if step.loss_scale is not None:
                if not weights_behind(call.roots):
                    return call.run()  # as into detached embeddings, whose gradients a cached contrastive loss keeps
                raise UsageError(
                    "A backward pass in the protected function bypasses the loss scale, so fp16 would lose small "
                    "gradients. Write guard.scaler.scale(loss).backward(), or the host's accelerator.backward(loss) "
                    "or fabric.backward(loss). If the loop is not in fp16, give the Guard its dtype."
                )
        step.gradients.weights += self._trained.take_in_thawed()
        if call.accumulates and self._explores:  # or each replay would add to the further weights' gradients
            self.found += step.gradients.adopt(step.setup.parallel.plain_weights(weights_behind(call.roots)))
        self._mark_gradients(step, call)  # before the check, which another rank's exception cuts short
        if not call.accumulates:  # as for a gradient penalty, whose overflow is the scale's doing and not the loss's
            self._check_losses(step, call.roots)
            gradients = call.run()
            checks.check_gradients(step, gradients)
            return gradients
        if self._wrapper is not None and step.trial is None:  # a rank may run a trial alone
            self.syncs_gradients = self._wrapper.require_backward_grad_sync
        with checks.backward_pass(step, *call.roots, check=partial(self._check_losses, step, call.roots)):
            call.run()
        if step.loss_scale is not None:  # only an enabled scaler has a read to save
            self.checked = private_tensors.stamps(step.gradients.present())
        return ()

    def _check_losses(self, step: Step, roots: Sequence[Tensor]) -> None:
        self.passes += 1
        if step.may_count:
            self._first_failing_pass = self.passes
        self.scaled.check(step, roots)
        if step.trial is not None and not step.trial.backward and self.passes >= self._first_failing_pass:
            raise Abandon

    def _mark_gradients(self, step: Step, call: BackwardCall) -> None:
        """As late as can be, since the function may zero them. After ``autograd.grad`` it may set them by hand."""
        if not self._marked and (call.accumulates or not self.passes):
            self._marked = call.accumulates
            step.mark_gradients()


def _numbers_in(result: Any) -> list[Tensor]:
    if isinstance(result, float):
        return [torch.tensor(result)]
    return [tensor for tensor in tensors_in(result) if tensor.numel() == 1 or tensor is result]


_on_backward = torch.compiler.disable(ProtectedCall.on_backward)  # the function may be compiled
