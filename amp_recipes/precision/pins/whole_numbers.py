"""Find ids, positions and timesteps that a host's cast would change: bf16 has no odd number above 256."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics import finite

_LARGEST = 2**24  # above it every fp32 value is whole
_MOST_COLUMNS = 256
_FEWEST_ROWS = 4  # in fewer, a column may be whole by chance


class Change(NamedTuple):
    """A whole number in a field of the batch, and what the cast makes of it."""

    field: str
    dtype: str
    number: int
    rounded: float


class WholeNumbers:
    """Looks at each kind of field once, and from then on only at those that held whole numbers.

    A table of features may hold them in some of its columns. Negative ones do not count: those are masks and padding.
    """

    def __init__(self) -> None:
        self._watched: dict[tuple[Any, ...], torch.dtype | None] = {}  # the dtype to which such a field is cast

    def change_in(self, name: str, field: Tensor, cast: Callable[[Tensor], Tensor]) -> Change | None:
        """Return one of the whole numbers in ``field`` that ``cast`` would change, if there is any."""
        kind = name, field.dim(), _columns(field)
        if kind not in self._watched:
            self._watched[kind] = _dtype_to_watch(field, cast)
        dtype = self._watched[kind]
        if dtype is None or not field.numel() or field.amax() <= 2 / torch.finfo(dtype).eps:
            return None
        numbers = _whole_part(field)
        changed = numbers[(numbers > 0) & (numbers < _LARGEST) & (numbers.to(dtype) != numbers)]
        if not len(changed):
            return None
        number = changed.max()
        return Change(name, finite.dtype_name(dtype), int(number), float(number.to(dtype)))


def _dtype_to_watch(field: Tensor, cast: Callable[[Tensor], Tensor]) -> torch.dtype | None:
    dtype = cast(field).dtype
    numbers = _whole_part(field)
    if dtype not in finite.HALF_DTYPES or (field.numel() and not numbers.numel()):
        return None
    # On an accelerator each look is a read, which masks and one-hot labels are not worth.
    return dtype if field.is_cpu or bool((numbers > 1).any()) else None


def _columns(field: Tensor) -> int:
    """Return the number of features if ``field`` may be a table of them, or else 1."""
    return field.shape[-1] if field.dim() in (2, 3) and 0 < field.shape[-1] <= _MOST_COLUMNS else 1


def _whole_part(field: Tensor) -> Tensor:
    """Return the columns that hold only whole numbers, with NaN for a missing one."""
    columns = _columns(field)
    table = field.reshape(-1, columns if field.numel() >= _FEWEST_ROWS * columns else 1)
    return table[:, ~(table.frac().abs() > 0).any(0)]
