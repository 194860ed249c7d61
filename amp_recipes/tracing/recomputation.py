"""What an op should have computed: its result in the next wider dtype, a piece at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops, slicing
from amp_recipes.numerics.ops import Call
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.tracing.op_axes import SUMMED, axes_of

_HOST = torch.device("cpu")
_MOST_ON_HOST = 2**24  # elements of a piece that cannot be cut any further
_WORTH_CUTTING = 0.9  # a cut must leave at most this share of a piece

Block = tuple[slice, ...]


class Recomputation:
    """One result of a call. A measure is None where it cannot be had: for want of memory or of a kernel, say.

    Args:
        result: What the op returned, or an argument that it writes to.

    Attributes:
        cheap: Whether the work stays on the op's device, in pieces that are small beside its tensors.
    """

    def __init__(self, call: Call, result: Tensor) -> None:
        self._call = call = call.without_chance()
        self._result = result
        self._index = call.index_of(result)
        self._tensors = list(ops.dense_tensors(call.named.values()))
        narrow = any(tensor.dtype in finite.HALF_DTYPES for tensor in (result, *self._tensors))
        self._dtype = torch.float32 if narrow else torch.float64
        whole = result.numel() + sum(tensor.numel() for tensor in self._tensors)
        self._sizes = dict(enumerate(result.shape))
        self._axes = self._cuttable() if whole > slicing.piece_size(whole) else {}
        self._lengths = self._cut_down(slicing.piece_size(whole))
        # Not every device has float64.
        self.cheap = narrow and self._elements(self._lengths) <= slicing.piece_size(whole)
        self._device = result.device if self.cheap else _HOST

    def peak(self, *, of_magnitudes: bool = False) -> float | None:
        """The largest magnitude of the true result, or of that for the magnitudes of the arguments."""
        highest = 0.0
        for block in slicing.blocks(self._result.shape, [self._lengths[dim] for dim in range(self._result.dim())]):
            if (found := self._measure(block, finite.peak, of_magnitudes)) is None or math.isnan(found):
                return found
            highest = max(highest, found)
        return highest

    def nonzero_shares(self) -> tuple[float, float] | None:
        """The share of values that are not zero in the result and in the true one, from an evenly spread sample."""
        # An odd step does not keep meeting the same place in each sequence or image.
        steps = [-(-size // self._lengths[dim]) | 1 for dim, size in enumerate(self._result.shape)]
        block = tuple(slice(step // 2, None, step) for step in steps)
        kept = _nonzero_share(self._result.detach()[block])
        true = kept if kept == 1 else self._measure(block, _nonzero_share)
        return None if true is None else (kept, true)

    def _cuttable(self) -> dict[str, dict[int, int]]:
        """The op's axes, less those along which an argument is broadcast."""
        named = self._call.named
        plain = all(finite.is_dense(value) for value in named.values() if isinstance(value, Tensor))
        known = plain and getattr(self._call.op, "namespace", None) == "aten"
        try:
            rules = axes_of(self._call, self._result, self._index or 0) if known else {}
        except (KeyError, ValueError):  # an overload with other arguments than its namesakes
            return {}
        found: dict[str, dict[int, int]] = {}
        for name, axes in rules.items():
            if (value := named.get(name)) is not None:
                shape = value.shape if isinstance(value, Tensor) else (value,)
                sizes = [(dim, axis, shape[dim]) for dim, axis in axes.items() if dim < len(shape)]
                found[name] = {dim: axis for dim, axis, size in sizes if self._sizes.setdefault(axis, size) == size}
        return found

    def _cut_down(self, most: int) -> dict[int, int]:
        """The length of a piece along each axis."""
        lengths = dict(self._sizes)
        axes = sorted({axis for found in self._axes.values() for axis in found.values()})
        while axes and (elements := self._elements(lengths)) > most:
            halved = min((lengths | {axis: -(-lengths[axis] // 2)} for axis in axes), key=self._elements)
            if self._elements(halved) > _WORTH_CUTTING * elements:
                break
            lengths = halved
        return lengths

    def _elements(self, lengths: dict[int, int]) -> int:
        total = math.prod(lengths[dim] for dim in range(self._result.dim()))
        for name, value in self._call.named.items():
            axes = self._axes.get(name, {})
            for tensor in ops.dense_tensors([value]):
                total += math.prod(lengths[axes[dim]] if dim in axes else n for dim, n in enumerate(tensor.shape))
        return total

    def _measure(self, block: Block, measure: Any, of_magnitudes: bool = False) -> float | None:
        too_large = not self.cheap and self._elements(self._lengths) > _MOST_ON_HOST
        if too_large or self._index is None or self._call.draws_at_random():
            return None
        try:
            with _leaving_no_trace(self._call, self._device), torch.no_grad():
                parts = slicing.blocks([self._sizes.get(SUMMED, 1)], [self._lengths.get(SUMMED, 1)])
                total = None
                for (part,) in parts:
                    term = self._run({**dict(enumerate(block)), SUMMED: part}, of_magnitudes)
                    total = term if total is None else total.add_(term)
                return None if total is None else float(measure(total))
        except Exception:  # no memory, or a kernel that exists only in half precision or only on the device
            return None

    def _run(self, spans: dict[int, slice], of_magnitudes: bool) -> Tensor:
        named = {}
        for name, value in self._call.named.items():
            axes = self._axes.get(name, {})
            if isinstance(value, Tensor):
                value = self._call.before.get(id(value), value)
                if axes:
                    value = value[tuple(spans[axes[d]] if d in axes else slice(None) for d in range(value.dim()))]
                value = self._widened(value)
                if spans[SUMMED].start and name in ("bias", "self") and SUMMED not in axes.values():
                    value.zero_()  # it is added once
                named[name] = value.abs_() if of_magnitudes else value
            else:
                named[name] = len(range(value)[spans[axes[0]]]) if axes else self._widened(value)
        if "half_to_float" in named:
            named["half_to_float"] = False
        if "bias_sizes" in named and self._axes and self._index != 2:
            named |= {"bias_sizes": None, "output_mask": [wanted == self._index for wanted in range(3)]}
        return self._call.run(named)[self._index or 0]

    def _widened(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = self._call.before.get(id(value), value).detach()
            moved = value if self.cheap else value.cpu()
            return moved.to(self._dtype if value.is_floating_point() else value.dtype, copy=moved is value)
        if isinstance(value, list | tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, torch.device):
            return self._device
        return self._dtype if isinstance(value, torch.dtype) and value.is_floating_point else value


def _nonzero_share(values: Tensor) -> float:
    return int(torch.count_nonzero(values)) / values.numel()


@contextmanager
def without_tuning() -> Iterator[None]:
    """cuDNN's search for the best kernel for a new shape or dtype takes time and all the free memory."""
    if not torch.backends.cudnn.benchmark:
        yield
        return
    try:
        torch.backends.cudnn.benchmark = False
        yield
    finally:
        torch.backends.cudnn.benchmark = True


@contextmanager
def _leaving_no_trace(call: Call, device: torch.device) -> Iterator[None]:
    # Only torch's own ops can be relied on to declare that they draw.
    random = None if getattr(call.op, "namespace", None) == "aten" else RandomState(device)
    before = None if random is None else _generator_state(device)
    try:
        with without_tuning():
            yield
        if before is not None and not before.equal(_generator_state(device)):
            raise RuntimeError("The op draws random numbers, so its result cannot be computed again.")
    finally:
        if random is not None:
            random.undo_draws()


def _generator_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
