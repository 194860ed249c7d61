"""Bring a tensor back to the memory that it had before it was widened."""

import weakref

import torch
from torch import Tensor


class FormerMemory:
    """Where a dense tensor's values lay. It keeps no memory alive.

    The user may hold aliases that go on showing it, such as a ``state_dict`` that an average reads at each step.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._dtype = tensor.dtype
        self._form = tensor.shape, tensor.device
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()

    def if_held(self, like: Tensor) -> Tensor | None:
        """Return a tensor in that memory, if anything still holds it, and it has the shape and device of ``like``."""
        storage = self._storage()
        if storage is None or (like.shape, like.device) != self._form:
            return None
        return torch.empty(0, dtype=self._dtype, device=like.device).set_(storage, *self._place)
