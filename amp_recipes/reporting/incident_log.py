"""``incidents.jsonl``, with one JSON object for each incident, and the failed batches beside it."""

import io
import json
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from amp_recipes.incident import Incident
from amp_recipes.numerics.nested import map_tensors
from amp_recipes.reporting.messages.phrases import as_text

FILE_NAME = "incidents.jsonl"
OWN_FOLDER = "_amp_recipes"  # in transformers' output_dir, since push_to_hub leaves out "_*"
FORMAT_VERSION = 3
LONGEST_LINE = 4 * 2**20  # bytes; room for an incident that pins over ten thousand modules


class IncidentLog:
    """Appends to the log in a local or remote directory. The file is made with the first incident."""

    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, FILE_NAME)

    def append(self, incident: Incident) -> None:
        line = json.dumps({**incident.to_dict(), "format_version": FORMAT_VERSION}).encode() + b"\n"
        filesystem, path = url_to_fs(self.path)
        if isinstance(filesystem, LocalFileSystem):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            _append_line(path, line)
            return
        # Object stores cannot append, and some overwrite when asked to.
        with tempfile.TemporaryDirectory() as folder:
            copy = os.path.join(folder, FILE_NAME)
            if filesystem.exists(path):
                filesystem.get_file(path, copy)
            _append_line(copy, line)
            filesystem.makedirs(os.path.dirname(path), exist_ok=True)
            filesystem.put_file(copy, path)


def read_incidents(
    path: str | os.PathLike[str], *, on_damage: Callable[[ValueError], object] | None = None
) -> list[Incident]:
    """Read an ``incidents.jsonl``, given its path or URL, or that of its directory or of transformers' ``output_dir``.

    A last line that a kill cut short is left out. So is a damaged one, if there is an ``on_damage`` to get its error.

    Raises:
        FileNotFoundError: If there is no log, as after a run without incidents.
        ValueError: If a line is damaged, or was written in a newer format.
    """
    name = os.fspath(path)
    filesystem, location = url_to_fs(name)
    if filesystem.isdir(location):
        places = (FILE_NAME, f"{OWN_FOLDER}/{FILE_NAME}")
        found = next((place for place in places if filesystem.exists(f"{location}/{place}")), FILE_NAME)
        name = os.path.join(name, found)
        location = f"{location}/{found}"
    if not filesystem.exists(location):
        raise FileNotFoundError(f"There is no {as_text(name)}. The log is made only when a run has an incident.")
    # Not every fsspec file has a readline that takes a limit.
    with filesystem.open(location, "rb") as raw, io.BufferedReader(raw) as file:
        incidents = []
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE), b""), 1):
            try:
                if line.strip() and not _is_torn(line):
                    incidents.append(_parse(line, f"{as_text(name)}, line {number}"))
            except ValueError as error:
                if on_damage is None:
                    raise
                on_damage(error)
        return incidents


def _parse(line: bytes, place: str) -> Incident:
    from amp_recipes.reporting.log_format import incident_from

    try:
        if len(line) == LONGEST_LINE:
            raise ValueError(f"it is longer than {LONGEST_LINE // 2**20} MiB")
        fields = json.loads(line)
        if not isinstance(fields, dict):
            raise ValueError("it is no JSON object")
        version = fields.get("format_version")
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            return incident_from(fields)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{place} is not an incident ({as_text(str(error))}). "
            f"If this is a guard's {FILE_NAME}, delete that line to read the others."
        ) from None
    raise ValueError(
        f"{place} has format version {version}, and this amp-recipes reads up to {FORMAT_VERSION}. Upgrade amp-recipes."
    )


def _is_torn(line: bytes) -> bool:
    """Whether a line has no end and is the beginning of a record, rather than a whole one or something else."""
    if line.endswith(b"\n") or len(line) == LONGEST_LINE or not line.startswith(b"{"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    except RecursionError:  # no record is nested so deeply
        return False
    return False


def _append_line(path: str, line: bytes) -> None:
    with open(path, "a+b") as file:  # closed at once, so that a kill loses nothing
        _mend_last_line(file)
        file.write(line)


def _mend_last_line(file: BinaryIO) -> None:
    """Drop what a kill or a full disk left of a record, so that every line stays valid JSON."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - 1, 0))
    if file.read(1) in (b"", b"\n"):
        return
    file.seek(max(size - LONGEST_LINE, 0))
    last_line = file.read(LONGEST_LINE).rpartition(b"\n")[2]
    if _is_torn(last_line):
        file.truncate(size - len(last_line))
    else:
        file.write(b"\n")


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
