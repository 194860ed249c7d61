"""What one operator call reads and writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite, kinds
from amp_recipes.torch_hooks import private_ops

OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "set_", "resize_"})
UNINITIALISED = frozenset({"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"})
# They turn NaN into an ordinary index or flag, unlike isnan and eq, by which a model looks for it on purpose.
DECIDING = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "gt", "ge", "lt", "le", "nms"})
MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "linear", "matmul"})
_PRODUCTS = ("conv", "linear", "matmul")
_MULTI_STEP = ("loss", "norm", "dist", "addc", "var", "std", "lerp", "sum", "mean", "pow", "prod", "attention", "div")


def flatten(values: Iterable[Any]) -> Iterator[Any]:
    """Yield an op's arguments or results one by one, those inside lists and tuples too."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from flatten(value)
        else:
            yield value


def map_arguments(function: Callable[[Any], Any], values: Any) -> Any:
    """Return an op's arguments, positional or by name, with ``function`` applied to each, inside lists too."""
    if isinstance(values, list | tuple):
        return type(values)([map_arguments(function, value) for value in values])
    if isinstance(values, dict):
        return {name: map_arguments(function, value) for name, value in values.items()}
    return function(values)


def dense_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among ``values`` that have memory of their own, and those that the others are made of."""
    for value in flatten(values):
        if isinstance(value, Tensor):
            yield from kinds.kind_of(value).traced(value)


def written_tensors(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    written = private_ops.written_arguments(op)
    return list(dense_tensors(args[i] if i < len(args) else kwargs.get(name) for i, name in written)) if written else []


def running_statistics(name: str, args: Any) -> list[Tensor]:
    """Return the statistics that a batch norm updates without declaring it. Its result does not depend on them."""
    updates = name.endswith("batch_norm") and len(args) > 5 and args[5] is True
    return list(dense_tensors(args[3:5])) if updates or name.startswith("batch_norm_gather_stats") else []


def is_attention(name: str) -> bool:
    return "attention" in name.lower() or "attn" in name.lower()


def is_product(name: str) -> bool:
    return name.rstrip("_") in MATRIX_PRODUCTS or "conv" in name


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a class for it. The CPU's, MPS's, the driver and cuBLAS raise plain errors."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    wordings = ("can't allocate memory", "out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, RuntimeError | OSError) and any(words in str(error) for words in wordings)


@dataclass
class Call:
    """An op with its arguments.

    Attributes:
        before: By ``id``, copies of small arguments from before the op wrote to them.
        returned: What the op returned.
    """

    op: Any
    args: Any
    kwargs: dict[str, Any]
    before: dict[int, Tensor] = field(default_factory=dict)
    returned: Any = None

    @functools.cached_property
    def name(self) -> str:
        return private_ops.op_name(self.op)

    @property
    def is_aten(self) -> bool:
        return getattr(self.op, "namespace", None) == "aten"

    @functools.cached_property
    def named(self) -> dict[str, Any]:
        """The arguments by name, the positional ones first. Those left at their default may be missing."""
        names = private_ops.argument_names(self.op) or map(str, range(len(self.args)))
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @property
    def packed(self) -> Tensor | None:
        """The argument that holds a quantized weight's bytes. They are no numbers, whatever their dtype."""
        return self.named.get(kinds.PACKED_ARGUMENTS[self.name]) if self.name in kinds.PACKED_ARGUMENTS else None

    def index_of(self, result: Tensor) -> int | None:
        """Return the place of ``result`` among what :meth:`run` returns."""
        results = _results(self.returned, self.op, self.args, self.kwargs)
        return next((index for index, found in enumerate(results) if found is result), None)

    def run(self, named: dict[str, Any]) -> list[Any]:
        """Run the op on other arguments. Return its results, or the tensors that it writes to if it has none."""
        args = list(named.values())[: len(self.args)]
        kwargs = {name: named[name] for name in self.kwargs}
        for name in private_ops.out_arguments(self.op):
            if isinstance(kwargs.get(name), Tensor):  # the result may have another shape now
                kwargs[name] = kwargs[name].new_empty(0)
        return _results(self.op(*args, **kwargs), self.op, args, kwargs)

    def draws_at_random(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in getattr(self.op, "tags", ()):
            return False
        rates = {"dropout", "dropout_p"}.intersection(private_ops.argument_names(self.op))
        return not rates or any(self.named.get(rate) for rate in rates)

    def with_fixed_dropout(self) -> Call:
        """Return a dropout as the product with the mask that it drew, and any other call as it is."""
        if self.name != "native_dropout" or self.args[2] is False or self.args[1] == 1:
            return self
        args = (self.args[0], self.returned[1], 1 / (1 - self.args[1]))
        return replace(self, op=torch.ops.aten.native_dropout_backward.default, args=args)


def _results(returned: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return written_tensors(op, args, kwargs) if returned is None else list(flatten([returned]))


def may_overflow_inside(op: Any, largest_input: float, dtype: torch.dtype) -> bool:
    """Whether a correct kernel could fail on the way to a result that fits, as a mean of large squares does."""
    name = private_ops.op_name(op)
    if any(word in name for word in _PRODUCTS):
        return False
    if private_ops.is_composite(op):
        return True
    return largest_input > torch.finfo(dtype).max ** 0.5 / 8 and any(word in name for word in _MULTI_STEP)


def reduced_precision_switch(name: str, dtype: torch.dtype) -> str | None:
    """Return the setting that now lets this op keep partial sums in ``dtype``, if there is one."""
    if name.rstrip("_") not in MATRIX_PRODUCTS or dtype not in finite.HALF_DTYPES:
        return None
    short = finite.dtype_name(dtype)
    for switch in (f"allow_{short}_accumulation", f"allow_{short}_reduced_precision_reduction"):
        if getattr(torch.backends.cuda.matmul, switch, False):
            return f"torch.backends.cuda.matmul.{switch}"
    return None
