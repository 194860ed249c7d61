"""Cut large tensors into pieces, so that looking at them takes little memory beside them."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

_SMALL = 2**14  # elements that are not worth cutting
_PIECES = 32  # a share, unlike a fixed size, also bounds the number of kernel launches


def piece_size(elements: int) -> int:
    """Return how many of so many elements may be worked on at once."""
    return max(_SMALL, elements // _PIECES)


def sample(values: Tensor, most: int = 4096) -> Tensor:
    """Return evenly spread values, on the CPU. An odd step does not keep meeting the same channel."""
    flat = values.reshape(-1)
    return (flat if len(flat) <= most else flat[:: len(flat) // most | 1]).cpu()


def exponents(values: Tensor) -> Counter[int]:
    """Count the finite, nonzero values of a sample by the power of two at or below their magnitude."""
    found = sample(values.detach()).abs().double()
    return Counter((found[found.isfinite() & (found != 0)].frexp().exponent - 1).tolist())


def extent(tensor: Tensor) -> int:
    """Count the elements of the storage from the tensor's first to its last, gaps included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def blocks(shape: Sequence[int], lengths: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Yield the indices of the blocks with these ``lengths`` that make up ``shape``."""
    spans = (
        [slice(start, min(start + length, size)) for start in range(0, size, length or 1)]
        for size, length in zip(shape, lengths, strict=True)
    )
    return itertools.product(*spans)


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yield views that hold each value of ``tensor`` once."""
    if tensor.numel() <= _SMALL:
        return iter([tensor])
    lengths = list(tensor.shape)
    most = piece_size(tensor.numel())
    for dim in sorted(range(tensor.dim()), key=tensor.stride, reverse=True):
        if (elements := math.prod(lengths)) > most:
            lengths[dim] = max(1, lengths[dim] * most // elements)
    return (tensor[block] for block in blocks(tensor.shape, lengths))
