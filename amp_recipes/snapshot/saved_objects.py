"""Remember Python objects and tensors, and restore them in place, so that every reference to them stays good."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amp_recipes.numerics import foreach, nested
from amp_recipes.numerics.finite import is_dense
from amp_recipes.snapshot.holders import DICT, Holder, holder_for
from amp_recipes.snapshot.slots import Slot
from amp_recipes.torch_hooks import private_tensors

LONG = 4096  # items; copying a longer container at every step would show in its time
SMALL = 2**14  # elements; up to here a copy costs less than the call that makes it
JOINED_DTYPES = (torch.float32, torch.int64)  # those of most buffers; autocast may refuse to join half precision


class SavedObjects:
    """Keep what may change, then :meth:`seal`; :meth:`restore` then works any number of times.

    Args:
        spared: Objects that are never kept.

    Attributes:
        held: The ``id`` of each object that is kept or spared.
        copied: The ``id`` of each tensor that has a copy.
    """

    def __init__(self, spared: Iterable[Any] = ()) -> None:
        self.held: set[int] = set(map(id, spared))
        self.copied: set[int] = set()
        self._undo: list[tuple[Callable[[Any, Any], object], Any, Any]] = []
        self._unsealed: list[Tensor] = []
        self._tensors: dict[int, tuple[Tensor, Tensor, bool, bool]] = {}  # itself, copy, requires_grad, is_leaf
        self._joined: list[tuple[list[Tensor], list[torch.Size], Tensor]] = []  # small tensors that share one copy

    def keep(self, value: Any, depth: int = 0, *, library_objects: bool = True) -> None:
        """Keep ``value`` and all that is in it, as for a batch."""
        kind: type = type(value)
        if kind in nested.ATOMS or id(value) in self.held or depth > nested.MAX_DEPTH:
            return
        if isinstance(value, Tensor | np.ndarray):
            self.keep_array(value)
        elif (holder := holder_for(kind, library_objects)) is not None:
            self.keep_holder(value, holder)
            if len(parts := holder.parts(value)) <= LONG:
                for part in parts:
                    self.keep(part, depth + 1, library_objects=library_objects)

    def keep_array(self, array: Tensor | np.ndarray) -> None:
        self.held.add(id(array))
        if isinstance(array, Tensor):
            if is_dense(array):
                self._unsealed.append(array)
        elif array.flags.writeable:
            self._undo.append((np.copyto, array, array.copy()))

    def keep_holder(self, value: Any, holder: Holder) -> None:
        """Keep which objects are in ``value``, but not what is inside those."""
        self.held.add(id(value))
        self._undo.append((holder.restore, value, holder.save(value)))

    def keep_slot(self, slot: Slot) -> None:
        """Keep which object is in ``slot``, but not what is inside that."""
        self._undo.append((Slot.write, slot, slot.read()))

    def keep_entries(self, mapping: dict[Any, Any], entries: dict[Any, Any] | None = None) -> None:
        """Have ``mapping`` restored to ``entries``, by default to those that it has now."""
        self.held.add(id(mapping))
        self._undo.append((DICT.restore, mapping, dict(mapping) if entries is None else entries))

    def keep_dicts(self, mappings: Collection[dict[Any, Any]]) -> None:
        """Keep the entries of many dicts, at less cost than :meth:`keep_entries` for each."""
        self.held.update(map(id, mappings))
        self._undo += zip(itertools.repeat(DICT.restore), mappings, map(dict, mappings))

    def include(self, other: "SavedObjects") -> None:
        """Restore the containers that ``other`` has kept too."""
        self.held |= other.held
        self._undo += other._undo

    def keep_joined(self, tensors: list[Tensor], shapes: list[torch.Size], joined: Tensor) -> None:
        """Have ``tensors``, which require no gradient, restored to their parts of ``joined``, a flat copy of them."""
        keys = list(map(id, tensors))
        self.held.update(keys)
        self.copied.update(keys)
        self._joined.append((tensors, shapes, joined))

    def keep_length(self, container: Any) -> None:
        """Keep only the length of a long container, which is enough to undo appending."""
        if isinstance(container, list | dict | deque):
            self._undo.append((_truncate, container, len(container)))

    def keep_value(self, array: Tensor | np.ndarray, value: Any) -> None:
        """Have ``array`` restored to ``value``, a copy that the caller made."""
        self.held.add(id(array))
        if isinstance(array, Tensor):
            self.copied.add(id(array))
            self._tensors[id(array)] = (array, value, array.requires_grad, array.is_leaf)
        else:
            self._undo.append((np.copyto, array, value))

    def seal(self) -> None:
        """Copy the tensors that were kept, with a few calls for all of them."""
        if not self._unsealed:
            return
        self.copied.update(map(id, self._unsealed))
        others: list[Tensor] = []
        small: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for t in self._unsealed:
            plain = type(t) is Tensor and t.dtype in JOINED_DTYPES and not t.requires_grad and t.is_contiguous()
            if plain and t.numel() <= SMALL:
                small.setdefault((t.device, t.dtype), []).append(t)
            else:
                others.append(t)
        self._unsealed = []
        for group in small.values():
            if len(group) > 2:
                self.keep_joined(group, [t.shape for t in group], private_tensors.flatten_all(group))
            else:
                others += group
        copies = foreach.copies([tensor.detach() if tensor.requires_grad else tensor for tensor in others])
        for tensor, copy in zip(others, copies, strict=True):
            self._tensors[id(tensor)] = (tensor, copy, tensor.requires_grad, tensor.is_leaf)

    def value_of(self, tensor: Tensor) -> Tensor | None:
        self._take_apart()
        kept = self._tensors.get(id(tensor))
        return kept[1] if kept else None

    def restore(self, *, parameters: bool = True) -> None:
        self._take_apart()
        for undo, target, saved in self._undo:
            undo(target, saved)
        for tensor, value, requires_grad, was_leaf in self._tensors.values():
            if isinstance(tensor, torch.nn.Parameter):
                if parameters:
                    restore_values(tensor, value)
                continue
            restore_values(tensor, value)
            if was_leaf and not tensor.is_leaf and not private_tensors.is_view(tensor):
                tensor.detach_()
            if tensor.is_leaf and tensor.requires_grad and not requires_grad:
                tensor.requires_grad_(False).grad = None

    def _take_apart(self) -> None:
        """Split each joined copy by tensor, which a healthy step never needs."""
        while self._joined:
            tensors, shapes, joined = self._joined.pop(0)
            pieces = joined.split([shape.numel() for shape in shapes])
            for tensor, shape, piece in zip(tensors, shapes, pieces, strict=True):
                self._tensors.setdefault(id(tensor), (tensor, piece.view(shape), False, True))


def same_values(tensor: Tensor, value: Tensor) -> bool:
    """Return whether ``tensor``, which a pin may have widened, still holds ``value``, a copy on any device."""
    current = tensor.data.to(value.device, value.dtype)
    if current.shape != value.shape:
        return False
    return torch.equal(current, value) or not ((current != value) & ~(current.isnan() & value.isnan())).any()


def restore_values(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        tensor.data = value.to(tensor.device, copy=True)
    elif not same_values(tensor, value):  # a tensor may be expanded, or lie on a read-only file
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(value)


def _truncate(container: Any, length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()
