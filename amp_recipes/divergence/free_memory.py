"""How much CPU memory this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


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
