"""Copy a model's many small buffers, such as its batch norms', with no Python for each of them."""

import itertools
import operator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics.finite import is_dense
from amp_recipes.snapshot.saved_objects import JOINED_DTYPES, SMALL, SavedObjects
from amp_recipes.snapshot.slots import Slot

_FORM = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class KeptBuffers(NamedTuple):
    """The buffers before one step.

    Attributes:
        others: The positions of those whose values are yet to be copied.
        floating: The groups of floating-point ones among the rest.
    """

    holders: list[dict[str, Any]]
    slots: list[Slot]
    values: list[Any]
    others: list[int]
    floating: list[list[Tensor]]

    def joined_now(self) -> list[Tensor] | None:
        """Return the present values of each floating group, or None if the step has replaced or reshaped a buffer."""
        if all(map(operator.is_, _values_in(self.holders), self.values)):
            with suppress(RuntimeError):
                return list(map(_join, self.floating))
        return None


class Buffers:
    """They are sorted anew only when one has come or gone, or has another form.

    Args:
        holders: Each module's prefix, and its own dict of buffers.
    """

    def __init__(self, holders: list[tuple[str, dict[str, Any]]]) -> None:
        self._prefixes = [prefix for prefix, _ in holders]
        self._holders = [holder for _, holder in holders]
        self._slots: list[Slot] = []
        self._others: list[int] = []
        self._layout: tuple[list[Any], ...] = ()
        self._is_joined: list[bool] = []
        self._groups: list[tuple[list[bool], list[torch.Size]]] = []  # which of the buffers, and their shapes

    def keep(self, saved: SavedObjects) -> KeptBuffers:
        """Keep which tensors the buffers are, and the values of small scalars and vectors."""
        saved.keep_dicts(self._holders)
        values = _values_in(self._holders)
        if self._layout_of(values) != self._layout:
            self._sort(values)
        floating = []
        for members, shapes in self._groups:
            group = list(itertools.compress(values, members))
            saved.keep_joined(group, shapes, _join(group))
            if group[0].is_floating_point():
                floating.append(group)
        return KeptBuffers(self._holders, self._slots, values, self._others, floating)

    def _layout_of(self, values: list[Any]) -> tuple[list[Any], ...]:
        kinds = list(map(type, values))
        same_kinds = bool(self._layout) and kinds == self._layout[0]
        forms = list(map(_FORM, itertools.compress(values, self._is_joined))) if same_kinds else []
        return kinds, list(map(list, self._holders)), forms

    def _sort(self, values: list[Any]) -> None:
        named = zip(self._prefixes, self._holders, strict=True)
        self._slots = [Slot(prefix + key, holder, key) for prefix, holder in named for key in holder]
        keys = [(value.device, value.dtype, value.dim()) if _can_be_joined(value) else None for value in values]
        self._is_joined = [key is not None for key in keys]
        self._others = [index for index, key in enumerate(keys) if key is None]
        self._groups = []
        for group in dict.fromkeys(filter(None, keys)):
            members = [key == group for key in keys]
            self._groups.append((members, [value.shape for value in itertools.compress(values, members)]))
        self._layout = (list(map(type, values)),)
        self._layout = self._layout_of(values)


def _values_in(holders: list[dict[str, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(dict.values, holders)))


def _join(group: list[Tensor]) -> Tensor:
    return torch.cat(group) if group[0].dim() else torch.stack(group)


def _can_be_joined(value: Any) -> bool:
    is_plain = type(value) is Tensor and is_dense(value) and not value.requires_grad
    return is_plain and value.dtype in JOINED_DTYPES and value.dim() <= 1 and value.numel() <= SMALL
