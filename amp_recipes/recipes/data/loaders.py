"""What the recipes' data modules share: the loaders, and the names of the classes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from amp_recipes.recipes.errors import inform, warn

MOST_SHOWN = 100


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


class DataWithClasses(TrainAndValidation):
    """A checkpoint holds ``class_names``, in the order of the labels, under the name of the subclass."""

    class_names: list[str]

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def show_classes(self, unit: str, train: Iterable[str], val: Iterable[str]) -> None:
        """``train`` and ``val`` give a class's name once for each image or box that has it."""
        in_train = Counter(train)
        in_val = Counter(val)
        names = self.class_names
        rows = [("class", "train", "val"), *((name, in_train[name], in_val[name]) for name in names[:MOST_SHOWN])]
        width = max(len(row[0]) for row in rows)
        lines = [f"  {name:<{width}}  {first:>7}  {second:>7}" for name, first, second in rows]
        if len(names) > MOST_SHOWN:
            lines.append(f"  and {len(names) - MOST_SHOWN} more")
        if untrained := [name for name in names if in_val[name] and not in_train[name]]:
            lines.append(f"In validation, but never trained on: {_listed(untrained)}.")
        inform("\n".join([f"{len(names)} classes, with their numbers of {unit}:", *lines]))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"class_names": self.class_names}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (stored := state_dict["class_names"]) != self.class_names:
            warn(
                f"The checkpoint was trained on the classes {_listed(stored)}, but this data has "
                f"{_listed(self.class_names)}. Unless they were only renamed, the model's outputs no longer match."
            )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_SHOWN]) + (", ..." if len(names) > MOST_SHOWN else "")
