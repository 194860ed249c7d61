"""Find the non-finite value that a step has looked at, and then kept to itself."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from amp_recipes.numerics import finite
from amp_recipes.torch_hooks import private_tensors

_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_READS = frozenset({"item", "tolist", "detach", "__float__", *_COMPARISONS, *(f"__{name}__" for name in _COMPARISONS)})


class TestedValues(TorchFunctionMode):
    """Notes the results of a forward pass that Python tests for NaN, and the scalars that it reads or compares."""

    def __init__(self) -> None:
        super().__init__()
        self._scalars: list[Tensor] = []
        self._last_tested: Tensor | None = None

    def non_finite(self) -> list[Tensor]:
        """Return the last non-finite scalar, or else the last tested tensor, unless it holds only a mask's -inf."""
        found = [scalar for scalar in self._scalars if not finite.is_finite(scalar)]
        if not found and self._last_tested is not None and finite.non_finite_kinds(self._last_tested) - {"-inf"}:
            return [self._last_tested]
        return found[-1:]

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if args and isinstance(value := args[0], Tensor) and (name in _TESTS or name in _READS):
            self._note(value, tested=name in _TESTS)
        return function(*args, **(kwargs or {}))

    def _note(self, value: Tensor, *, tested: bool) -> None:
        if value.grad_fn is None or private_tensors.inside_function_transform():
            return
        if value.numel() == 1:
            self._scalars.append(value)
        elif tested:
            self._last_tested = value
