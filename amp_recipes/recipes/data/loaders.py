"""What the recipes' data modules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override


class Samples(Dataset):
    """Items, each turned into a sample by ``load`` when it is asked for."""

    def __init__(self, items: Sequence[Any], load: Callable[[Any], Any] | None = None) -> None:
        self._items = items
        self._load = load

    def __len__(self) -> int:
        return len(self._items)

    @override
    def __getitem__(self, index: int) -> Any:
        return self._load(self._items[index]) if self._load else self._items[index]


class TrainAndValidation(LightningDataModule):
    """Loaders for two data sets. Subclasses fill them in their constructors, so a bad file stops a run early."""

    train_set: Samples
    val_set: Samples
    collate: Callable[[list[Any]], Any] | None = None

    def __init__(self, batch_size: int, num_workers: int) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.num_workers = num_workers

    @override
    def train_dataloader(self) -> DataLoader:
        # A last batch of one image would break BatchNorm, but a small data set must keep its only batch.
        processes = self.trainer.world_size if self.trainer else 1
        return self._loader(self.train_set, shuffle=True, drop_last=len(self.train_set) >= processes * self.batch_size)

    @override
    def val_dataloader(self) -> DataLoader:
        return self._loader(self.val_set)

    def _loader(self, samples: Samples, **options: Any) -> DataLoader:
        return DataLoader(samples, self.batch_size, num_workers=self.num_workers, collate_fn=self.collate, **options)
