"""Cut the weights of a lean update into batches, and lay each batch out in fp32, so that one op works on all of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics.finite import is_packed
from amp_recipes.torch_hooks.private_fsdp import local_shard

_ALIGNMENT = 16  # elements; a kernel takes a slower way through a tensor that starts elsewhere
_BYTES_AN_ELEMENT = 20  # of a batch under Adam: the weight, the gradient, two moments and a temporary copy
_BATCHES = 48  # so that a batch takes less than half a byte for each weight of the model
_SMALLEST_BATCH = 2**14  # elements
_CPU_BATCH = 2**18  # stays in the cache
_SHARE_OF_A_GPU = 5e-3  # memory that is not worth more launches


class Piece(NamedTuple):
    """A stretch of a weight's memory on this rank. Without a ``span`` it is all of it, in its own shape."""

    weight: Tensor
    span: range | None = None

    @property
    def is_last(self) -> bool:
        return self.span is None or self.span.stop == local_shard(self.weight).numel()

    def of(self, tensor: Tensor) -> Tensor:
        """This piece of the weight, or of any tensor that is laid out like it."""
        shard = local_shard(tensor).detach()
        if self.span is None:
            return shard
        return shard.as_strided((len(self.span),), (1,), int(shard.storage_offset()) + self.span.start)


def batch_size(elements: int, device: torch.device) -> int:
    """How many of so many elements are widened at once."""
    if device.type == "cpu":
        return _CPU_BATCH
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    return _aligned(max(elements // _BATCHES, int(_SHARE_OF_A_GPU * memory / _BYTES_AN_ELEMENT), _SMALLEST_BATCH))


def whole_batches(weights: Sequence[Tensor], size: int) -> Iterator[list[Piece]]:
    """Batches of at most ``size`` elements, or of one weight. They are the same on all ranks, whatever the shards."""
    batch: list[Piece] = []
    room = size
    for weight in weights:
        if batch and weight.numel() > room:
            yield batch
            batch = []
            room = size
        batch.append(Piece(weight))
        room -= weight.numel()
    yield batch


def cut_batches(weights: Sequence[Tensor], size: int, can_cut: Callable[[Tensor], bool]) -> Iterator[list[Piece]]:
    """Batches of ``size`` elements. An embedding alone may be half of a model, so a weight may lie in several."""
    batch: list[Piece] = []
    room = size
    for weight in weights:
        elements = local_shard(weight).numel()
        start = 0
        if elements > room and can_cut(weight):
            while elements - start > room:
                yield [*batch, Piece(weight, range(start, start + room))]
                start += room
                batch = []
                room = size
        batch.append(Piece(weight, range(start, elements) if start else None))
        room -= _aligned(elements - start)
        if room <= 0:
            yield batch
            batch = []
            room = size
    if batch:
        yield batch


def lie_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether each fills a stretch of memory, and all do so in the same order."""
    shards = list(map(local_shard, tensors))
    if all(shard.is_contiguous() for shard in shards):
        return True
    return is_packed(shards[0]) and all(shard.stride() == shards[0].stride() for shard in shards)


class Row(NamedTuple):
    """An fp32 tensor for each piece of a batch. All are ``views`` of one block of ``memory``."""

    memory: Tensor
    views: list[Tensor]


class Layout:
    """Where each of ``tensors`` lies in a row.

    Args:
        keep_strides: Whether a view is in its tensor's order, such as channels last. Only then are the copies fused.
    """

    def __init__(self, tensors: Sequence[Tensor], *, keep_strides: bool) -> None:
        self._device = tensors[0].device
        self._places = []
        self.size = 0
        for tensor in tensors:
            keeps = tensor.is_contiguous() or (keep_strides and is_packed(tensor))
            strides = tensor.stride() if keeps else torch.empty(tensor.shape, device="meta").stride()
            self._places.append((tensor.shape, strides, self.size))
            self.size += _aligned(tensor.numel())

    def new_row(self) -> Row:
        return self.row_in(torch.empty(self.size, dtype=torch.float32, device=self._device))

    def row_in(self, memory: Tensor) -> Row:
        return Row(memory, [memory.as_strided(*place) for place in self._places])


def _aligned(elements: int) -> int:
    return elements + -elements % _ALIGNMENT
