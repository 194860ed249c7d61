"""Room for a restore point, away from the device: in CPU memory, or else in a file."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Mapping

import torch
from torch import Tensor

from amp_recipes.divergence.free_memory import free_memory
from amp_recipes.reporting.messages.phrases import as_text

Layout = Mapping[str, tuple[torch.Size, torch.dtype]]

_ALIGNMENT = 16  # bytes
_SHARE_OF_MEMORY = 0.5  # of what is free; the data loaders and a checkpoint need some too


class NoRoom(RuntimeError):
    """A restore point fits neither in memory nor on disk."""


def size_in_words(size: float) -> str:
    from tqdm import tqdm  # a launched program need not have it

    return tqdm.format_sizeof(size, "B")


class Storage:
    """One block, cut into tensors like those of ``layout``.

    Args:
        directory: For a file. With ``on_disk`` it is used even if there is memory.
        sharers: How many processes of this machine need as much.

    Attributes:
        place: Where it is, in words.
    """

    def __init__(self, layout: Layout, directory: str, *, on_disk: bool, sharers: int) -> None:
        self.layout = dict(layout)
        spans = {}
        self.size = 0
        for name, (shape, dtype) in layout.items():
            spans[name] = slice(self.size, self.size + shape.numel() * dtype.itemsize)
            self.size = spans[name].stop + -spans[name].stop % _ALIGNMENT
        memory = free_memory() * _SHARE_OF_MEMORY
        if not on_disk and self.size * sharers <= memory:
            block = torch.empty(self.size, dtype=torch.uint8, device="cpu")
            self.place = "in host memory"
        else:
            block = self._mapped(directory, sharers)
            self.place = f"on disk, in {as_text(directory)}"
        self.tensors = {name: block[spans[name]].view(dtype).view(shape) for name, (shape, dtype) in layout.items()}

    def _mapped(self, directory: str, sharers: int) -> Tensor:
        os.makedirs(directory, exist_ok=True)
        if (needed := self.size * sharers) > (free := shutil.disk_usage(directory).free):
            raise NoRoom(
                f"The restore point of on_divergence='roll_back' needs {size_in_words(needed)} on this machine, and "
                f"{as_text(directory)} has {size_in_words(free)} free. Name a larger disk in restore_point_dir, or "
                "use on_divergence='warn' or 'stop', which keep no copy."
            )
        size = max(self.size, 1)
        # The file has no name, so the system frees it however the process ends.
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
