"""What an op should have computed: its result in the next wider dtype, a piece at a time."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops, slicing
from amp_recipes.numerics.ops import Call
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.tracing.op_axes import SUMMED, Cutter
from amp_recipes.tracing.origin import Origin, Site

_MOST_ON_CPU = 2**24  # elements of a piece that cannot be cut any further
_WORTH_CUTTING = 0.9  # a cut must leave at most this share of a piece
_MARGIN = 0.9  # of the dtype's limit; a result that rounding may have pushed over it is no kernel's fault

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

    def peak(self, *, of_magnitudes: bool = False, spread: Counter[int] | None = None) -> float | None:
        """Return the largest magnitude of the true result, or of that for the magnitudes of the arguments.

        Args:
            spread: Gets the exponents of a sample of that result.
        """

        def measure(piece: Tensor) -> float:
            if spread is not None:
                spread.update(slicing.exponents(piece))
            return finite.peak(piece)

        highest = 0.0
        for block in slicing.blocks(self._result.shape, [self._lengths[dim] for dim in range(self._result.dim())]):
            found = self._measure(block, measure, of_magnitudes)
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
            has_numbers = value.is_floating_point() and value is not self._call.packed
            value = value.detach()
            moved = value if self.cheap else value.cpu()
            return moved.to(self._dtype if has_numbers else value.dtype, copy=moved is value)
        if isinstance(value, torch.device):
            return self._device
        return self._dtype if isinstance(value, torch.dtype) and value.is_floating_point else value


@dataclass
class TracedCall(Call):
    """A call under the tracer, which can tell whether its kernel or its true result is at fault.

    Attributes:
        inputs: The floating-point tensors that it reads.
        held: By ``id``, the non-finite kinds and the finite peak of each input before the op wrote to it.
        foreseen: The true peak of a large result that is written in place, measured while the input was still there.
    """

    site: Site = field(default_factory=Site)
    inputs: list[Tensor] = field(default_factory=list)
    held: dict[int, tuple[frozenset[str], float]] = field(default_factory=dict)
    foreseen: float | None = None

    def before_writing(self, written: list[Tensor]) -> None:
        """Keep what is needed of the inputs that the op is about to overwrite."""
        overwritten = self._inputs_among(written)
        for tensor in overwritten:
            if math.isfinite(peak := finite.peak(tensor)):
                self.held[id(tensor)] = frozenset(), peak
            else:
                self.held[id(tensor)] = finite.non_finite_kinds(tensor), finite.peak_below(tensor)
        elements = sum(tensor.numel() for tensor in overwritten)
        if elements <= slicing.piece_size(elements):
            self.before = {id(tensor): tensor.detach().clone() for tensor in overwritten}
        elif len(written) == 1 and (wider := Recomputation(self, written[0])).cheap:
            self.foreseen = wider.peak()

    def kinds_read(self, tensor: Tensor) -> frozenset[str]:
        """Return the non-finite values that an input held when the op read it."""
        return self.held[id(tensor)][0] if id(tensor) in self.held else finite.non_finite_kinds(tensor)

    def recomputed(self, origin: Origin, output: Tensor) -> Origin:
        """Return ``origin`` with what the op's result in a wider dtype says of it."""
        overwritten = self._inputs_among(ops.written_tensors(self.op, self.args, self.kwargs))
        wider = Recomputation(self, output) if all(id(tensor) in self.before for tensor in overwritten) else None
        spread: Counter[int] = Counter()
        true_peak = wider.peak(spread=spread) if wider else self.foreseen
        if true_peak is None:
            return origin
        origin = replace(origin, spread=tuple(sorted(spread.items())))
        limit = _MARGIN * torch.finfo(output.dtype).max
        if not true_peak < limit:
            return replace(origin, true_peak=true_peak)
        if switch := ops.reduced_precision_switch(self.name, output.dtype):
            largest_sum = wider.peak(of_magnitudes=True) if wider else None  # no partial sum is larger
            if largest_sum is None or largest_sum >= limit:
                return replace(origin, true_peak=true_peak, switch=switch)
        sound = ops.may_overflow_inside(self.op, max(map(self._peak_read, self.inputs), default=0.0), output.dtype)
        return replace(origin, true_peak=true_peak, miscomputed=not sound)

    def _peak_read(self, tensor: Tensor) -> float:
        """Return the largest finite magnitude that an input held. A mask's -inf overflows nothing."""
        return self.held[id(tensor)][1] if id(tensor) in self.held else finite.peak_below(tensor)

    def _inputs_among(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor for tensor in self.inputs if any(tensor is other for other in tensors)]


def run_wider(call: Call, named: dict[str, Any]) -> list[Any]:
    """Run the op of ``call`` on arguments that were widened, and return its results."""
    if "half_to_float" in named:
        named = named | {"half_to_float": False}
    if not torch.backends.cudnn.benchmark:
        return call.run(named)
    # Its search for a new shape's best kernel takes all the free memory.
    with assigned(torch.backends.cudnn, benchmark=False):
        return call.run(named)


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
