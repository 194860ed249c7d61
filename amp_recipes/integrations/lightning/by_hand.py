"""Under manual optimization, the user's own calls of the scaler and of unwrapped optimizers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.engine.session import Session
from amp_recipes.integrations.lightning.manual import ManualWork
from amp_recipes.integrations.lightning.optimizer import OptimizerSteps, Route, do_nothing
from amp_recipes.integrations.lightning.package import class_of
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks.patching import assigned, patch


class ByHand:
    """It sends them the way of Lightning's own updates, which are made once for a batch and on good gradients.

    The gradients are unscaled after each backward pass, so ``unscale_`` has nothing left to do. The scaler is patched
    for the whole run, since a hook may finish what the step began.
    """

    def __init__(self, session: Session, optimizers: OptimizerSteps, patches: ExitStack) -> None:
        self._session = session
        self._optimizers = optimizers
        self._scaler = None if session.precision.scale is None else session.precision.scale.scaler
        self._unscaled: set[int] = set()  # the ids of optimizers, since the last `scaler.update`
        self._needs_update = False
        self._scaled_in_hook = False  # the guard sees no pass outside a step, so its gradients keep the scale
        self._in_manual_backward = False
        methods = {"scale": self._scale, "get_scale": self._get_scale, "update": self._update}
        methods |= {"unscale_": self._unscale, "step": self._step_through_scaler}
        if self._scaler is not None:
            for name, method in methods.items():
                patch(patches, self._scaler, name, torch.compiler.disable(method))

    @contextmanager
    def stepping(self, work: ManualWork) -> Iterator[None]:
        """Around a batch, with all its replays."""
        with ExitStack() as stack:
            for optimizer in work.optimizers:
                _patch_step(stack, optimizer, self._step)
            yield

    def manual_backward(self) -> AbstractContextManager[None]:
        """Around Lightning's own backward pass, whose call of the scaler is not the user's."""
        return assigned(self, _in_manual_backward=True)

    def end_abandoned_step(self) -> None:
        """An exception may have come between the user's ``scaler.step`` and ``scaler.update``."""
        if self._scaler is not None:
            self._scaler.update()

    def _scale(self, original: Callable[[Any], Any], outputs: Any) -> Any:
        step = self._session.current
        if self._in_manual_backward:
            return original(outputs)
        if step is None or not isinstance(step.work, ManualWork):
            self._scaled_in_hook = True
            return original(outputs)
        return step.work.scaled.scale(step, outputs, original)

    def _get_scale(self, original: Callable[[], float]) -> float:
        step = self._session.current
        return step.scale if step is not None and step.trial is not None and not step.evaluating else original()

    def _unscale(self, original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        if self._optimizers.updating:
            return original(optimizer)
        if not self._keeps_scale(optimizer):
            self._unscaled.add(id(optimizer))
        elif self._may_count():
            original(optimizer)
            self._needs_update = True

    def _step_through_scaler(
        self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if self._optimizers.updating:
            return original(optimizer, *args, **kwargs)
        if class_of(optimizer, "core.optimizer.LightningOptimizer") and not self._scaled_in_hook:
            return optimizer.step(*args, **kwargs)  # which comes to the scaler by itself

        def apply(optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
            self._needs_update = True
            closure()
            return original(optimizer, *args, **kwargs)

        self._unscaled.discard(id(optimizer))
        route = Route.DIRECT if self._keeps_scale(optimizer) else Route.SCALER
        return self._optimizers.update(apply, optimizer, do_nothing, route)

    def _update(self, original: Callable[..., None], new_scale: float | Tensor | None = None) -> None:
        if self._optimizers.updating:
            self._needs_update = False
            self._scaled_in_hook = False
            return original(new_scale)
        step = self._session.current
        self._unscaled.clear()
        if step is not None and step.trial is not None:
            return
        if self._needs_update or (new_scale is not None and self._may_count()):
            original(new_scale)
            self._session.updates.count(surely_finite=False)
        self._needs_update = False
        self._scaled_in_hook = False

    @torch.compiler.disable
    def _step(self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self._optimizers.updating:
            return original(*args, **kwargs)
        if args and callable(args[0]):
            return self._optimizers.update(
                lambda _, closure: original(closure, *args[1:], **kwargs), optimizer, args[0], Route.DIRECT
            )
        if callable(kwargs.get("closure")):
            return self._optimizers.update(
                lambda _, closure: original(*args, **kwargs | {"closure": closure}),
                optimizer,
                kwargs["closure"],
                Route.DIRECT,
            )
        if self._scaler is not None and id(optimizer) in self._unscaled:  # so that `scaler.update` counts it
            return self._scaler.step(optimizer, *args, **kwargs)
        return self._optimizers.update(
            lambda _, closure: original(*args, **kwargs), optimizer, do_nothing, Route.DIRECT
        )

    def _keeps_scale(self, optimizer: Optimizer) -> bool:
        """Whether the guard has left the gradients of ``optimizer`` as the scaler made them."""
        if (step := self._session.current) is None:
            return self._scaled_in_hook
        if isinstance(step.work, ManualWork) and step.work.keeps_scale:
            return True
        return set(map(id, step.gradients.weights)).isdisjoint(map(id, parameters_of([optimizer])))

    def _may_count(self) -> bool:
        step = self._session.current
        return step is None or step.may_count


def _patch_step(stack: ExitStack, optimizer: Optimizer, replacement: Callable[..., Any]) -> None:
    """As :func:`patch`, but the result is a method with the marks of the old one, both of which a scheduler needs."""
    original = optimizer.step
    patch(stack, optimizer, "step", replacement)

    @wraps(original)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, self, *args, **kwargs)

    vars(optimizer)["step"] = MethodType(step, optimizer)
