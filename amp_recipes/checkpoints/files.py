"""Link, copy and replace checkpoints. One is a file or a folder, and may be remote."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

_HEADROOM = 1.1  # the next checkpoint may be a little larger


def local(path: str) -> Path | None:
    """Return the path on this machine, or None for a remote one."""
    filesystem, location = url_to_fs(path)
    return Path(location) if isinstance(filesystem, LocalFileSystem) else None


def exists(path: str) -> bool:
    filesystem, location = url_to_fs(path)
    return bool(filesystem.exists(location))


def same(first: str, second: str) -> bool:
    return bool(url_to_fs(first)[1] == url_to_fs(second)[1])


def folder_of(path: str | os.PathLike[str]) -> str:
    return os.path.dirname(path) or "."


def unused(path: str) -> str:
    """Return ``path``, or one with a number added if that is taken."""
    stem, extension = os.path.splitext(path)
    number = 0
    while exists(path):
        number += 1
        path = f"{stem}-v{number}{extension}"
    return path


def stamps(path: str) -> dict[Path, int]:
    """Return when each file of a local checkpoint was written."""
    found = {}
    if (root := local(path)) is not None:
        for file in (root, *root.rglob("*")):
            with suppress(FileNotFoundError):  # another rank may be renaming it
                if file.is_file():
                    found[file] = file.stat().st_mtime_ns
    return found


def has_room_for_another(path: str) -> bool:
    if (root := local(path)) is None:
        return True
    return shutil.disk_usage(root).free > _HEADROOM * sum(file.stat().st_size for file in stamps(path))


def link(source: str, target: str) -> bool:
    """Give the files a second name, which takes no time and no room. Return False where there are no hard links."""
    old = local(source)
    new = local(target)
    if old is None or new is None:
        return False
    try:
        for file in stamps(source):
            name = new / file.relative_to(old)
            name.parent.mkdir(parents=True, exist_ok=True)
            os.link(file, name)
    except OSError:
        remove(target)
        return False
    return True


def copy(source: str, target: str) -> None:
    """Copy a checkpoint, and leave no half of a copy if that fails."""
    filesystem, old = url_to_fs(source)
    new = url_to_fs(target)[1]
    try:
        filesystem.makedirs(os.path.dirname(new), exist_ok=True)
        filesystem.copy(old, new, recursive=filesystem.isdir(old))
    except BaseException:
        remove(target)
        raise


def move(source: str, target: str) -> None:
    filesystem, old = url_to_fs(source)
    filesystem.mv(old, url_to_fs(target)[1], recursive=True)


def remove(path: str) -> None:
    filesystem, location = url_to_fs(path)
    if filesystem.exists(location):
        filesystem.rm(location, recursive=True)


def remove_if_empty(folder: str) -> None:
    if (found := local(folder)) is not None:
        with suppress(OSError):
            found.rmdir()


def can_replace(path: str) -> bool:
    """Whether ``path`` is an ordinary file, and another can be written beside it."""
    file = local(path)
    return file is not None and file.is_file() and not file.is_symlink() and has_room_for_another(path)


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yield a name to write to. That file then becomes ``path``, so a write that fails leaves the old one whole."""
    partial = f"{url_to_fs(path)[1]}.partial"
    try:
        yield partial
        os.replace(partial, url_to_fs(path)[1])
    finally:
        remove(partial)
