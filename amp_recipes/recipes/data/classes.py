"""Shows the classes that were found in the user's data, and keeps their names in the checkpoint."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from amp_recipes.recipes.data.loaders import TrainAndValidation

log = logging.getLogger(__name__)

MOST_SHOWN = 100


class DataWithClasses(TrainAndValidation):
    """A checkpoint holds ``class_names``, in the order of the labels, under the name of the subclass."""

    class_names: list[str]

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
        rank_zero_only(log.info)("\n".join([f"{len(names)} classes, with their numbers of {unit}:", *lines]))

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"class_names": self.class_names}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (stored := state_dict["class_names"]) != self.class_names:
            rank_zero_only(log.warning)(
                f"The checkpoint was trained on the classes {_listed(stored)}, but this data has "
                f"{_listed(self.class_names)}. Unless they were only renamed, the model's outputs no longer match."
            )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_SHOWN]) + (", ..." if len(names) > MOST_SHOWN else "")
