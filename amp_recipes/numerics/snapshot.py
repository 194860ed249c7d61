"""What a step may change in the model, the batch and the random generators, and the way back."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics import finite, torch_private
from amp_recipes.numerics.memento import BATCH, MODULE, Memento
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.nested import ATOMS
from amp_recipes.numerics.ops import written_tensors
from amp_recipes.numerics.random_state import RandomState
from amp_recipes.numerics.rewinding import RewindableIterator, is_plain_iterator

_NOT_STATE = torch_private.MODULE_INTERNALS | torch_private.METRIC_INTERNALS


class Slot(NamedTuple):
    """A place in a module that holds a tensor, which the step may write to or replace."""

    name: str
    holder: dict[str, Any]
    key: str


class ModelState:
    """Knows where a model keeps state, so that a snapshot need not walk the model.

    Attributes:
        exempt: Names of buffers that are non-finite by design, such as masks, and are not checked.
        written: Parameters and large tensors that a step was seen to write to. Only those are copied.
    """

    def __init__(self, tree: ModuleTree, device: torch.device, constants: Collection[str] = ()) -> None:
        self.tree, self.device = tree, device
        self.exempt: set[str] = set()
        self.written: dict[int, Tensor] = {}
        self._not_state = _NOT_STATE | set(constants)
        self.refresh()

    def refresh(self) -> None:
        """Look at the model again: it may have new modules."""
        self.tree.refresh()
        # torch's own layers keep their state in buffers.
        custom = [(path, m) for path, m in self.tree.modules.items() if not type(m).__module__.startswith("torch.nn.")]
        self._attributes = [vars(module) for _, module in custom]
        customised = {path for path, _ in custom}
        self._buffers = [
            (f"{path}." if path else "", torch_private.own_buffers(module))
            for path, module in self.tree.modules.items()
            if path in customised or torch_private.own_buffers(module)
        ]
        self._metrics = [
            Slot(f"{path}.{key}", vars(module), key)
            for path, module in custom
            for key in torch_private.metric_state_names(module)
        ]

    def snapshot(self, batch: Any) -> Snapshot:
        memento, buffers, iterators = Memento(), [], []
        # A compiled kernel writes where no observer sees it, so there even large buffers are copied.
        buffer_reach = BATCH if self.tree.compiled else MODULE
        memento.keep(batch, BATCH)
        for tensor in self.written.values():
            memento.keep(tensor, BATCH)
        for slot in self._metrics:
            if isinstance(state := slot.holder[slot.key], Tensor):
                memento.keep(state, BATCH)
        for prefix, holder in self._buffers:
            memento.keep_entries(holder)
            for key, buffer in holder.items():
                memento.keep(buffer, buffer_reach)
                buffers.append(Slot(prefix + key, holder, key))
        for attributes in self._attributes:
            for key in attributes.keys() - self._not_state:
                kind: type = type(attributes[key])
                if kind in ATOMS:
                    continue
                if is_plain_iterator(kind):  # a second stream of batches
                    attributes[key] = RewindableIterator(attributes[key], self.device)
                    iterators.append((Slot(key, attributes, key), attributes[key]))
                else:
                    memento.keep(attributes[key], MODULE)
            memento.keep_entries(attributes)
        memento.seal()
        return Snapshot(self, memento, buffers, self._metrics, iterators)


class Snapshot:
    """The state before one step."""

    def __init__(
        self,
        state: ModelState,
        memento: Memento,
        buffers: list[Slot],
        metrics: list[Slot],
        iterators: list[tuple[Slot, RewindableIterator]],
    ) -> None:
        self.memento = memento
        self.random = RandomState(state.device)
        self._state, self._iterators = state, iterators
        self._buffers = [(slot, slot.holder[slot.key]) for slot in buffers]
        self._metrics = [(slot, slot.holder[slot.key]) for slot in metrics]

    def restore(self) -> None:
        self.memento.restore()
        self.random.restore()
        for _, iterator in self._iterators:
            iterator.rewind()

    def release(self) -> None:
        """Give the model its own iterators back, once the step is over."""
        for slot, iterator in self._iterators:
            if slot.holder.get(slot.key) is iterator:
                slot.holder[slot.key] = iterator.source

    def drawn(self) -> dict[str, Any]:
        """What the step has taken from the model's iterators."""
        return {f"next(self.{slot.key})": iterator.items for slot, iterator in self._iterators}

    def checked(self, *, metrics: bool) -> list[Tensor]:
        """The buffers, and perhaps the metrics' states, as they are now."""
        return [now for _, _, now in self._changeable(metrics)]

    def spoilt(self, *, metrics: bool) -> dict[str, Tensor]:
        """Those that the step made non-finite. Those that would raise the alarm at every step become exempt."""
        found = {}
        for name, before, now in self._changeable(metrics):
            if not all(math.isfinite(witness) for witness in finite.witnesses([before])):
                self._state.exempt.add(name)
            elif not finite.is_finite(now):
                found[name] = now
        return found

    def restore_spoilt_metrics(self) -> None:
        """Take this step out of each metric that it made non-finite."""
        names = self.spoilt(metrics=True)
        holders = {id(slot.holder) for slot, _ in self._metrics if slot.name in names}
        for slot, tensor in self._metrics:
            if id(slot.holder) in holders and (before := self.memento.value_of(tensor)) is not None:
                slot.holder[slot.key] = before.clone()

    @contextmanager
    def learning_writes(self, spared: Iterable[Tensor] = ()) -> Iterator[None]:
        """Find the parameters and large tensors that a step writes to, and copy each before it is first written.

        Args:
            spared: Tensors whose changes are never undone.
        """
        spared_ids = {id(tensor) for tensor in spared}
        watched = [
            (tensor, tensor.data)
            for _, _, tensor in self._state.tree.named_state()
            if finite.is_dense(tensor) and id(tensor) not in spared_ids and self.memento.value_of(tensor) is None
        ]
        try:
            with _CopyOnWrite([tensor for tensor, _ in watched], self._remember):
                yield
        finally:
            for tensor, data in watched:
                if tensor.data_ptr() != data.data_ptr():  # as in `weight.data = ...`
                    self._remember(tensor, data)

    def _remember(self, tensor: Tensor, value: Tensor) -> None:
        if id(tensor) not in self._state.written:
            self._state.written[id(tensor)] = tensor
            self.memento.keep_value(tensor, value)

    def _changeable(self, metrics: bool) -> Iterator[tuple[str, Tensor, Tensor]]:
        for slot, tensor in self._buffers + self._metrics if metrics else self._buffers:
            before, now = self.memento.value_of(tensor), slot.holder.get(slot.key)
            if before is not None and isinstance(now, Tensor) and slot.name not in self._state.exempt:
                yield slot.name, before, now


class _CopyOnWrite(torch_private.OpObserver):
    def __init__(self, tensors: list[Tensor], remember: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._remember = remember
        self._by_storage: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            self._by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in written_tensors(op, args, kwargs):
            for tensor in self._by_storage.pop(target.untyped_storage().data_ptr(), ()):
                self._remember(tensor, tensor.detach().clone())
        return op(*args, **kwargs)
