"""A host's cast of the batch to half precision, and the fields that are spared it."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import named_tensors


class Field(NamedTuple):
    """A tensor that the step gets, the dtype to which it was cast, and the tensor that the loader gave."""

    name: str
    tensor: Tensor
    dtype: torch.dtype
    source: Tensor

    def exact(self) -> Tensor:
        return self.source.detach().to(self.tensor.device, torch.float32, copy=True)


class BatchCast:
    """A healthy step's values are not looked at. A field that a hook has changed since the cast cannot be traced.

    Attributes:
        is_wide: Whether any field of this batch is in fp32.
    """

    def __init__(self) -> None:
        self.is_wide = False
        self._batch: Any = None
        self._fields: list[Field] | None = None
        self._cast: Callable[[Any], Any] = lambda batch: batch
        self._is_first = True

    def convert(self, cast: Callable[[Any], Any], batch: Any, spared: list[str]) -> Any:
        """Return ``cast(batch)``, with the fields named in ``spared`` in fp32. It adds those that are too large."""
        self._cast = cast
        self._batch = batch
        self._fields = None
        self.is_wide = False
        if self._is_first:  # later ones are looked at only if their step fails
            self._is_first = False
            spared += self.overflowed(spared)
        converted = cast(batch)
        if spared:
            sources = dict(named_tensors(batch, "batch"))
            for name, tensor in named_tensors(converted, "batch"):
                if name in spared and name in sources and _was_narrowed(sources[name], tensor):
                    tensor.data = sources[name].detach().to(torch.float32, copy=True)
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
        self._batch = self._fields = None


def _was_narrowed(source: Tensor, tensor: Tensor) -> bool:
    wide = source.dtype in (torch.float32, torch.float64) and finite.is_dense(source) and not source.requires_grad
    return wide and tensor.dtype in finite.HALF_DTYPES and finite.is_dense(tensor) and tensor.shape == source.shape


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
