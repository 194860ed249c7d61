"""Let a step that takes `dataloader_iter` get the same batches again in a replay."""

from __future__ import annotations

from typing import Any

import torch

from amp_recipes.numerics.memento import BATCH, Memento
from amp_recipes.numerics.random_state import RandomState


class RewindableIterator:
    """Stands in for ``dataloader_iter`` during one step.

    Attributes:
        batches: Those that the step has taken so far.
    """

    def __init__(self, source: Any, device: torch.device) -> None:
        self._source, self._device = source, device
        self._start = (source.done, source.fetched)
        self._taken: list[tuple[Any, Memento, RandomState, tuple[bool, int]]] = []
        self._position = 0
        self.batches: list[Any] = []

    @property
    def done(self) -> bool:
        return self._progress()[0]

    @property
    def fetched(self) -> int:
        return self._progress()[1]

    def rewind(self) -> None:
        self._position = 0
        for _, memento, _, _ in self._taken:
            memento.restore()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __iter__(self) -> RewindableIterator:
        return self

    def __next__(self) -> Any:
        if self._position == len(self._taken):
            item, memento = next(self._source), Memento()
            memento.keep(item, BATCH)
            memento.seal()
            self._taken.append((item, memento, RandomState(self._device), (self._source.done, self._source.fetched)))
            self.batches.append(item[0])
        else:
            item, _, random, _ = self._taken[self._position]
            random.restore()  # loading the batch may have drawn random numbers
        self._position += 1
        return item

    def _progress(self) -> tuple[bool, int]:
        if self._position == len(self._taken):
            return self._source.done, self._source.fetched
        return self._taken[self._position - 1][3] if self._position else self._start
