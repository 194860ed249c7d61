"""The updates of a loop that is not edited: keep bad ones out of the weights."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from amp_recipes.distributed.ranks import Ranks
from amp_recipes.engine.session import has_guarded_loop
from amp_recipes.incident import Action, Cause
from amp_recipes.launch.cli import FOR_TRAINERS
from amp_recipes.launch.patches import wrap_method
from amp_recipes.launch.reporter import ProcessReporter
from amp_recipes.launch.step_tracing import StepTracing
from amp_recipes.numerics import finite
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.masters import optimizer_state
from amp_recipes.precision.masters.masters import Masters
from amp_recipes.run.options import Options
from amp_recipes.snapshot.gradients import attach_gradient, match_gradient_dtypes, parameters_of
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.torch_hooks import device_asserts, private_autograd
from amp_recipes.torch_hooks.private_compile import never_compiled

_IN_FP16 = "The gradients were finite, but the update ran in fp16, where an epsilon such as Adam's 1e-8 is zero."


class UpdateWatch:
    """Checks the losses and the gradients before each update, with one read. DDP has given all ranks the same."""

    def __init__(
        self,
        stack: ExitStack,
        options: Options,
        tracing: StepTracing,
        reporter: ProcessReporter,
        *,
        given: Collection[str],
    ) -> None:
        self.is_on = True
        self._options = options
        self._tracing = tracing
        self._reporter = reporter
        self._unused = [name for name in given if name in FOR_TRAINERS]
        self._losses: list[Tensor] = []
        self._scaler_decides = False
        self._masters = Masters()
        self._with_masters: WeakSet[Optimizer] = WeakSet()
        self._before: SavedObjects | None = None
        self._stepping = ExitStack()
        self._open_steps = 0  # an optimizer may step another that it holds, or its base class
        stack.enter_context(private_autograd.intercepting_all_threads(self._on_backward))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
        stack.enter_context(register_optimizer_step_post_hook(self._after_step))
        wrap_method(stack, GradScaler, "step", self._scaler_step)

    def _stands_down(self) -> bool:
        return not self.is_on or has_guarded_loop() or device_asserts.is_inside_step()

    def _on_backward(self, call: private_autograd.BackwardCall) -> Any:
        if self._stands_down() or not call.accumulates or private_autograd.running_node() is not None:
            return call.run()
        self._open_steps = 0  # the last may have raised
        # A loop that never updates must not pile them up.
        self._losses = [*self._losses[-255:], *(root.detach().clone() for root in call.roots if root.numel() == 1)]
        self._tracing.run_backward(call)
        return ()

    @never_compiled
    def _scaler_step(
        self, original: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if self._stands_down() or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        self._tracing.scaler = scaler
        self._check(optimizer, by_scaler=True)
        self._scaler_decides = True
        try:
            return original(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler_decides = False

    @never_compiled
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._stands_down():
            return None
        self._open_steps += 1
        if self._open_steps > 1:
            return None
        self._stepping.close()  # if the last step has raised
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)
        if closure is None:
            self._prepare(optimizer)
            return None

        def checked_closure() -> Any:
            self._stepping.close()
            loss = closure()
            self._prepare(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked_closure}
        return (args[0], checked_closure, *args[2:]), kwargs

    def _prepare(self, optimizer: Optimizer) -> None:
        """The gradients are there, and the optimizer is about to use them."""
        if not self._scaler_decides and not self._check(optimizer, by_scaler=False) and self._options.may_pin:
            self._hide_gradients(optimizer)
        if not self._options.may_pin:
            return
        weights = parameters_of([optimizer])
        has_masters = optimizer in self._with_masters
        if has_masters or self._reporter.incidents or self._options.fp32_modules:  # a pin may have widened a weight
            match_gradient_dtypes(weights)
            optimizer_state.widen(optimizer, with_masters=has_masters)
        updated = [weight for weight in weights if weight.grad is not None]
        self._before = None
        if has_masters:
            among_ranks = dist.is_available() and dist.is_initialized()
            self._stepping.enter_context(
                self._masters.updating(optimizer, ModuleTree(nn.Module()), keep_dtype=among_ranks)
            )
        elif self._options.master_weights and any(weight.dtype == torch.float16 for weight in updated):
            self._before = SavedObjects()
            states = [each.state for each in optimizer_state.with_held(optimizer)]
            self._before.keep([updated, *states], library_objects=False)
            self._before.seal()

    def _hide_gradients(self, optimizer: Optimizer) -> None:
        """Leave the step nothing to apply. Afterwards they are zeros, since the loop may read them."""
        for weight in parameters_of([optimizer]):
            if weight.grad is not None:
                self._stepping.callback(attach_gradient, weight, weight.grad.detach().zero_())
                weight.grad = None

    @never_compiled
    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """An update in fp16 that has written NaN is undone, and made again in fp32."""
        self._open_steps = max(self._open_steps - 1, 0)
        if self._open_steps:
            return
        self._stepping.close()
        before = self._before
        self._before = None
        weights = [weight for weight in parameters_of([optimizer]) if weight.grad is not None] if before else []
        if before is None or _are_finite(weights):
            return
        before.restore()
        self._with_masters.add(optimizer)
        self._tracing.report(
            "update",
            Cause.OPTIMIZER,
            Action.RETRIED,
            f"{type(optimizer).__name__} wrote non-finite values into fp16 weights",
            _IN_FP16,
            "It was undone and made again. From now on the optimizer updates fp32 master weights.",
        )
        type(optimizer).step(optimizer)

    def _check(self, optimizer: Optimizer, *, by_scaler: bool) -> bool:
        """Return whether the gradients are finite."""
        if self._unused:
            self._reporter.say_once(f"This loop is no Trainer's, so it ignores {', '.join(self._unused)}.")
        gradients = [weight.grad for weight in parameters_of([optimizer]) if weight.grad is not None]
        losses = self._losses
        self._losses = []
        loss = self._unscaled(losses, by_scaler=by_scaler)
        tensors = [*losses, *gradients]
        total, summed = _read(tensors, loss)
        healthy = math.isfinite(total) or all(map(finite.is_finite, tensors))
        if losses and math.isfinite(summed):
            self._reporter.loss(self._tracing.updates, summed)
        gradients_ok = healthy or _are_finite(gradients)
        if losses or not healthy:
            loss_ok = healthy or _are_finite(losses)
            self._tracing.end_update(loss_ok=loss_ok, gradients_ok=gradients_ok, by_scaler=by_scaler)
        return gradients_ok

    def _unscaled(self, losses: list[Tensor], *, by_scaler: bool) -> list[Tensor]:
        """Return scalars whose sum is the update's loss. ``get_scale`` would read from the device."""
        scalars = [loss.real.float().reshape(()) for loss in losses]
        if not (scalars and by_scaler and self._tracing.scaler):
            return scalars
        scale = self._tracing.scaler.scale(torch.ones_like(scalars[0]))
        return [loss.to(scale.device) / scale for loss in scalars]


def _are_finite(tensors: list[Tensor]) -> bool:
    total, _ = _read(tensors)
    return math.isfinite(total) or all(map(finite.is_finite, tensors))


def _read(tensors: list[Tensor], scalars: Sequence[Tensor] = ()) -> list[float]:
    """Return a number that is finite if all ``tensors`` are, and the sum of ``scalars``, with one read."""
    return Ranks(tensors[0].device).sum_scalars(finite.finite_probes(tensors), scalars) if tensors else [0.0, 0.0]
