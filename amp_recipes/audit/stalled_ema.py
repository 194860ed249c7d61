"""Find a half-precision copy of the weights, such as a moving average, whose updates are rounded away.

A frozen teacher also stays behind its student. What tells the two apart is that nobody writes to the teacher.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.numerics.slicing import sample
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.torch_hooks import private_tensors

_LONGEST_WATCH = 64
_FEWEST_WRITES = 3  # batches
_MOST_WATCHED = 8
_SAMPLED = 256
_FEWEST_VALUES = 4
_LAG = (4, 64)  # in epsilons: a value this far behind should move; one further behind moves in any dtype
_STALLED = 0.75  # of those values


class _CountsWrites(nn.Parameter):
    """The usual ``.data`` has a count of writes of its own, which leaves no trace of ``weight.data.lerp_(...)``.

    The values cannot show such a write either: it is rounded away.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return nn.Parameter(*args, **kwargs)  # as for a deepcopy, which nobody would give its class back

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        private_tensors.set_data(self, value)


@dataclass
class Copy:
    """A tensor without gradients that lies near a weight that trains, its ``twin``."""

    name: str
    tensor: Tensor
    twin: str
    before: Tensor
    lagging: Tensor
    stamp: int = 0
    writes: int = 0

    @property
    def unmoved_share(self) -> float:
        return float((_values(self.tensor) == self.before)[self.lagging].float().mean())


class StalledCopies:
    """Watches for a few batches, after 4, 16, 64 and so on. It ends with the first copy that it finds."""

    def __init__(self) -> None:
        self._watched: list[Copy] = []
        self._batches = 0
        self._next_start = 4
        self._end = 0

    def after_batch(self, state: ModelState) -> Copy | None:
        """Call it while the weights that train have their gradients."""
        self._batches += 1
        if self._batches == self._next_start:
            self._next_start = 4 * self._batches
            self._end = self._batches + min(self._batches, _LONGEST_WATCH)
            self._watched = _copies_in(state)
            for copy in self._watched:
                if type(copy.tensor) is nn.Parameter and not state.tree.compiled:
                    copy.tensor.__class__ = _CountsWrites
        for copy in self._watched:
            stamp = private_tensors.write_count([copy.tensor])
            if copy.stamp not in (0, stamp):
                copy.writes += 1
            copy.stamp = stamp
        if self._batches != self._end:
            return None
        written = [copy for copy in self._watched if copy.writes >= _FEWEST_WRITES]
        self.stop()
        found = next((copy for copy in written if copy.unmoved_share >= _STALLED), None)
        if found is not None:
            self._next_start = 0
        return found

    def stop(self) -> None:
        for copy in self._watched:
            if copy.tensor.__class__ is _CountsWrites:
                object.__setattr__(copy.tensor, "__class__", nn.Parameter)
        self._watched = []


def _values(tensor: Tensor) -> Tensor:
    return sample(tensor.detach(), _SAMPLED).to(torch.float32, copy=True)


def _copies_in(state: ModelState) -> list[Copy]:
    held = {name: tensor for _, name, tensor in state.tree.named_state()}
    held |= dict(pair for slot in state.attributes() for pair in named_tensors(slot.holder[slot.key], slot.name))
    training: dict[torch.Size, list[str]] = {}
    for name, tensor in held.items():
        if isinstance(tensor, nn.Parameter) and tensor.grad is not None and finite.is_dense(tensor):
            training.setdefault(tensor.shape, []).append(name)
    frozen = [
        name
        for name, tensor in held.items()
        if tensor.dtype in finite.HALF_DTYPES and finite.is_dense(tensor) and tensor.is_leaf
        if tensor.grad is None and tensor.shape in training
    ]
    # Matrices first, which resemble nothing by chance; and from all over the model, which may hold several copies.
    frozen = [name for name in frozen if held[name].dim() > 1] or frozen
    copies = []
    for name in frozen[:: len(frozen) // _MOST_WATCHED + 1]:
        tensor = held[name]
        values = _values(held[name])
        distances = {twin: (_values(held[twin]) - values).abs() for twin in training[tensor.shape]}
        twin = min(distances, key=lambda each: float(distances[each].norm()))
        lag = distances[twin] / (torch.finfo(tensor.dtype).eps * values.abs())
        lagging = (lag > _LAG[0]) & (lag < _LAG[1])
        if int(lagging.sum()) >= _FEWEST_VALUES and distances[twin].norm() < values.norm():
            copies.append(Copy(name, tensor, twin, values, lagging))
    return copies
