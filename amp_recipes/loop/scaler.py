"""The updates of a plain loop: a `GradScaler` that reports to the session."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.engine.session import Session
from amp_recipes.incident import UsageError
from amp_recipes.loop.loop import Loop
from amp_recipes.loop.protected_call import ProtectedCall
from amp_recipes.loop.saved_state import SavedState
from amp_recipes.numerics import finite
from amp_recipes.run.host import PlainHost
from amp_recipes.run.state_format import KEY, check_scaler
from amp_recipes.run.support import check_optimizer
from amp_recipes.snapshot.gradients import gradients_of, match_gradient_dtypes, parameters_of, widen_gradients
from amp_recipes.torch_hooks import private_training


@dataclass
class _PendingUpdate:
    """One optimizer's way to its next update.

    Attributes:
        batches: The loop's count at its last update; ``counted`` likewise.
        size: How many weights it had then.
        due: Whether it has anything to apply. None until that is asked.
        checked: Whether the guard's check still vouched for the gradients at that time.
    """

    batches: int = 0
    counted: int = 0
    size: int = -1
    due: bool | None = None
    checked: bool = False
    unscaled: bool = False


class GuardScaler(GradScaler):
    """It does nothing for an optimizer whose batches were all skipped, and lets masters stand in for half weights.

    The arithmetic is that of ``inner``, an ordinary scaler, whose attributes show through.
    """

    sees_direct_steps = True

    def __init__(self, session: Session, *, host: PlainHost, loop: Loop, state: SavedState) -> None:
        self._session = session
        self._host = host
        self._loop = loop
        self._state = state

    def start(self, inner: GradScaler) -> None:
        """The session has started, for the first time or with a model that was moved, cast or wrapped since."""
        self._inner = inner
        self._pending: WeakKeyDictionary[Optimizer, _PendingUpdate] = WeakKeyDictionary()
        self._latest: Optimizer | None = None  # kept alive, since its update is checked later
        self._host.optimizers = self._pending
        self._numbered_at = 0
        self._direct_step = ExitStack()
        self._inner_needs_update = False
        self._surely_finite = True
        self._stepping = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._inner,)  # a copy has no guard, so it is an ordinary scaler

    @override
    @torch.compiler.disable
    def scale(self, outputs: Any) -> Any:
        self._loop.refuse_if_closed()
        step = self._session.current
        if step is None or not isinstance(step.work, ProtectedCall):
            self._loop.warn_of_no_protection()
            return self._inner.scale(outputs)
        return step.work.scaled.scale(step, outputs, self._inner.scale)

    @override
    def unscale_(self, optimizer: Optimizer) -> None:
        if self._begin(optimizer, "scaler.unscale_").due:
            self._unscale(optimizer)
        if self._loop.skipped:
            self._loop.zeros.give(parameters_of([optimizer]))

    @override
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        update = self._begin(optimizer, "scaler.step", has_closure=bool(args or kwargs))
        try:
            if not update.due:
                return None
            self._stepping = True
            self._state.restore_optimizer(optimizer)
            with self._session.updates.applying(optimizer):
                result = self._apply(optimizer, update, *args, **kwargs)
            self._session.updates.finish(optimizer)
            return result
        finally:
            self._stepping = False
            self._end(optimizer, update)

    @override
    def update(self, new_scale: float | Tensor | None = None) -> None:
        self._refuse_inside("scaler.update")
        if self._inner_needs_update:
            self._inner.update(new_scale)
            self._session.updates.count(surely_finite=self._surely_finite and new_scale is None)
        elif new_scale is not None and self._session.precision.scale is not None:
            self._session.precision.scale.set(float(new_scale))
        self._inner_needs_update = False
        self._surely_finite = True
        for update in self._pending.values():  # a loop may unscale, and then choose not to step
            update.due = None
            update.unscaled = False

    @override
    def is_enabled(self) -> bool:
        return self._inner.is_enabled()

    @override
    def get_scale(self) -> float:
        step = self._session.current
        scale = self._session.precision.scale
        if step is not None and not step.evaluating:
            return step.scale
        return scale.value if scale else 1.0

    @override
    def set_growth_factor(self, new_factor: float) -> None:
        self._change(growth_factor=new_factor)

    @override
    def set_backoff_factor(self, new_factor: float) -> None:
        self._change(backoff_factor=new_factor)

    @override
    def set_growth_interval(self, new_interval: int) -> None:
        self._change(growth_interval=new_interval)

    @override
    def state_dict(self) -> dict[str, Any]:
        """An ordinary scaler's, which ignores the one further key: the guard's whole state."""
        return {**self._inner.state_dict(), KEY: self._state.save()}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        scale = {k: v for k, v in state_dict.items() if k != KEY} if isinstance(state_dict, Mapping) else state_dict
        if scale != {}:  # a disabled scaler's is empty
            check_scaler(scale)
        if KEY in state_dict:
            self._state.load(state_dict[KEY])
        if scale:
            self._state.load_scale(scale)

    def before_direct_step(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        """Called before any optimizer of the process steps."""
        if self._stepping or self._session.closed or not self.sees_direct_steps:
            return
        if not self._loop.holds_any(parameters_of([optimizer])):
            return
        update = self._begin(optimizer, f"{type(optimizer).__name__}.step", has_closure=has_closure)
        scaled = self.is_enabled() and not update.unscaled
        has_masters = self._session.precision.needs_masters(optimizer)
        if update.due and update.batches != self._loop.batches and (scaled or has_masters):
            raise UsageError(
                f"{type(optimizer).__name__}.step was called directly, which leaves out the guard's "
                f"{'loss scale' if scaled else 'master weights'}. "
                "Write guard.scaler.step(optimizer), and then guard.scaler.update()."
            )
        if not update.due:
            optimizer.zero_grad()  # so that it has nothing to apply
        self._direct_step.close()  # if the last one raised
        self._state.restore_optimizer(optimizer)
        self._session.updates.begin_direct_step(self._direct_step, optimizer)

    def after_direct_step(self, optimizer: Optimizer) -> None:
        if not self._stepping and (update := self._pending.get(optimizer)) is not None and update.due is not None:
            self._direct_step.close()
            self._session.updates.finish(optimizer)
            self._end(optimizer, update)

    def _begin(self, optimizer: Optimizer, call: str, *, has_closure: bool = False) -> _PendingUpdate:
        self._refuse_inside(call)
        loop = self._loop
        weights = parameters_of([optimizer])
        loop.zeros.take_back(weights)
        loop.zeros.inside_closure = has_closure
        if (update := self._pending.get(optimizer)) is None:
            check_optimizer(optimizer, masters=self._session.precision.needs_masters(optimizer))
            update = _PendingUpdate()
            self._pending[optimizer] = update
        if update.due is None:
            has_gradients = next(gradients_of(weights), None) is not None
            if update.batches == loop.batches:  # its gradients come from elsewhere, or its closure will make them
                update.due = has_gradients or not self.is_enabled()
                if has_gradients and not has_closure:
                    self._loop.warn_of_no_protection()
            else:
                # With several optimizers, the batch that counted may have been another one's.
                any_left = any(map(finite.peak, gradients_of(weights))) if loop.skipped else has_gradients
                update.due = loop.counted > update.counted and any_left
            is_fresh = self.is_enabled() and update.batches != loop.batches
            update.checked = is_fresh and loop.has_checked(list(gradients_of(weights)))
            self._surely_finite &= update.checked or not update.due
        if update.size != len(weights):
            update.size = len(weights)
            loop.adopt(weights)
        return update

    def _end(self, optimizer: Optimizer, update: _PendingUpdate) -> None:
        loop = self._loop
        self._latest = optimizer
        loop.updated = bool(update.due)
        loop.zeros.inside_closure = False
        if loop.skipped and not update.due:
            loop.zeros.give(parameters_of([optimizer]))
        update.batches = loop.batches
        update.counted = loop.counted
        update.due = None
        update.unscaled = False
        if self._numbered_at != loop.batches:  # two optimizers that step for one batch make one step
            self._numbered_at = loop.batches
            self._host.step += 1

    def _unscale(self, optimizer: Optimizer) -> None:
        if not self.is_enabled():
            return
        # An ordinary scaler refuses fp16 gradients, and with masters they are meant to be clipped in fp32.
        widen_gradients(parameters_of([optimizer]))
        self._inner.unscale_(optimizer)
        self._pending[optimizer].unscaled = True
        self._inner_needs_update = True
        if self._session.precision.masters is None:
            match_gradient_dtypes(parameters_of([optimizer]))

    def _apply(self, optimizer: Optimizer, update: _PendingUpdate, *args: Any, **kwargs: Any) -> Any:
        fused = private_training.unscales_by_itself(optimizer)
        if not (update.unscaled or fused):
            self._unscale(optimizer)
        self._inner_needs_update = self.is_enabled()
        if update.checked and not fused and "closure" not in kwargs:
            return optimizer.step(*args, **kwargs)  # the scaler would stall the device to learn what the guard knows
        return self._inner.step(optimizer, *args, **kwargs)

    def _change(self, **settings: float) -> None:
        if self._session.precision.scale is not None:
            self._session.precision.scale.load_state_dict({**self._inner.state_dict(), **settings})

    def _refuse_inside(self, call: str) -> None:
        self._loop.refuse_if_closed()
        if self._session.current is not None:
            raise UsageError(
                f"{call} was called inside a protected function, which may run several times for a batch. Keep the "
                "forward and backward passes in it, and move unscaling, clipping and the update after it."
            )
