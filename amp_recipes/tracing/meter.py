"""Measure, during a traced step, how much of the dtype's range each module uses."""

import math

import torch
from torch import Tensor

from amp_recipes.incident import AuditReport
from amp_recipes.numerics import finite, slicing
from amp_recipes.numerics.ops import Call, is_product
from amp_recipes.tracing.origin import Site
from amp_recipes.tracing.recomputation import Recomputation

FP16_MAX = torch.finfo(torch.float16).max
LARGEST = {"fp16": FP16_MAX, "bf16": torch.finfo(torch.bfloat16).max}
# Where gradients shrink. CUDA's softmax with an fp32 result rounds to fp16 inside its own backward op.
_ROUNDING = frozenset(
    {"mm", "bmm", "mul", "div", "_to_copy", "convolution_backward"}
    | {"_softmax_backward_data", "_log_softmax_backward_data"}
)
_WRITING = frozenset({"masked_fill", "where", "fill", "full", "full_like", "new_full", "scalar_tensor", "lift_fresh"})
_SMALLEST_MASK = 9e3  # -1e4 is the mildest in common use
_MASK_SPREAD = 0.02  # a mask is added to scores, which are small beside it


class Meter:
    """Collects each module's largest value and, if asked to, the gradient values that round to zero.

    Attributes:
        peaks: The largest finite magnitude of each module's own ops, in call order. Masks do not count.
        half_modules: The modules whose own ops gave a half-precision result.
        fp32_in_backward: The modules whose code computed a product in fp32 during a backward pass.
    """

    def __init__(self, *, underflow: bool) -> None:
        self.peaks: dict[str, float] = {}
        self.half_modules: set[str] = set()
        self.fp32_in_backward: set[str] = set()
        self._headroom: dict[str, float] = {}
        self._footroom: dict[str, float] = {}  # of the gradients
        self._dtypes: dict[str, torch.dtype] = {}
        self._overflowed: set[str] = set()
        self._mask_levels: set[float] = set()
        self._counts_underflow = underflow
        self._lost = 0.0
        self._gradients = 0.0

    def note(self, site: Site, output: Tensor, low: float, high: float, *, backward: bool) -> None:
        if output.is_complex():
            return
        path = site.module or ""
        limit = torch.finfo(output.dtype).max
        # Masks and clamps are filled with the dtype's limit on purpose.
        peak = max(high if high < limit else 0.0, -low if low > -0.9 * limit else 0.0, 0.0)
        if peak >= _SMALLEST_MASK and not backward:
            peak = self._beside_masks((site.op or "").rstrip("_"), output, peak)
        self.peaks[path] = max(self.peaks.get(path, 0.0), peak)
        if output.dtype not in finite.HALF_DTYPES:
            if site.in_backward and is_product(site.op or ""):
                self.fp32_in_backward.add(path)
            return
        self.half_modules.add(path)
        self._dtypes[path] = output.dtype
        if backward:
            if peak > 0 and math.isfinite(high) and output.dim() > 1:  # a bias's gradient may be zero by design
                room = peak / torch.finfo(output.dtype).tiny
                self._footroom[path] = min(self._footroom.get(path, math.inf), room)
            return  # the loss scale is meant to fill the range
        if not math.isfinite(high):
            self._overflowed.add(path)
        elif peak > 0:
            self._headroom[path] = min(self._headroom.get(path, math.inf), limit / peak)

    def count_underflow(self, call: Call, gradient: Tensor) -> None:
        """Count the values of ``gradient`` that fp16 rounded to zero. A large one is judged by a sample."""
        if not self._counts_underflow or gradient.dtype != torch.float16 or call.name not in _ROUNDING:
            return
        wider = Recomputation(call, gradient)
        if gradient.numel() and wider.cheap and (shares := wider.nonzero_shares()):
            kept, true = shares
            self._lost += max(true - kept, 0.0) * gradient.numel()
            self._gradients += max(true, kept) * gradient.numel()

    def report(self) -> AuditReport:
        """Return the measurements, less the modules that overflowed: the audit judges those by their effect."""
        headroom = {path: room for path, room in self._headroom.items() if path not in self._overflowed}
        footroom = dict(self._footroom)
        for path, room in headroom.items():
            limits = torch.finfo(self._dtypes[path])
            footroom[path] = min(footroom.get(path, math.inf), limits.max / room / limits.tiny)
        return AuditReport(
            headroom,
            grad_underflow=self._lost / self._gradients if self._gradients else None,
            footroom=footroom,
            modules=tuple(self._dtypes),
            dtypes=tuple(map(finite.dtype_name, set(self._dtypes.values()))),
        )

    def _beside_masks(self, op: str, output: Tensor, peak: float) -> float:
        """Return the peak without the constants that the model's author chose, such as -5e4 for a hidden position."""
        if op in _WRITING or (op == "mul" and _is_zero_or(output, peak)):
            self._mask_levels.add(peak)
        for level in sorted(self._mask_levels, reverse=True):
            if abs(peak - level) <= _MASK_SPREAD * level:
                peak = finite.peak_below(output, (1 - _MASK_SPREAD) * level)
        return peak


def _is_zero_or(tensor: Tensor, size: float) -> bool:
    """Whether ``tensor`` holds zeros and values of that size, and nothing else."""
    pieces = list(slicing.pieces(tensor.detach()))
    return all(((p == 0) | (p.abs() == size)).all() for p in pieces) and any((p == 0).any() for p in pieces)
