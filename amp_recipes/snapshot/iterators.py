"""Let a step that takes batches from an iterator get the same ones again in a replay."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.snapshot.saved_objects import SavedObjects


@functools.cache
def is_plain_iterator(kind: type) -> bool:
    """Return whether this is a generator, or a loader's or container's iterator, on which only ``next`` is used."""
    return issubclass(kind, Iterator) and kind.__module__.partition(".")[0] in ("builtins", "itertools", "torch")


class RewindableIterator:
    """Stands in for ``source`` during one step.

    Attributes:
        items: Those that the step has taken so far.
    """

    def __init__(self, source: Any, device: torch.device) -> None:
        self.source = source
        self._device = device
        self.items: list[Any] = []
        self.position = 0
        self._states: list[tuple[SavedObjects, RandomState]] = []
        self._is_released = False

    def rewind(self) -> None:
        self.position = 0
        for saved, _ in self._states:
            saved.restore()

    def release(self) -> None:
        """End the step. It may have put this inside another iterator, which must not pile up the later items."""
        self._is_released = True
        self.items = []
        self._states = []

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return bool(self.source)

    def __getattr__(self, name: str) -> Any:
        if name == "source":  # while it is being copied
            raise AttributeError(name)
        return getattr(self.source, name)

    def __iter__(self) -> RewindableIterator:
        return self

    def __next__(self) -> Any:
        if self._is_released:
            return next(self.source)
        if self.position == len(self.items):
            self.items.append(next(self.source))
            saved = SavedObjects()
            saved.keep(self.items[-1])
            saved.seal()
            self._states.append((saved, RandomState(self._device)))
        else:
            self._states[self.position][1].restore()  # loading the batch may have drawn random numbers
        self.position += 1
        return self.items[self.position - 1]
