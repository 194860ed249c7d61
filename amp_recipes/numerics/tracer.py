"""Follow every non-finite value from the op that made it to wherever it ends up."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops, torch_private
from amp_recipes.numerics.meter import Meter
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.origin import Birth, Origin, Site
from amp_recipes.numerics.sites import Sites

Taint = tuple[Origin, ...]
_MOST_RECOMPUTED = 64  # each costs its op a second time


@dataclass
class _Call:
    op: Any
    name: str
    site: Site
    args: Any
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    before: dict[int, Tensor]  # by id, the values of the inputs that the op overwrites


class Tracer(torch_private.OpObserver):
    """A dispatch mode under which a non-finite tensor carries its origins: its taint. It changes no value.

    Attributes:
        born: Every origin so far, harmful or not.
        decided: Origins of values that an op such as ``argmax`` turned into something finite.
        last_seen: The taint that an op most recently read or wrote.
        raised: The exception that an op raised last, and what led to it.
    """

    def __init__(self, tree: ModuleTree, fields: Mapping[str, Tensor], meter: Meter) -> None:
        super().__init__()
        self.sites, self.meter = Sites(tree), meter
        self.born: list[Origin] = []
        self.decided: set[Origin] = set()
        self.last_seen: Taint = ()
        self.raised: tuple[BaseException, Taint] | None = None
        self._tree, self._fields = tree, fields
        self._taints: WeakKeyDictionary[Any, Taint] = WeakKeyDictionary()  # by storage, which views share
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def origins_of(self, tensor: Tensor, site: Site | None = None) -> Taint:
        """The taint of a tensor that is known to be non-finite; ``site`` is the op that reads it."""
        values = next(ops.dense_tensors([tensor]), None)
        if values is None:
            return ()
        storage = values.untyped_storage()
        if storage not in self._taints:
            self._taints[storage] = (self._from_outside(values, site or Site()),)
        return self._taints[storage]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return op(*args, **kwargs)
        name = torch_private.op_name(op)
        site = self.sites.here(name)
        arguments = list(ops.dense_tensors([*args, *kwargs.values()]))
        if torch_private.is_collective(op):
            self._mark_received(arguments, site)
            return op(*args, **kwargs)
        written = ops.written_tensors(op, args, kwargs)
        statistics = ops.running_statistics(name, args)
        overwritten = statistics + written if name in ops.OVERWRITING or not name.endswith("_") else []
        inputs = [t for t in arguments if t.is_floating_point() and not any(t is other for other in overwritten)]
        before = {id(t): t.detach().clone() for t in inputs if any(t is other for other in written)}
        call = _Call(op, name, site, args, kwargs, inputs, before)
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            self.raised = (error, self._inherited(call)[0] or (self._bear(Birth.RAISED, site),))
            raise
        if self._taints:
            self._note_reading(call)
        read = {id(tensor.untyped_storage()) for tensor in arguments}
        made = [t for t in ops.dense_tensors([result]) if id(t.untyped_storage()) not in read]
        if name == "lift_fresh":  # the op by which torch.tensor and from_numpy hand over their result
            made, call.inputs = arguments, []
        for position, output in enumerate((made or written) + statistics):
            if output.is_floating_point() or output.is_complex():
                self._look_at(output, position, call)
        return result

    def _look_at(self, output: Tensor, position: int, call: _Call) -> None:
        storage = output.untyped_storage()
        if call.name in ops.UNINITIALISED:
            unwritten = Origin(Birth.LITERAL, call.site, len(self.born), "inf", finite.dtype_name(output.dtype))
            self._taints[storage] = (unwritten,)
            return
        low, high = finite.extremes(output)
        backward = torch_private.running_node() is not None
        self.meter.note(call.site, output, low, high, backward=backward)
        whole = output.numel() * output.element_size() >= storage.nbytes()
        if math.isfinite(low) and math.isfinite(high):
            if whole:
                self._taints.pop(storage, None)
            if backward and position == 0:
                self.meter.count_underflow(call.op, call.args, call.kwargs, output)
            return
        taint, kinds_read = self._inherited(call)
        if (origin := self._made_by(call, output, position, taint, kinds_read)) is not None:
            taint += (origin,)
        self._taints[storage] = self.last_seen = _merge(taint, () if whole else self._taints.get(storage, ()))

    def _inherited(self, call: _Call) -> tuple[Taint, set[str]]:
        taint: Taint = ()
        kinds: set[str] = set()
        for tensor in call.inputs:
            if found := finite.non_finite_kinds(values := call.before.get(id(tensor), tensor)):
                if values is not tensor and tensor.untyped_storage() not in self._taints:
                    self._taints[tensor.untyped_storage()] = (self._from_outside(tensor, call.site, values),)
                taint, kinds = _merge(taint, self.origins_of(tensor, call.site)), kinds | found
        return taint, kinds

    def _made_by(self, call: _Call, output: Tensor, position: int, taint: Taint, read: set[str]) -> Origin | None:
        """A new origin, if the op made a non-finite value of its own and did not merely pass one on."""
        kinds = finite.non_finite_kinds(output)
        if not taint and call.name == "lift_fresh":
            outside = self._from_outside(output, call.site)
            if outside.name is not None:
                return outside
        literals = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, float) and not math.isfinite(a)]
        if call.name == "lift_fresh" or (literals and not (kinds - read - set(map(_kind_of, literals)))):
            new = kinds - read
            return self._bear(Birth.LITERAL, call.site, output, finite.worst(new)) if new else None
        if taint:
            weighs_masks = "softmax" in call.name or "attention" in call.name
            from_mask = all(o.innocent and (o.birth is Birth.LITERAL or weighs_masks) for o in taint)
            kinds -= read
            if not kinds or not (from_mask or read == {"NaN"}):  # NaN never becomes inf, so an inf is the op's own
                return None
        origin = self._bear(Birth.COMPUTED, call.site, output, finite.worst(kinds))
        self.born[-1] = origin = self._recomputed(origin, call, output, position)
        return origin

    def _recomputed(self, origin: Origin, call: _Call, output: Tensor, position: int) -> Origin:
        inputs = [call.before.get(id(tensor), tensor) for tensor in call.inputs]
        origin = replace(origin, inputs=tuple(f"{finite.dtype_name(t.dtype)}{list(t.shape)}" for t in inputs))
        if origin.order >= _MOST_RECOMPUTED or output.dtype == torch.float64 or output.is_complex():
            return origin
        wider = ops.run_wider(call.op, call.args, call.kwargs, call.before)
        if position >= len(wider):
            return origin
        true_peak = finite.peak(wider[position])
        # The margin leaves results that rounding may have pushed over the limit to the cause `precision`.
        fits = true_peak < 0.9 * torch.finfo(output.dtype).max
        miscomputed = fits and not ops.may_overflow_inside(call.op, inputs, output.dtype)
        return replace(origin, true_peak=true_peak, miscomputed=miscomputed)

    def _bear(self, birth: Birth, site: Site, tensor: Tensor | None = None, value: str = "NaN") -> Origin:
        origin = Origin(birth, site, len(self.born), value, backward=torch_private.running_node() is not None)
        if tensor is not None:
            origin = replace(origin, dtype=finite.dtype_name(tensor.dtype), device=str(tensor.device))
        self.born.append(origin)
        return origin

    def _from_outside(self, tensor: Tensor, site: Site, values: Tensor | None = None) -> Origin:
        """The origin of a non-finite tensor that no traced op made."""
        value = finite.worst(finite.non_finite_kinds(tensor if values is None else values) or {"NaN"})
        birth, name = Birth.DATA, next((n for n, field in self._fields.items() if _overlap(field, tensor)), None)
        if name is None:
            for path, held_name, held in self._tree.named_state():
                if _overlap(held, tensor):
                    birth, name, site = Birth.STATE, held_name, replace(site, module=path)
                    break
        origin = replace(self._bear(birth, site, tensor, value), name=name)
        self.born[-1] = origin
        return origin

    def _note_reading(self, call: _Call) -> None:
        for tensor in call.inputs:
            taint = self._taints.get(tensor.untyped_storage(), ())
            if any(not origin.innocent and origin.birth is not Birth.RECEIVED for origin in taint):
                self.last_seen = taint
                if call.name in ops.DECIDING and not finite.is_finite(tensor):
                    self.decided.update(taint)

    def _mark_received(self, tensors: list[Tensor], site: Site) -> None:
        # The result may still be on its way, so every tensor of the call is suspect; a taint counts only if non-finite.
        taint: Taint = (Origin(Birth.RECEIVED, site, len(self.born)),)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        for tensor in floats:
            if not finite.is_finite(tensor):
                taint = _merge(taint, tuple(o for o in self.origins_of(tensor, site) if not o.innocent))
        for tensor in floats:
            self._taints[tensor.untyped_storage()] = taint


def _kind_of(number: float) -> str:
    return "NaN" if math.isnan(number) else str(number)


def _merge(first: Taint, second: Taint) -> Taint:
    return first + tuple(origin for origin in second if not any(origin is other for other in first))


def _overlap(held: Tensor, tensor: Tensor) -> bool:
    """Whether ``tensor`` begins within the memory of ``held``, which may be one slice of a larger storage."""
    if not finite.is_dense(held) or held.numel() == 0:
        return False
    span = sum((size - 1) * stride for size, stride in zip(held.shape, held.stride(), strict=True)) + 1
    return 0 <= tensor.data_ptr() - held.data_ptr() < span * held.element_size()
