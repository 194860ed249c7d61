"""Failed batches, kept beside the incident log."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

import torch
from fsspec.core import url_to_fs

from amp_recipes.incident import Incident
from amp_recipes.numerics.nested import map_tensors


class SavedBatches:
    """Saves one rank's batches. Files from before a resume count towards the limit, and are never replaced."""

    def __init__(self, directory: str, *, rank: int, limit: int) -> None:
        self._directory = directory
        self._rank = rank
        self._limit = limit
        self._full = limit <= 0

    def save(self, incident: Incident, batch: Any) -> str | None:
        """Save the batch if there is room, and return a line for the console if there is news."""
        if self._full:
            return None
        filesystem, directory = url_to_fs(self._directory)
        filesystem.makedirs(directory, exist_ok=True)
        pattern = re.compile(rf"batch-rank{self._rank}-(\d+)-\w+-step\d+\.pt")
        names = (os.path.basename(path) for path in filesystem.ls(directory, detail=False))
        numbers = [int(match[1]) for name in names if (match := pattern.fullmatch(name))]
        if len(numbers) >= self._limit:
            self._full = True
            return f"  The batch was not saved: {self._directory} holds {len(numbers)} already (save_batches)."

        name = f"batch-rank{self._rank}-{max(numbers, default=0) + 1}-{incident.stage}-step{incident.step}.pt"
        partial = f"{directory}/{name}.partial"  # so that a kill leaves no broken file under the real name
        try:
            with filesystem.open(partial, "wb") as file:
                torch.save(map_tensors(batch, _own_copy), file)
            filesystem.mv(partial, f"{directory}/{name}")
        except BaseException:
            with suppress(OSError):
                filesystem.rm_file(partial)
            raise
        self._full = len(numbers) + 1 >= self._limit
        return f"  The batch is saved in {os.path.join(self._directory, name)}"


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Saving a slice would write the whole data set that it views.
    return tensor.detach().to("cpu", copy=True)
