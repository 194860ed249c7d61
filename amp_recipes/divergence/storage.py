"""Room for a restore point, away from the device: in CPU memory, or else in a file."""

import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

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


class _Version(NamedTuple):
    """Where one version of cgroups keeps its figures. ``cache`` is the part of the usage that the kernel can drop."""

    mount: str
    limit: str
    usage: str
    cache: str


_V1 = _Version("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = _Version("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")


def free_memory(root: Path = Path("/")) -> int:
    """Return the bytes that are free within the machine and within every cgroup, which psutil does not see."""
    import psutil  # a launched program need not have it

    free = psutil.virtual_memory().available
    for folder, version in _groups(root):
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or "max" in it
            limit = int((folder / version.limit).read_text())
            usage = int((folder / version.usage).read_text())
            free = min(free, max(limit - usage + _cache(folder, version), 0))
    return free


def _groups(root: Path) -> Iterator[tuple[Path, _Version]]:
    """Each group and its ancestors. A container sees its own at the top of the mount."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        version = _V1 if controllers else _V2
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):
            yield root / version.mount / each, version


def _cache(folder: Path, version: _Version) -> int:
    with suppress(OSError):
        figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int(figures.get(version.cache, 0))
    return 0
