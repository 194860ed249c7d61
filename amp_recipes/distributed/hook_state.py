"""Keep a failed step out of what DDP's communication hook remembers, such as the error that it feeds back."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

from amp_recipes.incident import UsageError
from amp_recipes.snapshot.reach import Reach
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.snapshot.slots import Closure, Slot
from amp_recipes.torch_hooks import private_ddp

_STEPS_TO_SETTLE = 2  # a new reducer changes its buckets after its first step


class HookState:
    """The state that a hook was registered with, and all that its function holds or names.

    PowerSGD's is as large as the gradients and can start afresh, so it is reset. Any other is copied before each step.
    """

    def __init__(self, hook: Any, state: Any, model: nn.Module) -> None:
        if private_ddp.steps_an_optimizer(hook):
            raise UsageError(
                "DDP's communication hook updates the weights during the backward pass, before the guard can check "
                "the gradients, and that cannot be undone. Step an ordinary optimizer after the backward pass."
            )
        self._model = model
        self._power_sgd = state if isinstance(state, PowerSGDState) else None
        self._state = None if isinstance(state, PowerSGDState | dist.ProcessGroup) else state
        reach = Reach(hook, Closure(hook), {})
        self._reached = [*reach.variables.values(), *reach.attributes.values()]
        self._first = self._copy(reached=[])  # what the function names may be the loop's, which goes on
        self._latest = self._copy(self._reached)

    def keep(self) -> None:
        """Copy the state before a step."""
        self._latest = self._copy(self._reached)

    def restore(self) -> None:
        """Undo what the step did to the state."""
        self._latest.restore()
        if (state := self._power_sgd) is not None:
            for by_bucket in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                by_bucket.clear()

    def restart(self) -> None:
        """Reset the state for a new reducer, whose buckets are at first those with which the run began."""
        self._latest = self._first
        self.restore()
        if (state := self._power_sgd) is not None:
            state.start_powerSGD_iter = max(state.start_powerSGD_iter, state.iter + _STEPS_TO_SETTLE)

    def _copy(self, reached: list[Slot]) -> SavedObjects:
        if self._state is None and not reached:
            return SavedObjects()
        saved = SavedObjects(spared=self._model.parameters())
        saved.keep(self._state)
        for slot in reached:
            saved.keep_slot(slot)
            saved.keep(slot.read(), library_objects=False)
        saved.seal()
        return saved
