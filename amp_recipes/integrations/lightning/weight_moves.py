"""Whether an optimizer has moved its weights before it calls its closure."""

from typing import Any

from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import written_tensors
from amp_recipes.torch_hooks import private_ops, private_tensors


class WeightMoves(private_ops.OpObserver):
    """A write through ``.data`` leaves no mark on a weight, so the ops are watched. Most optimizers run none there."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self._stamp = private_tensors.write_count(weights)
        self._written: set[int] = set()

    def any(self) -> bool:
        if private_tensors.write_count(self._weights) != self._stamp:
            return True
        storages = (weight.untyped_storage().data_ptr() for weight in self._weights if finite.is_dense(weight))
        return bool(self._written) and not self._written.isdisjoint(storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._written.update(target.untyped_storage().data_ptr() for target in written_tensors(op, args, kwargs))
        return self.run(op, args, kwargs)
