"""Call an optimizer the way Lightning's precision plugin would, once the gradients are known to be good."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_recipes.engine.session import Session
from amp_recipes.integrations.lightning import private
from amp_recipes.integrations.lightning.manual import ManualWork
from amp_recipes.integrations.lightning.package import classes
from amp_recipes.numerics import finite
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.ops import written_tensors
from amp_recipes.precision.masters import lean
from amp_recipes.snapshot.gradients import attach_gradient, multiply_gradients, parameters_of
from amp_recipes.torch_hooks import private_ops, private_tensors, private_training
from amp_recipes.torch_hooks.patching import patch


class WeightMoves(private_ops.OpObserver):
    """A write through ``.data`` leaves no mark on a weight, so the ops are watched. Most optimizers run none there."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._stamp = private_tensors.write_count(weights)
        self._written: set[int] = set()

    def any(self) -> bool:
        if private_tensors.write_count(self._weights) != self._stamp:
            return True
        storages = (weight.untyped_storage().data_ptr() for weight in self._weights if finite.is_dense(weight))
        return bool(self._written) and not self._written.isdisjoint(storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._written.update(target.untyped_storage().data_ptr() for target in written_tensors(op, args, kwargs))
        return self.run(op, args, kwargs)


class Route(Enum):
    """What an update goes through on its way to the optimizer."""

    PLUGIN = auto()  # and so through its scaler's `step` and `update`, if it has one
    SCALER = auto()  # the user calls the scaler's `step`, and later its `update`
    DIRECT = auto()


def do_nothing() -> None:
    """The closure of an update that has none."""


class _NoUpdate(BaseException):
    """Leaves an optimizer's ``step`` from inside its closure."""


def _calls_closure_first(optimizer: Optimizer) -> bool:
    """Torch's own ``step`` is known to, and a few more. Another may move the weights before, as SAM's does."""
    return type(optimizer).step.__module__.startswith("torch.") or lean.knows(optimizer)


@contextmanager
def _keeping_wide_gradients(weights: list[Tensor]) -> Iterator[None]:
    """The masters hand gradients back in half precision, which would round the sum of the micro-batches so far."""
    wide = [(w, w.grad) for w in weights if w.grad is not None and w.grad.dtype != w.dtype]
    yield
    for weight, gradient in wide:
        if weight.grad is not None:
            weight.grad = None
            attach_gradient(weight, gradient)


def _redirect_stale(stack: ExitStack, optimizer: Optimizer, held: list[Tensor]) -> None:
    """A pin in the closure replaces masters that the optimizer may have ``held``. Let those show their successors."""
    for old, new in zip(held, parameters_of([optimizer]), strict=True):
        if old is not new:
            old.data = new.data
            old.grad = new.grad
            optimizer.state[old] = optimizer.state[new]
            stack.callback(optimizer.state.pop, old)


class OptimizerSteps:
    """``original(optimizer, closure=...)`` makes the update, as the plugin's ``optimizer_step`` does.

    Attributes:
        counted: Whether any automatic micro-batch since the last update did, on any rank.
        updating: Whether an update is under way, and not in its closure.
        skipped: Whether the last update was left out.
        has_backward_hook: Whether any ``on_after_backward`` is overridden.
    """

    def __init__(self, trainer: Trainer, session: Session) -> None:
        self._session = session
        self._precision = session.precision
        self._updates = session.updates
        self._movers: WeakSet[Optimizer] = WeakSet()  # those that have moved the weights before a closure
        self.counted = False
        self.updating = False
        self.skipped = False
        module = trainer.lightning_module
        self._automatic = module.automatic_optimization
        hooks = {type(holder).on_after_backward for holder in (module, *trainer.callbacks)}  # type: ignore[attr-defined]
        self.has_backward_hook = bool(
            hooks - {kind.on_after_backward for kind in classes("Callback", "LightningModule")}
        )
        # Otherwise the user's code may change the gradients after the guard's check, and the scaler must look again.
        self._gradients_stay_finite = self._automatic and not self.has_backward_hook

    def update(
        self,
        original: Callable[..., Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        route: Route,
        **kwargs: Any,
    ) -> Any:
        """If it can, the closure runs first, so that the optimizer is not called at all if nothing counted."""
        step = self._session.current
        scale = self._precision.scale
        manual = step.work if step is not None and isinstance(step.work, ManualWork) else None

        def may_update() -> bool:
            return manual.may_update(step, optimizer) if step and manual else self.counted or not self._automatic

        def has_failed() -> bool:
            return step.failed if step and manual else self._automatic and not self.counted

        def call(closure: Callable[[], Any]) -> Any:
            return original(optimizer, closure=closure, **kwargs)

        is_due = manual.is_due(step, optimizer) if step and manual else True
        has_scaler = scale is not None and scale.scaler is not None
        gets_closure = closure is not do_nothing and not private.is_stand_in_closure(closure)
        gets_closure &= route is Route.DIRECT or not has_scaler  # a plugin with a scaler calls it by itself
        if is_due and gets_closure and not _calls_closure_first(optimizer):
            result, output = self._step_around_closure(call, optimizer, closure, route, may_update, has_failed)
        else:
            uncall = private.undoing_calls(closure)
            result = closure()
            self.skipped = not may_update()
            output = None if self.skipped else self._step_after_closure(call, optimizer, closure, route, result, uncall)
        if self.skipped:
            return result
        with self._unobserved():
            self._updates.finish(optimizer)
            if (result is not None or not self._automatic) and (route is Route.PLUGIN or not has_scaler):
                self.skipped = not self._updates.count(surely_finite=self._gradients_stay_finite)
        return output

    def _step_around_closure(
        self,
        call: Callable[[Callable[[], Any]], Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        route: Route,
        may_update: Callable[[], bool],
        has_failed: Callable[[], bool],
    ) -> tuple[Any, Any]:
        """Let the optimizer call ``closure``. Return what that gave last, and what the optimizer gave.

        If the batch is skipped, its step is broken off. If it has moved the weights by then, it goes on with zero
        gradients instead, so that it can move them back.
        """
        weights = parameters_of([optimizer])
        begun = False
        result = None

        def evaluate() -> Any:
            nonlocal begun, result
            has_moved = not begun and (optimizer in self._movers or moves.any())
            self._release(prepared, optimizer, was_unscaled=begun)
            if has_moved:
                self._movers.add(optimizer)
                may_update()
                begun = True
            result = closure()
            if not begun and not may_update():
                raise _NoUpdate
            begun = True
            for weight in weights if has_failed() else ():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
            self._prepare(prepared, optimizer, route, every_master=True)
            _redirect_stale(prepared, optimizer, held)
            return result

        self.skipped = False
        try:
            with ExitStack() as prepared:
                prepared.enter_context(_keeping_wide_gradients(weights))
                self._hand_over(prepared, optimizer, every_master=True)
                held = parameters_of([optimizer])
                moves = WeightMoves(held)
                if optimizer not in self._movers:
                    prepared.enter_context(moves)
                output = call(evaluate)
        except _NoUpdate:
            self.skipped = True
            return result, None
        if not begun:
            may_update()  # it has stepped without its closure, and must not do so again in a replay
        return result, output

    def _step_after_closure(
        self,
        call: Callable[[Callable[[], Any]], Any],
        optimizer: Optimizer,
        closure: Callable[[], Any],
        route: Route,
        result: Any,
        uncall: Callable[[], None],
    ) -> Any:
        """Update the weights from the gradients that ``closure`` has left. It returned ``result``.

        If the optimizer never asks for that result, ``uncall`` lets Lightning raise as it would without the guard.
        """
        unused = [result]
        with ExitStack() as prepared:

            def evaluate() -> Any:
                if unused:
                    return unused.pop()
                self._release(prepared, optimizer, was_unscaled=True)  # LBFGS asks again, with new weights
                again = closure()
                self._prepare(prepared, optimizer, route)
                return again

            self._prepare(prepared, optimizer, route)
            output = call(evaluate)
        if unused:
            uncall()
        return output

    def _prepare(self, stack: ExitStack, optimizer: Optimizer, route: Route, *, every_master: bool = False) -> None:
        """Bring the gradients into the form that ``route`` expects."""
        self._hand_over(stack, optimizer, every_master=every_master)
        if (scale := self._precision.scale) is None:
            return
        if scale.scaler is not None and self._may_skip_reading(scale.scaler, optimizer):
            patch(stack, scale.scaler, "step", lambda _, optimizer, **kwargs: optimizer.step(**kwargs))
        # Automatic optimization leaves the gradients scaled and manual optimization unscaled; only a scaler unscales.
        meets_scaler = scale.scaler is not None and route is not Route.DIRECT
        step = self._session.current
        are_scaled = self._automatic or (
            step is not None and isinstance(step.work, ManualWork) and step.work.keeps_scale
        )
        if are_scaled and route is Route.DIRECT:
            return  # the user's own scaler unscales them
        if are_scaled != meets_scaler:
            multiply_gradients(parameters_of([optimizer]), 1 / scale.value if are_scaled else scale.value)

    def _release(self, stack: ExitStack, optimizer: Optimizer, *, was_unscaled: bool) -> None:
        """Before a closure. If it accumulates, it adds scaled gradients to those that are there."""
        stack.close()
        if was_unscaled and self._automatic and (scale := self._precision.scale) is not None:
            multiply_gradients(parameters_of([optimizer]), scale.value)

    def _hand_over(self, stack: ExitStack, optimizer: Optimizer, *, every_master: bool) -> None:
        """Until ``stack`` closes, the optimizer's own code runs.

        Args:
            every_master: Whether the weights without a gradient have their masters stand in too. An optimizer that
                holds its weights across its closure must find the same ones on both sides of it.
        """
        stack.enter_context(self._unobserved())
        stack.callback(setattr, self, "updating", self.updating)
        self.updating = True
        weights = parameters_of([optimizer]) if every_master and self._precision.masters is not None else []
        idle = [i for i, w in enumerate(weights) if w.grad is None and w.requires_grad and w.dtype in HALF_DTYPES]
        for index in idle:
            weights[index].grad = torch.zeros_like(weights[index])
        stack.enter_context(self._updates.applying(optimizer))
        standing_in = parameters_of([optimizer]) if idle else []
        for index in idle:
            weights[index].grad = None
            standing_in[index].grad = None

    def _unobserved(self) -> AbstractContextManager[Any]:
        step = self._session.current
        return nullcontext() if step is None else step.unobserved()

    def _may_skip_reading(self, scaler: GradScaler, optimizer: Optimizer) -> bool:
        """``scaler.step`` stalls the device to learn whether the gradients are finite, which the guard knows."""
        plain = type(scaler).step is GradScaler.step and not private_training.unscales_by_itself(optimizer)
        return plain and self._gradients_stay_finite
