"""The fp32 values that stand beside a step's tensors, in little memory. Losing one only hides an error."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from amp_recipes.audit.errors import relative_error
from amp_recipes.numerics.slicing import extent, sample
from amp_recipes.tracing.origin import Origin, OriginKind
from amp_recipes.tracing.suspect import Line, Sources

_SMALL = 2**12  # elements of a copy that is never dropped to save memory
_LONGEST_UNUSED = 64  # ops
_MOST_FOR_BACKWARD = 4


@dataclass
class Fp32Copy:
    """What a stretch of one storage, from ``start`` on, would hold in fp32.

    Attributes:
        dtype: That of the real values.
        maker: The module whose code wrote them last.
        suspect: Where the error passed the limit, if it is beyond it.
        for_backward: Whether it is kept until the backward pass reads it.
    """

    values: Tensor
    start: int
    dtype: torch.dtype
    sources: Sources
    maker: str | None = None
    error: float = 0.0
    suspect: Line | None = None
    for_backward: bool = False
    used: int = 0

    @classmethod
    def of(cls, tensor: Tensor, true: Tensor, sources: Sources) -> Fp32Copy:
        """Copy the stretch that ``tensor`` lies in, with ``true`` in its place. The rest may hold scratch values."""
        start = int(tensor.storage_offset())
        if tensor.is_contiguous() and true.is_contiguous() and true.storage_offset() == 0:
            copy = cls(true.detach().view(-1), start, tensor.dtype, sources)
        else:
            stretch = tensor.detach().as_strided((extent(tensor),), (1,), start)
            copy = cls(stretch.to(true.dtype, copy=True), start, tensor.dtype, sources)
            copy.view(tensor).copy_(true)
        copy.error = copy.measure(tensor)
        return copy

    def covers(self, tensor: Tensor) -> bool:
        return 0 <= int(tensor.storage_offset()) - self.start <= len(self.values) - extent(tensor)

    def view(self, tensor: Tensor) -> Tensor:
        return self.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - self.start)

    def real(self, tensor: Tensor) -> Tensor:
        """Return the stretch of the storage of ``tensor`` that this is a copy of."""
        return tensor.detach().as_strided(self.values.shape, (1,), self.start)

    def measure(self, tensor: Tensor, *, rounded: bool = False) -> float:
        """Return the error as it is now; with ``rounded``, against the true values in the real dtype."""
        true = sample(self.values)
        return relative_error(self.real(tensor), true.to(self.dtype) if rounded else true)

    @property
    def error_over_spread(self) -> float:
        """The error relative to the values' standard deviation. A large constant part makes it the greater."""
        values = sample(self.values).double()
        return self.error * float(values.norm() / (values - values.mean()).norm()) if self.error else 0.0


class Original(NamedTuple):
    """A weight or a field of the batch that was rounded before the step, and the way to its exact values."""

    rounded: Tensor
    exact: Callable[[], Tensor]
    sources: Sources


class CopyStore:
    """Holds copies by storage, which views share. Large ones expire, since autograd keeps unread storages alive."""

    def __init__(self, originals: Iterable[Original]) -> None:
        self._copies: WeakKeyDictionary[Any, Fp32Copy] = WeakKeyDictionary()
        self._large: WeakKeyDictionary[Any, Fp32Copy] = WeakKeyDictionary()
        self._originals = WeakKeyDictionary({each.rounded.untyped_storage(): each for each in originals})
        self._clock = 0
        self._for_backward = 0

    def get(self, tensor: Tensor) -> Fp32Copy | None:
        storage = tensor.untyped_storage()
        if storage not in self._copies and (original := self._originals.get(storage)) is not None:
            sites = original.sources.sites
            sources = replace(original.sources, culprit=Origin(OriginKind.COMPUTED, sites[0]) if sites else None)
            self.put(tensor, Fp32Copy.of(original.rounded, original.exact(), sources))
        copy = self._copies.get(storage)
        if copy is None or copy.dtype != tensor.dtype:
            return None
        copy.used = self._clock
        return copy

    def put(self, tensor: Tensor, copy: Fp32Copy) -> None:
        storage = tensor.untyped_storage()
        copy.used = self._clock
        self._copies[storage] = copy
        self._large.pop(storage, None)
        if copy.for_backward:
            self._for_backward += 1
            copy.for_backward = self._for_backward <= _MOST_FOR_BACKWARD
        if len(copy.values) > _SMALL and not copy.for_backward:
            self._large[storage] = copy

    def drop(self, tensor: Tensor) -> None:
        for held in (self._copies, self._large, self._originals):
            held.pop(tensor.untyped_storage(), None)

    def end_forward(self) -> None:
        self._copies = WeakKeyDictionary({storage: copy for storage, copy in self._copies.items() if copy.for_backward})
        self._large.clear()

    def end_op(self, *, room: int) -> None:
        """Drop the large copies that were used longest ago, until the rest fit into so many elements."""
        self._clock += 1
        for storage, copy in sorted(self._large.items(), key=lambda item: -item[1].used):
            room -= len(copy.values)
            if room < 0 or self._clock - copy.used > _LONGEST_UNUSED:
                del self._large[storage], self._copies[storage]
