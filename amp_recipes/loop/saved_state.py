"""What a plain loop saves of its guard: the record, and the fp32 values that loading would round."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.engine.host import PlainHost
from amp_recipes.engine.journal import Journal
from amp_recipes.engine.shard_check import ShardCheck
from amp_recipes.engine.state_format import checked_record
from amp_recipes.incident import NumericsError
from amp_recipes.loop.loop import Loop
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.sharding import units_of


class SavedState:
    """It may be loaded before or after the model's state and the optimizer's, which have the last word."""

    def __init__(self, host: PlainHost, journal: Journal) -> None:
        self._host = host
        self._journal = journal
        self._record = journal.record
        self._loaded: dict[str, Mapping[str, Tensor]] = {}  # optimizer state that waits for its optimizer, by weight
        self._seen: WeakKeyDictionary[Optimizer, object] = WeakKeyDictionary()  # each `state`, which loading replaces

    def follow(self, loop: Loop) -> None:
        self._loop = loop
        self._engine = loop.engine
        self._model = loop.engine.state.tree.root
        self._shards = ShardCheck(loop.engine, self._host, self._journal) if units_of(self._model) else None

    def refuse_ruined_weights(self) -> None:
        if self._record.ruined_by is not None:
            raise NumericsError(self._record.ruined_by)
        if not self._loop.closed:
            self._engine.updates.check.check_weights_now(alone=True)  # as a rule only rank zero saves
            if self._shards is not None:
                self._shards.refuse_bad_shards()

    def save(self) -> dict[str, Any]:
        self.refuse_ruined_weights()
        precision = self._engine.precision
        record = self._record
        if not self._loop.closed:
            precision.save_scale()
        masters = record.masters.exact_values(self._model, precision.pins.widened())
        states = {id(weight): state for each in self._host.optimizers for weight, state in each.state.items()}
        exact = {
            name: {
                key: value.cpu()  # accelerate would load it onto the device of rank zero, on every rank
                for key, value in states[id(weight)].items()
                if isinstance(value, Tensor) and value.dtype == torch.float32
            }
            for name, weight in self._model.named_parameters()
            if name in masters and id(weight) in states
        }
        further = {"step": self._host.step, "masters": masters, "optimizer_state": {**exact, **self._loaded}}
        return {**self._engine.divergence.state_dict(), **further}

    def load(self, state: Mapping[str, Any]) -> None:
        self._loop.refuse_if_closed()
        state = checked_record(state, "The guard's state", "leave it out to go on without its pins")
        self._record.begin_run(self._model)
        self._record.load_state_dict(state)
        self._host.step = state.get("step", 0)
        self._loaded = dict(state.get("optimizer_state", {}))
        self._seen.clear()
        if self._shards is not None:
            self._shards.forget()
        self._engine.precision.pins.remove()  # so that the widened weights take their masters too
        self._record.masters.offer_state(self._model, state.get("masters", {}))
        self._engine.follow_record()
        self._journal.resume()

    def load_scale(self, state: Mapping[str, Any]) -> None:
        """Take over from an ordinary scaler."""
        if self._engine.precision.scale is not None:
            self._record.loss_scale = dict(state)
            self._engine.follow_record()

    def restore_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer casts the state that it loads to its weights' dtype, in which Adam's squares are zero."""
        if self._seen.get(optimizer) is optimizer.state:
            return
        self._seen[optimizer] = optimizer.state
        rounded = False
        for name, weight in self._model.named_parameters():
            state = optimizer.state.get(weight, {})
            saved = self._loaded.pop(name, {}) if state else {}
            for key, value in state.items():
                if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                    if key in saved and torch.equal(saved[key].to(value), value):
                        state[key] = saved[key].to(value.device, copy=True)
                    else:
                        rounded = True
        self._engine.divergence.before_update()  # the masters are about to stand in for the weights
        if rounded and self._engine.precision.masters is not None:
            self._loop.warn_once(
                "The optimizer's state was loaded in half precision, which may have rounded much of it to zero. "
                "Save and load guard.state_dict() or the scaler's with it: those keep it in fp32."
            )
