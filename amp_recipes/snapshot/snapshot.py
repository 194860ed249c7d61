"""What one step may change in the model, its companions, the batch and the random generators, and the way back."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import running_statistics, written_tensors
from amp_recipes.snapshot.companions import Entry
from amp_recipes.snapshot.graph_inputs import GraphInput, has_graph
from amp_recipes.snapshot.hooks import remove_users_hooks
from amp_recipes.snapshot.iterators import RewindableIterator, is_plain_iterator
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.outside_state import OutsideState
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.snapshot.scan import Part, ScanResult
from amp_recipes.snapshot.settled import SettledModules
from amp_recipes.snapshot.slots import Slot, places_in
from amp_recipes.torch_hooks import private_autograd, private_ops, private_tensors


class Snapshot:
    """The state before one step.

    Args:
        entry: The step's function, and the parts of its batch, which are restored with all that is in them.
        spared: Objects whose changes are never undone.

    Attributes:
        left: The names of what the first attempt may have changed for good, because there was no copy of it.
        was_restored: Whether a run has been undone.
    """

    def __init__(self, state: ModelState, entry: Entry, *, training: bool, spared: Iterable[Any] = ()) -> None:
        self._state = state
        self._training = training
        self.memento = SavedObjects([*state.spared, *spared])
        self.left: dict[str, None] = {}
        self._scan: ScanResult | None = None
        self._written: list[tuple[Part, int]] = []  # by the first attempt, each with its stamp from before
        self._attempted = False
        self._has_failed = False
        self._watched = False
        self._has_outside_tensors = False
        self.was_restored = False
        self._stale_hooks = range(0)
        self._iterators: list[tuple[str, Slot, RewindableIterator]] = []
        self.outside = OutsideState(state, entry)  # first, since it may find further modules
        scan_is_due = state.begin_step(training=training)
        is_surveyed = state.follow_settled(survey=scan_is_due or self.outside.is_looked_at)
        self._settled: SettledModules | None = state.settled
        self._weights = state.weights  # a recovery makes the state's anew
        self._quiet_weights = state.weights.quiet
        self.random = RandomState(*state.devices)
        attributes = state.attributes(settled=False)
        self._stand_in_for_iterators(attributes, prefix="self.")
        self._stand_in_for_iterators(self.outside.iterators)
        self._graph_inputs: dict[int, GraphInput] = {}
        self._take_in_arguments(entry)
        self.memento.held.update(id(iterator.source) for _, _, iterator in self._iterators)  # they only go forward
        for part in entry.inputs.values():
            self.memento.keep(part)
        buffers = state.buffers.keep(self.memento)
        self._buffers = buffers
        self._slots = buffers.slots + attributes
        others = [buffers.slots[index] for index in buffers.others]
        self._uncopied = state.weights.watched + state.keep(others + attributes, self.memento)
        if is_surveyed:
            self._take_in_the_rest(surveyed=True)
        if scan_is_due:
            self._scan = state.scan(self._slots, self.memento.held)
            left_out = state.keep(self._slots, self.memento)  # it may have found further changes
            self._uncopied = [part for part in state.weights.all + left_out if id(part.value) not in self.memento.held]
        self.memento.seal()
        self.outside.keep(spared=self.memento.held)
        self._watch_outside_tensors()
        self._metrics = [(slot, slot.holder[slot.key]) for slot in state.metrics]

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Wrap an attempt. In the first, find out which tensors without a copy the step writes to."""
        if self._attempted:
            yield
            return
        self._attempted = True
        tensors = list(map(attrgetter("value"), self._uncopied))
        if self._training and self._scan is not None:
            self._watched = self._state.steps == 1 or not all(tensor.requires_grad for tensor in tensors)
        self._watched |= self.outside.is_looked_at and self._has_outside_tensors
        before = private_tensors.stamps(tensors)
        try:
            with self.copying_on_write() if self._watched else nullcontext(), ExitStack() as hooks:
                for module in self._state.lazy:
                    if any(map(is_lazy, module.buffers(recurse=False))):
                        hooks.enter_context(module.register_forward_pre_hook(self._keep_new_buffers))
                yield
        finally:
            if (after := private_tensors.stamps(tensors)) != before:
                changed = zip(self._uncopied, before, after, strict=True)
                self._written = [(part, stamp) for part, stamp, now in changed if now != stamp]
                for part, _ in self._written:
                    self._state.changes.add(part)
            self.outside.learn()

    def note_broken_off(self, first_hook: int) -> None:
        """A run has raised, and so has not removed the hooks that it registered, from the one of that number on."""
        self._stale_hooks = range(first_hook, private_tensors.next_hook_number())

    @contextmanager
    def copying_on_write(self, unobserved: Callable[[], AbstractContextManager[Any]] = nullcontext) -> Iterator[None]:
        """Copy each tensor before it is first written. It slows every op, but sees writes through ``.data`` too.

        Args:
            unobserved: Hides the copying from a tracer that is running.
        """

        def keep(part: Part) -> None:
            with unobserved():
                self._keep_late(part, part.value.detach().clone())

        with unobserved():
            watched = [(part, part.value.data) for part in self._uncopied if id(part.value) not in self.memento.held]
        observer = _CopyOnWrite([part for part, _ in watched], keep)
        try:
            # Under a dispatch mode a few ops take another backward formula.
            with observer, private_autograd.around_backward(observer.set_aside):
                yield
        finally:
            for part, data in watched:
                if part.value.data_ptr() != data.data_ptr():  # as in `weight.data = ...`
                    self._keep_late(part, data)

    def restore(self, *, parameters: bool = True, random: bool = True) -> None:
        self.was_restored = True
        if self._stale_hooks:
            remove_users_hooks(self._state.tree.modules.values(), self._stale_hooks)
            self._stale_hooks = range(0)
        if self._attempted and self._settled is not None:  # no one has watched them, so this step may have written
            self.outside.repeated += self._weights.look()
        self._take_in_the_rest(surveyed=False)
        self.outside.restore()
        if self._attempted and not self._has_failed:
            self._has_failed = True
            self.outside.after_failure()
            self._watch_outside_tensors()
        self.memento.restore(parameters=parameters)
        for part, stamp in self._written:
            if id(part.value) not in self.memento.held and not self._state.scanner.restore_from_spare(
                part.value, stamp
            ):
                self.left[part.name] = None
        self._written = []
        if self._scan is None:  # from here on, the replays have the best copies that can be had
            self._scan = self._state.scan(self._slots, self.memento.held, after_failure=True)
            self.left.update(dict.fromkeys(part.name for part in self._scan.changed))
        else:
            self._scan.saved.restore(parameters=parameters)
        if random:
            self.random.restore()
        for graph_input in self._graph_inputs.values():
            graph_input.restore()
        for _, _, iterator in self._iterators:
            iterator.rewind()

    def release(self, *, skipped: bool = False) -> None:
        """End the step, and put the iterators back in their places."""
        if skipped:
            self.outside.move_on()
        for _, slot, iterator in self._iterators:
            iterator.release()
            if slot.read() is iterator:
                slot.write(iterator.source)
        for graph_input in self._graph_inputs.values():
            graph_input.release()
        self.outside.release()

    def drawn(self) -> dict[str, Any]:
        """Return what the step has taken from iterators."""
        return {f"next({name})": iterator.items for name, _, iterator in self._iterators}

    def checked(self, *, metrics: bool) -> list[Tensor]:
        """Return the buffers, and perhaps the metrics' states, as they are now."""
        return [now for _, _, now in self._changeable(metrics)]

    def checked_together(self, *, metrics: bool) -> list[Tensor]:
        """Return the values of :meth:`checked`, in few tensors."""
        exempt = self._state.exempt
        has_exempt = bool(exempt) and any(slot.name in exempt for slot in self._buffers.slots)
        if has_exempt or (joined := self._buffers.joined_now()) is None:
            return self.checked(metrics=metrics)
        return joined + [now for _, _, now in self._changeable(metrics, self._buffers.others)]

    def corrupt(self, *, metrics: bool) -> dict[str, Tensor]:
        """Return the buffers and metric states that the step made non-finite. Exempt those that were so before."""
        found = {}
        for name, tensor, now in self._changeable(metrics):
            before = self.memento.value_of(tensor)
            if before is not None and not all(map(math.isfinite, finite.finite_probes([before]))):
                self._state.exempt.add(name)
            elif not finite.is_finite(now):
                found[name] = now
        return found

    def restore_corrupt_metrics(self) -> None:
        """Take this step out of each metric that it made non-finite."""
        names = self.corrupt(metrics=True)
        holders = {id(slot.holder) for slot, _ in self._metrics if slot.name in names}
        for slot, tensor in self._metrics:
            if id(slot.holder) in holders and (before := self.memento.value_of(tensor)) is not None:
                slot.holder[slot.key] = before.clone()

    def _take_in_the_rest(self, *, surveyed: bool) -> None:
        """Add what seldom changes, and so is left out of a healthy step's snapshot."""
        if self._settled is not None:
            self._settled.keep(self.memento, surveyed=surveyed)
            self._settled = None
            self._uncopied = self._uncopied + self._quiet_weights

    def _take_in_arguments(self, entry: Entry) -> None:
        """See to those that a copy of their values would not restore."""
        places = list(entry.arguments)
        for name, part in entry.inputs.items():
            places += places_in(name, part, _is_more_than_values)
        self._stand_in_for_iterators(places)
        by_name = (Slot(name, entry.inputs, name) for name in entry.inputs if entry.arguments)
        for place in (*places, *by_name):
            if has_graph(tensor := place.read()):
                if id(tensor) not in self._graph_inputs:
                    self._graph_inputs[id(tensor)] = GraphInput(tensor)
                self._graph_inputs[id(tensor)].places.append(place)
        self.memento.held.update(self._graph_inputs)

    def _stand_in_for_iterators(self, slots: Iterable[Slot], prefix: str = "") -> None:
        """Have a second stream of batches give the same ones again in a replay."""
        for slot in slots:
            source = slot.read()
            kind: type = type(source)
            if is_plain_iterator(kind):
                known = (iterator for _, _, iterator in self._iterators if iterator.source is source)
                iterator = next(known, None) or RewindableIterator(source, self._state.device)
                slot.write(iterator)
                self._iterators.append((prefix + slot.name, slot, iterator))

    def _keep_new_buffers(self, module: nn.Module, _: Any) -> None:
        """A lazy module has just made them, in a hook of its own."""
        for buffer in module.buffers(recurse=False):
            if id(buffer) not in self.memento.copied and not is_lazy(buffer):
                self.memento.keep_value(buffer, buffer.detach().clone())

    def _watch_outside_tensors(self) -> None:
        if found := self.outside.take_tensors():
            known = {id(part.value) for part in self._uncopied} | self.memento.held
            new = [part for part in found if id(part.value) not in known]
            self._has_outside_tensors |= bool(new)
            self._uncopied += new

    def _keep_late(self, part: Part, value: Tensor) -> None:
        if id(part.value) in self.memento.held:
            return
        self._state.changes.add(part)
        self.memento.keep_value(part.value, value)
        # If a replay writes to it, so did the first attempt, unless its spare copy says otherwise.
        if not self._watched and self._scan is not None and id(part.value) not in self._scan.exact:
            self.left[part.name] = None

    def _changeable(self, metrics: bool, positions: list[int] | None = None) -> list[tuple[str, Tensor, Tensor]]:
        """Return the name of each slot whose tensor has a copy, that tensor, and the one that is in the slot now."""
        copied = self.memento.copied
        exempt = self._state.exempt
        _, slots, values, *_ = self._buffers
        buffers = [(slots[index], values[index]) for index in (range(len(slots)) if positions is None else positions)]
        return [
            (name, tensor, now)
            for (name, holder, key), tensor in (buffers + self._metrics if metrics else buffers)
            if id(tensor) in copied and isinstance(now := holder.get(key), Tensor) and name not in exempt
        ]


def _is_more_than_values(value: Any) -> bool:
    kind: type = type(value)
    return is_plain_iterator(kind) or has_graph(value)


class _CopyOnWrite(private_ops.OpObserver):
    def __init__(self, parts: list[Part], keep: Callable[[Part], None]) -> None:
        super().__init__()
        self._keep = keep
        self._by_storage: dict[int, list[Part]] = {}
        for part in parts:
            self._by_storage.setdefault(part.value.untyped_storage().data_ptr(), []).append(part)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in (*written_tensors(op, args, kwargs), *running_statistics(private_ops.op_name(op), args)):
            for part in self._by_storage.pop(target.untyped_storage().data_ptr(), ()):
                self._keep(part)
        return self.run(op, args, kwargs)
