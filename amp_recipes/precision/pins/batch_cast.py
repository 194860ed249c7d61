"""A host's cast of the batch to half precision, and the fields that are spared it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.precision.pins.whole_numbers import Change, WholeNumbers


class Field(NamedTuple):
    """A tensor that the step gets, the dtype to which it was cast, and the tensor that the loader gave."""

    name: str
    tensor: Tensor
    dtype: torch.dtype
    source: Tensor

    def exact(self) -> Tensor:
        return self.source.detach().to(self.tensor.device, torch.float32, copy=True)


class BatchCast:
    """A healthy step's values are looked at only if they are whole numbers, and only if ``keeps_whole_numbers``.

    A field that a hook has changed since the cast cannot be traced.

    Attributes:
        is_wide: Whether any field of this batch is in fp32.
        changes: The whole numbers that the cast of this batch would have changed, until they have had their incident.
    """

    def __init__(self, *, keeps_whole_numbers: bool) -> None:
        self.is_wide = False
        self.changes: list[Change] = []
        self._whole_numbers = WholeNumbers() if keeps_whole_numbers else None
        self._batch: Any = None
        self._fields: list[Field] | None = None
        self._cast: Callable[[Any], Any] = lambda batch: batch
        self._is_first = True

    def convert(self, cast: Callable[[Any], Any], batch: Any, spared: list[str]) -> Any:
        """Return ``cast(batch)``, with the fields named in ``spared`` in fp32. It adds those that must be."""
        self._cast = cast
        self._batch = batch
        self._fields = None
        self.is_wide = False
        if self._is_first:  # later ones are looked at only if their step fails
            self._is_first = False
            spared += self.overflowed(spared)
        return self.keeping_exact(cast, batch, spared, name="batch")

    def keeping_exact(self, cast: Callable[[Any], Any], inputs: Any, spared: list[str], *, name: str) -> Any:
        """Return ``cast(inputs)``, with the ``spared`` fields in fp32. It adds those with whole numbers to keep."""
        converted = cast(inputs)
        if converted is inputs:
            return inputs
        sources = {field: source for field, source in named_tensors(inputs, name) if _may_be_narrowed(source)}
        for field, source in sources.items():
            if self._whole_numbers is None or field in spared:
                continue
            if (change := self._whole_numbers.change_in(field, source, cast)) is not None:
                self.changes.append(change)
                spared.append(field)
        if spared:
            for field, tensor in named_tensors(converted, name):
                if field in spared and field in sources and _was_narrowed(sources[field], tensor):
                    tensor.data = sources[field].detach().to(torch.float32, copy=True)
                    self.is_wide = True
        return converted

    def overflowed(self, spared: Collection[str]) -> list[str]:
        """The further fields in which the cast makes inf. Far below zero lies a mask, for which -inf does as well."""
        return [
            name
            for name, source in named_tensors(self._batch, "batch")
            if name not in spared and _was_narrowed(source, self._cast(source))
            if bool((self._cast(source).isinf() & source.isfinite() & (source > -1e8)).any())
        ]

    def fields(self, tensors: Iterable[Tensor]) -> list[Field]:
        """Which of the step's ``tensors`` come from the cast: known by value, since the batch may have moved."""
        if self._fields is None:
            sources = [(name, s) for name, s in named_tensors(self._batch, "batch") if s.is_floating_point()]
            self._fields = []
            for tensor in tensors:
                for name, source in sources:
                    if _was_narrowed(source, tensor) and _same(source.to(tensor.dtype).to(tensor.device), tensor):
                        self._fields.append(Field(name, tensor, tensor.dtype, source))
                        break
        return self._fields

    def spare(self, tensors: Iterable[Tensor], names: Collection[str]) -> None:
        """Give the fields of the running step the precision that they would have had, had ``names`` been spared."""
        for field in self.fields(tensors) if names or self._fields else ():
            if field.name in names:
                field.tensor.data = field.exact()
                self.is_wide = True
            elif field.tensor.dtype != field.dtype:
                field.tensor.data = field.exact().to(field.dtype)

    def release(self) -> None:
        self.changes = []
        self._batch = self._fields = None


def _may_be_narrowed(source: Tensor) -> bool:
    return source.dtype in (torch.float32, torch.float64) and finite.is_dense(source) and not source.requires_grad


def _was_narrowed(source: Tensor, tensor: Tensor) -> bool:
    is_narrow = tensor.dtype in finite.HALF_DTYPES and finite.is_dense(tensor)
    return is_narrow and _may_be_narrowed(source) and tensor.shape == source.shape


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
