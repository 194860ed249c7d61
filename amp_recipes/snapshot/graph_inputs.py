"""Inputs that come with a graph, as one model's output does when it is handed to the next."""

from typing import Any

import torch
from torch import Tensor

from amp_recipes.snapshot.saved_objects import restore_values
from amp_recipes.snapshot.slots import Slot
from amp_recipes.torch_hooks import private_tensors


def has_graph(value: Any) -> bool:
    return type(value) is Tensor and value.grad_fn is not None and value.layout is torch.strided and not value.is_nested


class GraphInput:
    """A write in place becomes a part of the tensor's graph, and cannot be undone.

    So each replay then gets a copy of the tensor from before the first run.

    Attributes:
        places: Where the step finds the tensor.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.places: list[Slot] = []
        self._writes = private_tensors.write_count([tensor])
        self._before = _copy_in_graph(tensor)
        self._stand_in: Tensor | None = None

    def restore(self) -> None:
        if private_tensors.write_count([self.tensor]) == self._writes:
            restore_values(self.tensor, self._before.detach())  # a write through `.data` is not counted
            return
        self._stand_in = _copy_in_graph(self._before)
        for place in self.places:
            place.write(self._stand_in)

    def release(self) -> None:
        """Give the tensor the values that the last run has left, and its places back."""
        if self._stand_in is None:
            return
        restore_values(self.tensor, self._stand_in.detach())
        for place in self.places:
            if place.read() is self._stand_in:
                place.write(self.tensor)


def _copy_in_graph(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        return tensor.clone()
