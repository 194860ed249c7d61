"""Work on many tensors with a few launches on an accelerator, and with little memory beside them.

CUDA fuses a foreach op only if each of its lists has one device and one dtype, and the tensors have no gaps and the
same strides in each list (``ForeachUtils.h``). One exception would cost a launch for every tensor, so those go alone.
So do the tensors of a CPU, which has no launches to save.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.finite import HALF_DTYPES, is_dense, is_packed
from amp_recipes.torch_hooks import private_tensors

_FORM = attrgetter("__class__", "device", "dtype")
_ROOM_AN_ELEMENT = 1.2
_MOST_ROOM = 2**27  # bytes that a batch may take in passing
_CPU_BATCH = 2**15  # elements; a larger tensor is a batch of its own
_FUSED_DTYPES = frozenset(  # CUDA's fused copy raises for others, such as the uint16 of token files
    (*HALF_DTYPES, torch.float32, torch.float64, torch.complex64, torch.complex128, torch.bool)
) | {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


def can_fuse(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.dtype in _FUSED_DTYPES and is_dense(tensor) and is_packed(tensor)


def batches(tensors: Sequence[Tensor], *, takes: int, frees: int, spare: int = 0) -> Iterator[list[Tensor]]:
    """Cut ``tensors`` into batches, each as large as the memory that those before it have freed allows.

    There are three at most, up to about 100 million elements. Beyond that their number grows with the logarithm.

    Args:
        takes: The bytes for each element that the work on a batch needs at its peak.
        frees: Those that are free afterwards, and were not before. Negative if the work leaves more than it found.
        spare: Those that are free from the start.
    """
    if not tensors:
        return
    sizes = [tensor.numel() for tensor in tensors]
    room = min(_ROOM_AN_ELEMENT * sum(sizes), _MOST_ROOM) + spare * sum(sizes)
    on_cpu = tensors[0].is_cpu
    start = 0
    elements = 0
    for end, size in enumerate(sizes, 1):
        elements += size
        if end == len(sizes) or (elements + sizes[end] > _CPU_BATCH if on_cpu else elements >= room / takes):
            yield list(tensors[start:end])
            room += frees * elements
            start = end
            elements = 0


def copies(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype] | None = None) -> list[Tensor]:
    """Return a copy of each tensor, in its own dtype unless ``dtypes`` are given."""
    made = []
    targets = []
    sources = []
    for tensor, dtype in zip(tensors, dtypes or [tensor.dtype for tensor in tensors], strict=True):
        if len(tensors) > 1 and can_fuse(tensor) and not tensor.requires_grad:
            made.append(torch.empty_like(tensor, dtype=dtype))
            targets.append(made[-1])
            sources.append(tensor)
        else:
            made.append(tensor.clone() if dtype is tensor.dtype else tensor.to(dtype=dtype))
    for group in _grouped(targets, sources):
        private_tensors.copy_all(*group)
    return made


@torch.no_grad()
def clones(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a detached copy of each floating-point tensor. If they are all alike, no Python runs for each."""
    if len(set(map(_FORM, tensors))) == 1 and type(tensors[0]) is Tensor and not tensors[0].is_cpu:
        return private_tensors.clone_all(tensors)
    return copies([tensor.detach() if tensor.requires_grad else tensor for tensor in tensors])


def copy_into(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    together = []
    their_sources = []
    for target, source in zip(targets, sources, strict=True):
        if _match(target, source):
            together.append(target)
            their_sources.append(source)
        else:
            target.copy_(source)
    for group in _grouped(together, their_sources):
        private_tensors.copy_all(*group)


def multiply(tensors: Sequence[Tensor], factor: float) -> None:
    """Multiply each of ``tensors`` by ``factor``, in place."""
    together = []
    for tensor in tensors:
        if can_fuse(tensor) and not tensor.requires_grad:
            together.append(tensor)
        else:
            tensor.mul_(factor)
    for (group,) in _grouped(together):
        private_tensors.multiply_all(group, factor)


def sums(wide: Sequence[Tensor], narrow: Sequence[Tensor]) -> list[Tensor]:
    """Return the sum of each pair, in the wide dtype. An older torch does not fuse an addition of two dtypes."""
    together = [index for index, pair in enumerate(zip(wide, narrow, strict=True)) if _match(*pair)]
    widened = copies([narrow[index] for index in together], [wide[index].dtype for index in together])
    for group in _grouped(widened, [wide[index] for index in together]):
        private_tensors.add_all(*group)
    made = dict(zip(together, widened, strict=True))
    return [made[index] if index in made else wide[index] + narrow[index] for index in range(len(wide))]


def _match(first: Tensor, second: Tensor) -> bool:
    if not (can_fuse(first) and can_fuse(second)) or first.requires_grad or second.requires_grad:
        return False
    same_order = first.stride() == second.stride() or (first.is_contiguous() and second.is_contiguous())
    return same_order and first.shape == second.shape and first.device == second.device


def _grouped(*lists: Sequence[Tensor]) -> Iterator[Iterator[Sequence[Tensor]]]:
    """Cut ``lists`` up by device and dtypes."""
    groups: dict[Any, list[tuple[Tensor, ...]]] = {}
    for row in zip(*lists, strict=True):
        groups.setdefault((row[0].device, row[0].dtype, row[-1].dtype), []).append(row)
    return (zip(*rows, strict=True) for rows in groups.values())
