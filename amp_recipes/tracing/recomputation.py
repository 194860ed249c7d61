"""What an op should have computed: its result in the next wider dtype, a piece at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops, slicing
from amp_recipes.numerics.ops import Call
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.tracing.op_axes import SUMMED, Cutter

_MOST_ON_CPU = 2**24  # elements of a piece that cannot be cut any further
_WORTH_CUTTING = 0.9  # a cut must leave at most this share of a piece

Block = tuple[slice, ...]


class Recomputation:
    """Computes one result of a call again. A measure is None where memory or a kernel is missing.

    Args:
        result: What the op returned, or an argument that it writes to.

    Attributes:
        cheap: Whether the work stays on the op's device, in pieces that are small beside its tensors.
    """

    def __init__(self, call: Call, result: Tensor) -> None:
        call = call.with_fixed_dropout()
        self._call = call
        self._result = result
        self._index = call.index_of(result)
        tensors = [result, *ops.dense_tensors(call.named.values())]
        narrow = any(tensor.dtype in finite.HALF_DTYPES for tensor in tensors)
        self._dtype = torch.float32 if narrow else torch.float64
        most = slicing.piece_size(sum(tensor.numel() for tensor in tensors))
        self._cutter = Cutter(call, result, self._index or 0)
        self._lengths = self._cut_down(most)
        self.cheap = narrow and self._elements(self._lengths) <= most  # not every device has float64
        self._device = result.device if self.cheap else torch.device("cpu")

    def peak(self, *, of_magnitudes: bool = False) -> float | None:
        """Return the largest magnitude of the true result, or of that for the magnitudes of the arguments."""
        highest = 0.0
        for block in slicing.blocks(self._result.shape, [self._lengths[dim] for dim in range(self._result.dim())]):
            found = self._measure(block, finite.peak, of_magnitudes)
            if found is None or math.isnan(found):
                return found
            highest = max(highest, found)
        return highest

    def nonzero_shares(self) -> tuple[float, float] | None:
        """Return the share of nonzero values in the result and in the true one, from an evenly spread sample."""
        # An odd step does not keep meeting the same place in each sequence or image.
        steps = [-(-size // self._lengths[dim]) | 1 for dim, size in enumerate(self._result.shape)]
        block = tuple(slice(step // 2, None, step) for step in steps)
        kept = _nonzero_share(self._result.detach()[block])
        true = kept if kept == 1 else self._measure(block, _nonzero_share)
        return None if true is None else (kept, true)

    def _cut_down(self, most: int) -> dict[int, int]:
        """Return the length along each axis of a piece with at most so many elements, or as few as can be."""
        lengths = dict(self._cutter.sizes)
        axes = sorted(self._cutter.cuttable)
        while axes and (elements := self._elements(lengths)) > most:
            halved = min((lengths | {axis: -(-lengths[axis] // 2)} for axis in axes), key=self._elements)
            if self._elements(halved) > _WORTH_CUTTING * elements:
                break
            lengths = halved
        return lengths

    def _elements(self, lengths: dict[int, int]) -> int:
        total = math.prod(lengths[dim] for dim in range(self._result.dim()))
        for name, value in self._call.named.items():
            axes = self._cutter.axes.get(name, {})
            for tensor in ops.dense_tensors([value]):
                total += math.prod(lengths[axes[dim]] if dim in axes else n for dim, n in enumerate(tensor.shape))
        return total

    def _measure(self, block: Block, measure: Callable[[Tensor], float], of_magnitudes: bool = False) -> float | None:
        too_large = not self.cheap and self._elements(self._lengths) > _MOST_ON_CPU
        if too_large or self._index is None or self._call.draws_at_random():
            return None
        parts = slicing.blocks([self._cutter.sizes.get(SUMMED, 1)], [self._lengths.get(SUMMED, 1)])
        terms = (self._run({**dict(enumerate(block)), SUMMED: part}, of_magnitudes) for (part,) in parts)
        try:
            # Only torch's own ops can be relied on to declare that they draw.
            with nullcontext() if self._call.is_aten else _refusing_draws(self._device), torch.no_grad():
                return measure(functools.reduce(Tensor.add_, terms))
        except Exception:  # no memory, or a kernel that exists only in half precision or only on the device
            return None

    def _run(self, spans: dict[int, slice], of_magnitudes: bool) -> Tensor:
        call = self._call
        as_read = ops.map_arguments(lambda value: call.before.get(id(value), value), call.named)
        named = ops.map_arguments(self._widened, self._cutter.cut(as_read, spans))
        for name, value in named.items():
            if isinstance(value, Tensor) and of_magnitudes:
                value.abs_()
            is_addend = name in ("bias", "self") and SUMMED not in self._cutter.axes.get(name, {}).values()
            if isinstance(value, Tensor) and is_addend and spans[SUMMED].start:
                value.zero_()  # it is added once
        if "bias_sizes" in named and self._index != 2:
            named |= {"bias_sizes": None, "output_mask": [wanted == self._index for wanted in range(3)]}
        return run_wider(call, named)[self._index or 0]

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.detach()
            moved = value if self.cheap else value.cpu()
            return moved.to(self._dtype if value.is_floating_point() else value.dtype, copy=moved is value)
        if isinstance(value, torch.device):
            return self._device
        return self._dtype if isinstance(value, torch.dtype) and value.is_floating_point else value


def run_wider(call: Call, named: dict[str, Any]) -> list[Any]:
    """Run the op of ``call`` on arguments that were widened, and return its results."""
    if "half_to_float" in named:
        named = named | {"half_to_float": False}
    if not torch.backends.cudnn.benchmark:
        return call.run(named)
    try:
        torch.backends.cudnn.benchmark = False  # its search for a new shape's best kernel takes all the free memory
        return call.run(named)
    finally:
        torch.backends.cudnn.benchmark = True


def _nonzero_share(values: Tensor) -> float:
    return int(torch.count_nonzero(values)) / values.numel()


@contextmanager
def _refusing_draws(device: torch.device) -> Iterator[None]:
    random = RandomState(device)
    before = _generator_state(device)
    try:
        yield
        if not before.equal(_generator_state(device)):
            raise RuntimeError("The op draws random numbers, so its result cannot be computed again.")
    finally:
        random.undo_draws()


def _generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
