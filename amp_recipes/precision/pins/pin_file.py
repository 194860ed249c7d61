"""The file that carries a model's pins beside its weights."""

import json
import os
import posixpath
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fsspec.core import url_to_fs

from amp_recipes.numerics.module_tree import Scope, as_scopes

FILE_NAME = "fp32_pins.json"
_VERSION = 1

Folder = str | os.PathLike[str]


class SavedPins(NamedTuple):
    """What the file holds.

    Attributes:
        parts: Those of a pipeline that ``keep_in_fp32`` has been given, also if only to take another part's fp32.
    """

    fp32_modules: Mapping[str, Scope]
    parts: Sequence[str] = ()


def write(folder: Folder, saved: SavedPins) -> str:
    """Write the file, and return its path."""
    filesystem, location = url_to_fs(os.fspath(folder))
    text = json.dumps({"format_version": _VERSION, **saved._asdict()}, indent=2)
    filesystem.makedirs(location, exist_ok=True)
    filesystem.pipe_file(posixpath.join(location, FILE_NAME), f"{text}\n".encode())
    return os.path.join(folder, FILE_NAME)


def write_beside_weights(folder: Folder, pins: Mapping[str, Scope]) -> None:
    """Add the file to a host's save, if there are pins. The weights are saved, so a failure does not end the run."""
    if pins:
        try:
            write(folder, SavedPins(pins))
        except Exception as error:  # a remote file system has errors of its own
            warnings.warn(f"The pins could not be saved in {folder}: {error!r}. Call save_pins yourself.", stacklevel=2)


def read(folder: Folder) -> SavedPins | None:
    """Return None if ``folder`` has no such file, and raise a ValueError if it cannot be understood."""
    path = os.path.join(folder, FILE_NAME)
    filesystem, location = url_to_fs(path)
    if not filesystem.isfile(location):
        return None
    try:
        content = json.loads(filesystem.cat_file(location))
        version = content["format_version"]
        if 1 <= version <= _VERSION:
            return SavedPins(as_scopes(dict(content["fp32_modules"].items())), list(map(str, content["parts"])))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"{error} is missing." if isinstance(error, KeyError) else f"{str(error).rstrip('.')}."
        raise ValueError(f"{path} is damaged: {problem} Repair it, or write it again with save_pins.") from None
    raise ValueError(
        f"{path} has format version {version}, and this amp-recipes reads up to {_VERSION}. Upgrade amp-recipes."
    )
