"""The origins that each non-finite tensor of a traced step carries: its taint."""

import math
import traceback
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops, slicing
from amp_recipes.numerics.kinds import kind_of
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import is_distributed
from amp_recipes.torch_hooks import private_autograd, private_fsdp
from amp_recipes.tracing.origin import Origin, OriginKind, Site
from amp_recipes.tracing.recomputation import TracedCall
from amp_recipes.tracing.sites import Sites

Taint = tuple[Origin, ...]
_LOSSES_OF_LABELS = ("nll_loss", "cross_entropy_loss")
_SIZE_OF_MASKS = 1e38
_MOST_RECOMPUTED = 64  # each costs its op a second time


class Taints:
    """Follows non-finite values through the ops that the tracer shows it. A finite tensor's taint means nothing.

    Args:
        fields: The tensors of the batch, by name.

    Attributes:
        origins: Every origin so far, harmful or not.
        decided: Origins of values that an op such as ``argmax`` turned into something finite.
        sent: The origins of the non-finite gradients that went into a collective.
        last_seen: The taint that an op most recently read or wrote.
    """

    def __init__(self, tree: ModuleTree, fields: Mapping[str, Tensor], sites: Sites) -> None:
        self.origins: list[Origin] = []
        self.decided: set[Origin] = set()
        self.last_seen: Taint = ()
        self.sent: Taint = ()
        self._item: tuple[set[str], Taint] = set(), ()  # the latest non-finite value that left as a Python number
        self._tree = tree
        self._sites = sites
        self._knows_batch = bool(fields)
        self._bad_fields = [(name, tensor) for name, tensor in fields.items() if not finite.is_finite(tensor)]
        self._taints: WeakKeyDictionary[Any, Taint] = WeakKeyDictionary()  # by storage, which views share
        # The op that made each storage; None once it has been handed on, still finite, to or by a module.
        self._makers: WeakKeyDictionary[Any, Site | None] = WeakKeyDictionary()
        self._given: dict[str | None, tuple[Taint, int]] = {}  # a running module's input taint, and len(origins) then
        self._raised: tuple[tuple[int, str], Taint] | None = None  # the exception itself would hold the step's tensors
        self._recomputations = 0
        self._labels: tuple[Tensor, int] | None = None  # those of the latest loss, and the value that it ignores

    def origins_of(self, tensor: Tensor, site: Site | None = None) -> Taint:
        """Return the taint of a tensor that is known to be non-finite; ``site`` is the op that reads it."""
        if is_distributed(tensor):  # a shard's gradient is a sum of what the ranks have sent
            return self.sent or (Origin(OriginKind.RECEIVED, site or Site(), len(self.origins)),)
        values = next(ops.dense_tensors([tensor]), None)
        if values is None:
            return ()
        storage = values.untyped_storage()
        if storage not in self._taints:
            self._taints[storage] = self._from_outside(values, site or Site(), finite.non_finite_kinds(values))
        return self._taints[storage]

    def behind(self, error: BaseException) -> Taint | None:
        """Return what led to an exception, or None unless an op raised it."""
        return self._raised[1] if self._raised and self._raised[0] == (id(error), str(error)) else None

    # What the ops do

    def note_made(self, tensors: list[Tensor], site: Site) -> None:
        self._makers.update((tensor.untyped_storage(), site) for tensor in tensors)

    def note_finite(self, output: Tensor) -> None:
        if _fills_storage(output):
            self._taints.pop(output.untyped_storage(), None)

    def note_non_finite(self, call: TracedCall, output: Tensor) -> None:
        storage = output.untyped_storage()
        taint, kinds_read = self._inherited(call)
        if call.name == "lift_fresh" and output.dim() == 0 and finite.non_finite_kinds(output) == self._item[0]:
            taint = self._item[1]  # as in torch.tensor(loss.item())
        elif (origin := self._made_by(call, output, taint, kinds_read)) is not None:
            taint += (origin,)
        kept = () if _fills_storage(output) else self._taints.get(storage, ())
        self.last_seen = _merge(taint, kept)
        self._taints[storage] = self.last_seen

    def note_unmeasured(self, call: TracedCall, output: Tensor) -> None:
        """Taint a result that there was no memory to look at, in case it proves non-finite."""
        taint: Taint = ()
        for tensor in call.inputs:
            taint = _merge(taint, self._taints.get(tensor.untyped_storage(), ()))
        if all(origin.by_design for origin in taint):
            dtype = finite.dtype_name(output.dtype)
            backward = private_autograd.running_node() is not None
            taint += (Origin(OriginKind.COMPUTED, call.site, len(self.origins), dtype=dtype, backward=backward),)
        self._taints[output.untyped_storage()] = taint

    def note_error(self, call: TracedCall, error: Exception) -> None:
        taint = self._inherited(call)[0] or (self._add_origin(OriginKind.RAISED, call.site),)
        self._raised = (id(error), str(error)), taint

    def note_reading(self, call: TracedCall) -> None:
        if call.name.startswith(_LOSSES_OF_LABELS) and not call.name.endswith("backward"):
            self._labels = call.named["target"], call.named.get("ignore_index", -100)
        for tensor in call.inputs:
            taint = self._taints.get(tensor.untyped_storage(), ())
            if any(not origin.by_design and origin.kind is not OriginKind.RECEIVED for origin in taint):
                self.last_seen = taint
                if isinstance(call.returned, float) and not math.isfinite(call.returned):
                    self._item = {_kind_of(call.returned)}, taint
                if call.name in ops.DECIDING and not finite.is_finite(tensor):
                    self.decided.update(taint)

    def note_collective(self, tensors: list[Tensor], site: Site) -> None:
        # The result may still be on its way, so every tensor of the call is suspect.
        taint: Taint = (Origin(OriginKind.RECEIVED, site, len(self.origins)),)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        for tensor in floats:
            if not finite.is_finite(tensor):
                # A tensor that is to receive the result holds whatever was in its memory.
                found = self.origins_of(tensor, site)
                if found[0].site.op not in ops.UNINITIALISED:
                    taint = _merge(taint, tuple(origin for origin in found if not origin.by_design))
        for tensor in floats:
            self._taints[tensor.untyped_storage()] = taint
        # FSDP reduces its first unit's gradients after the last node.
        if any(frame.f_code.co_name == private_autograd.BACKWARD_ENTRY for frame, _ in traceback.walk_stack(None)):
            self.sent = _merge(self.sent, taint[1:])

    def note_border(self, path: str, tensors: list[Tensor], returning: bool) -> None:
        """Look at the ``tensors`` that the module at ``path`` takes, or is ``returning``."""
        taint: Taint = () if tensors else self.last_seen  # a hook is not shown keyword arguments
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if finite.is_finite(tensor):
                if storage in self._makers:
                    self._makers[storage] = None
            elif storage in self._taints:
                taint = _merge(taint, self._taints[storage])
            else:
                site = Site(path) if returning else self._sites.caller_of(path)
                found = self._from_outside(tensor, site, finite.non_finite_kinds(tensor))
                if found[0].kind is OriginKind.UNSEEN:  # data and state are blamed on the op that reads them
                    self._taints[storage] = found
                taint = _merge(taint, found)
        if returning:
            self._given.pop(path, None)
        else:
            self._given[path] = taint, len(self.origins)

    def delivers(self, copied: list[Tensor]) -> bool:
        """Whether this is the copy with which gloo ends a reduce-scatter, which must leave the taint as it is."""
        if len(copied) != 2 or not (taint := self._taints.get(copied[0].untyped_storage())):
            return False
        source = copied[1].untyped_storage()
        known = source in self._makers or source in self._taints or self._bad_field_of(copied[1]) is not None
        return taint[0].kind is OriginKind.RECEIVED and not known

    def copies_bad_field(self, call: TracedCall, made: list[Tensor]) -> bool:
        """Whether a loop or FSDP casts or moves bad data here. That is blamed on the module that reads it."""
        if call.site.module and not private_fsdp.is_unit(self._tree.modules.get(call.site.module)):
            return False
        for source, copy in zip(call.inputs, made, strict=False):
            name = self._bad_field_of(source)
            if name is None or source.untyped_storage() in self._taints:
                continue
            if finite.non_finite_kinds(source) == finite.non_finite_kinds(copy):
                self._bad_fields.append((name, copy))
                return True
        return False

    # Where a value comes from

    def _inherited(self, call: TracedCall) -> tuple[Taint, set[str]]:
        taint: Taint = ()
        kinds: set[str] = set()
        for tensor in call.inputs:
            if found := call.kinds_read(tensor):
                if (storage := tensor.untyped_storage()) not in self._taints:
                    self._taints[storage] = self._from_outside(tensor, call.site, found)
                taint = _merge(taint, self._taints[storage])
                kinds = kinds | found
        return taint, kinds

    def _made_by(self, call: TracedCall, output: Tensor, taint: Taint, read: set[str]) -> Origin | None:
        """Return a new origin, if the op made a non-finite value of its own and did not merely pass one on."""
        kinds = finite.non_finite_kinds(output)
        if call.name == "lift_fresh" and (holder := self._holder(output, call.site, kinds)) is not None:
            return holder
        literals = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, float) and not math.isfinite(a)]
        if call.name == "lift_fresh" or (literals and not (kinds - read - set(map(_kind_of, literals)))):
            new = kinds - read
            return self._add_origin(OriginKind.LITERAL, call.site, output, value=finite.worst(new)) if new else None
        if taint:
            weighs_masks = "softmax" in call.name or "attention" in call.name
            from_mask = all(o.by_design and (o.kind is OriginKind.LITERAL or weighs_masks) for o in taint)
            kinds -= read
            if not kinds or not (from_mask or read == {"NaN"}):  # NaN never becomes inf, so an inf is the op's own
                return None
        inputs = tuple(f"{finite.dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in call.inputs)
        origin = self._add_origin(OriginKind.COMPUTED, call.site, output, value=finite.worst(kinds), inputs=inputs)
        if self._divides_by_no_label(call):
            origin = replace(origin, ignores_all_labels=True)
        if call.name == "_to_copy" and kinds == {"-inf"} and _stays_a_mask(call.inputs[0], output):
            origin = replace(origin, is_mask=True)
        if self._recomputations < _MOST_RECOMPUTED and output.dtype != torch.float64 and not output.is_complex():
            self._recomputations += 1
            origin = call.recomputed(origin, output)
        self.origins[-1] = origin
        return origin

    def _divides_by_no_label(self, call: TracedCall) -> bool:
        """Whether the op takes the mean of a loss whose labels are all ignored: by itself, or from its sum."""
        if self._labels is None or not call.name.startswith((*_LOSSES_OF_LABELS, "div", "mean")):
            return False
        labels, ignored = self._labels
        is_of_nothing = call.name.startswith(_LOSSES_OF_LABELS) or not any(map(finite.peak, call.inputs))
        return is_of_nothing and bool((labels == ignored).all())

    def _add_origin(self, kind: OriginKind, site: Site, tensor: Tensor | None = None, **known: Any) -> Origin:
        origin = Origin(kind, site, len(self.origins), backward=private_autograd.running_node() is not None, **known)
        if tensor is not None:
            origin = replace(origin, dtype=finite.dtype_name(tensor.dtype), device=str(tensor.device))
        self.origins.append(origin)
        return origin

    def _from_outside(self, tensor: Tensor, site: Site, kinds: frozenset[str]) -> Taint:
        """Return the taint of a non-finite tensor that no traced op made so; ``site`` is where it was found."""
        storage = tensor.untyped_storage()
        value = finite.worst(kinds or {"NaN"})
        if storage not in self._makers:
            if (holder := self._holder(tensor, site, kinds)) is not None:
                return (holder,)
            if not self._knows_batch:
                return (self._add_origin(OriginKind.DATA, site, tensor, value=value),)
        site = self._makers.get(storage) or replace(site, op=None)
        return (self._add_origin(OriginKind.UNSEEN, site, tensor, value=value), *self._within_reach(site))

    def _holder(self, tensor: Tensor, site: Site, kinds: frozenset[str]) -> Origin | None:
        """Return a new origin, if a non-finite tensor is part of the batch or of the model's state."""
        value = finite.worst(kinds or {"NaN"})
        if (name := self._bad_field_of(tensor)) is not None:
            return self._add_origin(OriginKind.DATA, site, tensor, value=value, name=name)
        for path, name, held in self._tree.named_state():
            if _overlap(held, tensor):
                return self._add_origin(OriginKind.STATE, replace(site, module=path), tensor, value=value, name=name)
        return None

    def _within_reach(self, site: Site) -> Taint:
        """Return the origins that an unseen kernel at ``site`` may have read, and merely passed on."""
        held = [tensor for path, _, tensor in self._tree.named_state() if path == site.module]
        if site.module in self._given:
            given, first = self._given[site.module]
            found = [*given, *self.origins[first:]]
        else:
            found = list(self.last_seen)
            held += [tensor for _, tensor in self._bad_fields]
        for tensor in ops.dense_tensors(held):
            if kinds := finite.non_finite_kinds(tensor):
                found += self._taints.get(tensor.untyped_storage()) or filter(None, [self._holder(tensor, site, kinds)])
        return tuple(origin for origin in found if not origin.by_design and origin.kind is not OriginKind.RAISED)

    def _bad_field_of(self, tensor: Tensor) -> str | None:
        return next((name for name, bad in self._bad_fields if _overlap(bad, tensor)), None)


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _kind_of(number: float) -> str:
    return "NaN" if math.isnan(number) else str(number)


def _merge(first: Taint, second: Taint) -> Taint:
    return first + tuple(origin for origin in second if not any(origin is other for other in first))


def _stays_a_mask(source: Tensor, cast: Tensor) -> bool:
    """A softmax gives -inf and fp32's lowest number the same weight, unless a whole row holds nothing else."""
    others_fit = finite.peak_below(source, _SIZE_OF_MASKS) <= torch.finfo(cast.dtype).max
    return others_fit and cast.dim() > 0 and finite.is_finite(cast.amax(-1))


def _overlap(held: Tensor, tensor: Tensor) -> bool:
    """Whether ``tensor`` begins within the memory of ``held``, which may be one slice of a larger storage."""
    values = kind_of(held).checked(held)
    if values is None or values.numel() == 0:
        return False
    return 0 <= tensor.data_ptr() - values.data_ptr() < slicing.extent(values) * values.element_size()
