"""What a step that takes `dataloader_iter` gets in its place."""

from typing import Any

import torch
from typing_extensions import override

from amp_recipes.integrations.lightning.private import is_batch_iterator
from amp_recipes.snapshot.iterators import RewindableIterator


class BatchIterator(RewindableIterator):
    """In a replay it also tells the progress that it told the first time.

    Attributes:
        batches: Those that the step has taken so far, without their indices.
    """

    def __init__(self, source: Any, device: torch.device) -> None:
        super().__init__(source, device)
        self._progress = [(source.done, source.fetched)]
        self.batches: list[Any] = []

    @property
    def done(self) -> bool:
        return self.source.done if self.position == len(self.items) else self._progress[self.position][0]

    @property
    def fetched(self) -> int:
        return self._progress[self.position][1]

    @override
    def __next__(self) -> Any:
        item = super().__next__()
        if self.position > len(self.batches):
            self.batches.append(item[0])
            self._progress.append((self.source.done, self.source.fetched))
        return item


class Batches:
    """A step's first argument, which is its batch or an iterator over batches, in the terms of :class:`Work`."""

    def __init__(self, argument: Any, device: torch.device) -> None:
        self._iterator = BatchIterator(argument, device) if is_batch_iterator(argument) else None
        self.argument = argument if self._iterator is None else self._iterator
        self.inputs = {"batch": argument if self._iterator is None else self._iterator.batches}
        self.spared: list[Any] = [] if self._iterator is None else [self._iterator.batches]

    def rewind(self) -> None:
        if self._iterator is not None:
            self._iterator.rewind()
