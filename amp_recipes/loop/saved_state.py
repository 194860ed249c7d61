"""What a plain loop saves of its guard: the record, and the fp32 values that loading would round.

Beside the fields of a `RunState` it stores ``step``, the count of updates; ``masters``, by ``state_dict`` name, or for
the lean update ``remainders``; and the fp32 ``optimizer_state`` of those weights.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.engine.session import Session
from amp_recipes.loop.loop import Loop
from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.precision.masters.optimizer_state import restore_wide
from amp_recipes.run.host import PlainHost
from amp_recipes.run.state_format import checked_record
from amp_recipes.torch_hooks.patching import assigned


class SavedState:
    """It may be loaded before or after the model's state and the optimizer's, which have the last word."""

    def __init__(self, session: Session, host: PlainHost, loop: Loop) -> None:
        self._session = session
        self._host = host
        self._loop = loop
        self._record = session.record
        self._loaded: dict[str, Mapping[str, Tensor]] = {}  # optimizer state that waits for its optimizer, by weight
        self._seen: WeakKeyDictionary[Optimizer, object] = WeakKeyDictionary()  # each `state`, which loading replaces
        self._with_optimizer_state = True

    @property
    def _model(self) -> nn.Module:
        return self._session.state.tree.root

    def save(self) -> dict[str, Any]:
        self._session.refuse_ruined_weights()
        masters = self._record.masters.state_dict(self._model, self._session.precision.pins.widened())
        wide = self._wide_state() if self._with_optimizer_state else {}
        further = {"step": self._host.step, **masters, "optimizer_state": {**wide, **self._loaded}}
        return {**self._session.state_dict(), **further}

    def without_optimizer_state(self) -> AbstractContextManager[None]:
        """For a host that stores the optimizers in other files, and loads them whole."""
        return assigned(self, _with_optimizer_state=False)

    def load(self, state: Mapping[str, Any]) -> None:
        self._loop.refuse_if_closed()
        state = checked_record(state, "The guard's state", "leave it out to go on without its pins")
        self._record.begin_run(self._model)
        self._record.load_state_dict(state)
        self._host.step = state.get("step", 0)
        self._loaded = dict(state.get("optimizer_state", {}))
        self._seen.clear()
        self._session.precision.pins.remove()  # so that the widened weights take their masters too
        self._record.masters.load_state_dict(self._model, state)
        self._session.follow_record()
        self._session.journal.resume()

    def load_scale(self, state: Mapping[str, Any]) -> None:
        """Take over from an ordinary scaler."""
        if self._session.precision.scale is not None:
            self._record.loss_scale = dict(state)
            self._session.follow_record()

    def restore_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer casts the state that it loads to its weights' dtype, in which Adam's squares are zero."""
        if self._seen.get(optimizer) is optimizer.state:
            return
        self._seen[optimizer] = optimizer.state
        rounded = False
        for name, weight in self._model.named_parameters():
            state = optimizer.state.get(weight, {})
            if state:
                restore_wide(state, self._loaded.pop(name, {}))
            rounded |= any(isinstance(value, Tensor) and value.dtype in HALF_DTYPES for value in state.values())
        if rounded and self._session.precision.brings_autocast:
            self._loop.warn_once(
                "The optimizer's state was loaded in half precision, which may have rounded much of it to zero. "
                "Save and load guard.state_dict() or the scaler's with it: those keep it in fp32."
            )

    def _wide_state(self) -> dict[str, dict[str, Tensor]]:
        """The optimizers' own tensors and no copies, so that a file that holds both stores them once."""
        precision = self._session.precision
        widened = set(map(id, precision.pins.widened()))
        states = {id(weight): state for each in self._host.optimizers for weight, state in each.state.items()}
        found = {}
        for name, weight in self._model.named_parameters():
            if id(weight) in states and is_dense(weight) and (weight.dtype in HALF_DTYPES or id(weight) in widened):
                tensors = {key: value for key, value in states[id(weight)].items() if isinstance(value, Tensor)}
                found[name] = {key: t for key, t in tensors.items() if t.dtype == torch.float32 and key != "step"}
        return {name: tensors for name, tensors in found.items() if tensors}
