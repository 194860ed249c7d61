"""One op under the tracer: what its inputs held, and whether its kernel or its true result is at fault."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops, slicing
from amp_recipes.tracing.origin import Origin, Site
from amp_recipes.tracing.recomputation import Recomputation

_MARGIN = 0.9  # of the dtype's limit; a result that rounding may have pushed over it is no kernel's fault


@dataclass
class TracedCall(ops.Call):
    """A call, with what is known of it.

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
        true_peak = wider.peak() if wider else self.foreseen
        if true_peak is None:
            return origin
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
