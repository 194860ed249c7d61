"""Is a tensor finite? Cheaply for every step, and exactly for a failed one."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import kinds, slicing
from amp_recipes.numerics.kinds import ORDINARY_TYPES
from amp_recipes.numerics.kinds import is_dense as is_dense
from amp_recipes.torch_hooks import private_tensors

HALF_DTYPES = (torch.float16, torch.bfloat16)
_REAL_DTYPES = frozenset({*HALF_DTYPES, torch.float32, torch.float64})
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_SMALL = 2**14  # up to this many elements, copying tensors together costs less than a call for each
_JOINED = 16  # of those at a time, or the copy could be as large as a model's shard
_PLACE = attrgetter("device", "dtype")
_FORM = attrgetter("__class__", "dtype", "layout", "device", "is_nested")
_NORM_DROPS_NAN = ("mps",)  # its inf norm is a plain maximum, unlike its amax


def is_packed(tensor: Tensor) -> bool:
    """Whether the values of a dense tensor fill a stretch of memory, in any order. Only then are foreach ops fused."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def fusable_groups(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group dense tensors by device and dtype. Those with gaps go apart, or their whole group would not be fused."""
    for group in _grouped_by(_PLACE, list(tensors)).values():
        yield from _apart_from_gaps(group)


def _apart_from_gaps(group: list[Tensor]) -> Iterable[list[Tensor]]:
    return [group] if all(map(Tensor.is_contiguous, group)) else _grouped_by(is_packed, group).values()


def _grouped_by(key: Callable[[Tensor], Any], tensors: list[Tensor]) -> dict[Any, list[Tensor]]:
    """As a rule all are alike, and then no Python runs for each of them."""
    keys = list(map(key, tensors))
    if keys and keys.count(keys[0]) == len(keys):
        return {keys[0]: tensors}
    groups: dict[Any, list[Tensor]] = {}
    for each, tensor in zip(keys, tensors, strict=True):
        groups.setdefault(each, []).append(tensor)
    return groups


def computable(tensor: Tensor) -> Tensor:
    """Return float8 values, for which torch has few kernels, in bf16, which holds them exactly. Others stay."""
    return tensor.bfloat16() if tensor.dtype in FLOAT8_DTYPES else tensor


def real_values(tensor: Tensor) -> Tensor | None:
    """Return the floating-point numbers that ``tensor`` holds on this rank, as a dense tensor, or None."""
    values = kinds.kind_of(tensor).checked(tensor)
    if values is None or values.numel() == 0:
        return None
    if values.dtype in _REAL_DTYPES:
        return values.detach() if values.requires_grad else values
    if values.dtype in FLOAT8_DTYPES:
        return computable(values.detach())
    return torch.view_as_real(values.detach().resolve_conj()) if values.is_complex() else None


@torch.no_grad()
def finite_probes(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return scalars, still on their device, of which one is non-finite if any of ``tensors`` is.

    Values near fp32's limit can raise a false alarm, so confirm with :func:`is_finite`.
    """
    small, large, accelerated = _by_size(tensors)
    found: list[Tensor] = []
    for values in large:
        if values.dtype in HALF_DTYPES:
            found.extend(_lowest_and_highest(values))  # their sum would overflow
        else:
            found.append(values.sum())  # on a CPU a sum takes a tenth of the time of the largest magnitude
    for start in range(0, len(small), _JOINED):
        joined = private_tensors.flatten_all(small[start : start + _JOINED])
        found.append(joined.sum(dtype=torch.float32) if joined.dtype in HALF_DTYPES else joined.sum())
    if accelerated:
        found += [peaks.sum() for peaks in _peaks_of_groups(accelerated)]
    return found


@torch.no_grad()
def squared_norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return scalars, still on their device, whose sum is the squared norm of all ``tensors``.

    They serve as :func:`finite_probes` do, though values beyond 1e19 raise a false alarm.
    """
    small, large, accelerated = _by_size(tensors)
    joined = ([private_tensors.flatten_all(small[start : start + _JOINED])] for start in range(0, len(small), _JOINED))
    # A CPU widens half-precision values first, so those go in pieces.
    alone = ([part] for whole in large for part in (slicing.pieces(whole) if whole.dtype in HALF_DTYPES else [whole]))
    norms: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for group in itertools.chain(joined, alone, accelerated):
        found = private_tensors.norms(group)
        norms.setdefault((found[0].device, found[0].dtype), []).extend(found)
    return [vector.dot(vector) for vector in map(torch.stack, norms.values())]


def _by_size(tensors: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor], list[list[Tensor]]]:
    """Sort the tensors' real values into the CPU's small ones, its large ones, and fusable groups on accelerators."""
    on_cpu: list[Tensor] = []
    accelerated: list[list[Tensor]] = []
    unusual: list[Tensor] = []
    for (kind, dtype, layout, device, is_nested), group in _grouped_by(_FORM, list(tensors)).items():
        is_real = kind in ORDINARY_TYPES and dtype in _REAL_DTYPES and layout is torch.strided
        is_plain = is_real and not is_nested and device.type != "meta"
        if not (is_plain and all(map(Tensor.numel, group)) and not any(map(private_tensors.is_implicit_zero, group))):
            unusual += [values for values in map(real_values, group) if values is not None]
        elif device.type == "cpu":
            on_cpu += group
        else:
            accelerated += _apart_from_gaps(group)
    if unusual:
        on_cpu += [values for values in unusual if values.is_cpu]
        accelerated += fusable_groups(values for values in unusual if not values.is_cpu)
    small = [values for values in on_cpu if values.numel() <= _SMALL]
    return small, [values for values in on_cpu if values.numel() > _SMALL], accelerated


def largest_magnitudes(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the peaks of dense, real tensors on accelerators: a vector or two for each device, in no order."""
    return _peaks_of_groups(fusable_groups(tensors))


def _peaks_of_groups(groups: Iterable[list[Tensor]]) -> list[Tensor]:
    peaks: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for group in groups:
        device = group[0].device
        dtype = group[0].dtype
        wide = torch.float32 if dtype in HALF_DTYPES else dtype  # CUDA stacks mixed dtypes one tensor at a time
        if device.type in _NORM_DROPS_NAN:
            found = [torch.maximum(-values.amin(), values.amax()).to(wide) for values in group]
        else:
            found = list(private_tensors.largest_magnitudes(group, wide))
        peaks.setdefault((device, wide), []).extend(found)
    return [torch.stack(group) for group in peaks.values()]


def extremes(tensor: Tensor) -> tuple[float, float]:
    """Return the lowest and the highest value; both NaN if any value is. Waits for the device."""
    values = real_values(tensor)
    if values is None:
        return 0.0, 0.0
    low, high = _lowest_and_highest(values)
    if values.is_cpu:
        return low.item(), high.item()
    lowest, highest = torch.stack((low, high)).tolist()  # one read
    return lowest, highest


def _lowest_and_highest(values: Tensor) -> tuple[Tensor, Tensor]:
    # aminmax copies a tensor that is not contiguous, an expanded one at its full size.
    return torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())


def peak(tensor: Tensor) -> float:
    """Return the largest magnitude."""
    low, high = extremes(tensor)
    return max(high, -low)


def peak_on_device(values: Tensor) -> Tensor:
    """Return the largest magnitude of dense, real ``values``, with no read. Autocast would widen a norm."""
    low, high = _lowest_and_highest(values)
    return torch.maximum(-low, high)


def peak_below(tensor: Tensor, limit: float = math.inf) -> float:
    """Return the largest magnitude below ``limit``: by default, the largest finite one."""
    if (overall := peak(tensor)) < limit:
        return overall
    tensor = computable(tensor)
    wide = torch.promote_types(tensor.dtype, torch.float32)
    magnitudes = (piece.to(wide).abs() for piece in slicing.pieces(tensor.detach()))
    return max(peak(piece.where(piece < limit, 0.0)) for piece in magnitudes)


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(peak(tensor))


def non_finite_kinds(tensor: Tensor) -> frozenset[str]:
    """Return which of ``"NaN"``, ``"inf"`` and ``"-inf"`` occur in ``tensor``."""
    values = real_values(tensor)
    low, high = extremes(tensor)
    if values is None or not math.isnan(high):
        return frozenset(str(extreme) for extreme in (low, high) if math.isinf(extreme))
    beside_nan = (extremes(piece.nan_to_num(0.0, math.inf, -math.inf)) for piece in slicing.pieces(values))
    return frozenset({"NaN", *(str(extreme) for pair in beside_nan for extreme in pair if math.isinf(extreme))})


def count_non_finite(values: Tensor) -> int:
    return sum(piece.numel() - int(computable(piece).isfinite().sum()) for piece in slicing.pieces(values))


def worst(found: Iterable[str]) -> str:
    return min(found, key=["NaN", "inf", "-inf"].index)


def dtype_name(dtype: torch.dtype) -> str:
    names = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
    return names.get(dtype, str(dtype).removeprefix("torch."))
