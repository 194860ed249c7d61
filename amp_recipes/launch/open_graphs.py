"""The graphs that a model's calls have left. Until its backward pass, each needs the weights in the dtypes it saw."""

from itertools import islice
from typing import Any
from weakref import WeakSet

from amp_recipes.numerics.nested import tensors_in

_MOST_OUTPUTS = 8


class OpenGraphs:
    def __init__(self) -> None:
        self._markers: WeakSet[_Marker] = WeakSet()

    @property
    def awaits_backward(self) -> bool:
        return any(not marker.is_reached for marker in self._markers)

    def note(self, output: Any) -> None:
        marker = _Marker()
        self._markers.add(marker)
        nodes = (tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None)
        for node in islice(nodes, _MOST_OUTPUTS):
            node.register_prehook(marker)


class _Marker:
    """A hook that only the graph holds, and that therefore ends with it."""

    is_reached = False

    def __call__(self, _: Any) -> None:
        self.is_reached = True
