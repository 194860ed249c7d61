"""Find the runs in a folder, and read what can be read of them. What comes out may be shown to others."""

import json
import posixpath
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from fsspec.core import url_to_fs
from pydantic import TypeAdapter, ValidationError

from amp_recipes.incident import Incident
from amp_recipes.reporting.history import FILE_PATTERN, FORMAT_VERSION, SIMULATED, History
from amp_recipes.reporting.incident_log import FILE_NAME, read_incidents
from amp_recipes.reporting.messages.phrases import counted, line_of
from amp_recipes.reporting.redaction import redacted, without_folders
from amp_recipes.tracing.origin import Site

_DEEPEST = 6  # folders; a comparison of recipes under outputs/ has five
_LARGEST_HISTORY = 64 * 2**20  # bytes
_LONGEST_NOTE = 1000


@dataclass
class Run:
    """A run as its user thinks of it: with its resumes, its later evaluations, and all its processes.

    Attributes:
        folder: Relative to the one that was asked for.
        parts: In the order in which they began. A run of an earlier release has none.
        simulated: What a recipe says of the fault that it has put in.
    """

    folder: str
    parts: list[History] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    simulated: str = ""

    @property
    def latest(self) -> str:
        """When its last part began, or its last incident happened; empty if that is not known."""
        return max([*(part.started for part in self.parts), *(each.time or "" for each in self.incidents)], default="")

    @property
    def lost_incidents(self) -> int:
        """How many of those that its parts counted are in no log that could be read."""
        return max(0, sum(part.incidents for part in self.parts) - len(self.incidents))


def read_folder(folder: str) -> tuple[list[Run], list[str]]:
    """Return the runs, the latest last, and a sentence for each file that could not be read whole.

    Raises:
        ValueError: If nothing can be read.
    """
    filesystem, root = url_to_fs(folder)
    if not filesystem.isdir(root):
        raise ValueError(f"{folder} is not a folder. Name the one in which the run keeps its logs.")
    problems: list[str] = []
    simulated: dict[str, str] = {}
    histories: dict[str, tuple[str, History]] = {}
    incidents: dict[object, tuple[str, Incident]] = {}
    for path in sorted(filesystem.find(root, maxdepth=_DEEPEST)):
        relative = posixpath.relpath(path, root)
        place, name = posixpath.split(relative)
        try:
            if fnmatchcase(name, FILE_PATTERN):
                history = _read_history(filesystem.cat_file(path, end=_LARGEST_HISTORY))
                if history.launch or history.run not in histories:  # the launcher copies a Trainer's files
                    histories[history.run] = place, history
            elif name == SIMULATED:
                simulated[place] = filesystem.cat_file(path, end=_LONGEST_NOTE).decode(errors="replace").strip()
            elif name == FILE_NAME:
                damage: list[ValueError] = []
                for number, each in enumerate(
                    read_incidents(posixpath.join(folder, relative), on_damage=damage.append)
                ):
                    key = (each.run, each.time, each) if each.time else (place, number)
                    incidents.setdefault(key, (place, _for_others(each)))
                if damage:
                    why = "; upgrade amp-recipes" if any("Upgrade" in str(error) for error in damage) else ""
                    problems.append(f"{relative}: {counted(len(damage), 'line')} could not be read{why}.")
        except OSError as error:
            problems.append(f"{relative} could not be opened: {error.strerror or type(error).__name__}.")
        except ValueError as error:
            problems.append(f"{relative} was left out: {error}.")
    if runs := _into_runs(list(histories.values()), list(incidents.values())):
        return [replace(run, simulated=simulated.get(run.folder, "")) for run in runs], problems
    if problems:
        raise ValueError(f"Nothing in {folder} can be read. {' '.join(problems[:3])}")
    raise ValueError(
        f"{folder} holds no {FILE_NAME} and no run-*.json. Name the folder of a guarded run: Lightning's log_dir, "
        "transformers' output_dir, a Guard's log_dir, or the one that a recipe or `amp-recipes run` printed."
    )


def _read_history(text: bytes) -> History:
    try:
        fields: Any = json.loads(text, parse_constant=str)
        version = fields["format_version"]
    except (ValueError, RecursionError, TypeError, KeyError):
        raise ValueError("it is cut short or damaged") from None
    if version != FORMAT_VERSION:
        raise ValueError(f"this amp-recipes reads only its format version {FORMAT_VERSION}; upgrade amp-recipes")
    try:
        history = TypeAdapter(History).validate_python(fields)
    except ValidationError as error:
        raise ValueError(f"its field {error.errors()[0]['loc'][0]} is damaged") from None
    count = len(history.modules)
    for column in history.columns:
        fits = 0 < len(column.headroom) == len(column.footroom) <= count
        if not fits or not all(0 <= index < count for index in column.at_fault):
            raise ValueError("its columns do not fit its modules")
    return history


def _for_others(incident: Incident) -> Incident:
    source = without_folders(line_of(Site(source=(incident.source or "").replace("\\", "/") or None)))
    message = redacted(incident.message)
    return replace(incident, message=message, advice=redacted(incident.advice), source=source.removeprefix(" at "))


def _into_runs(histories: list[tuple[str, History]], incidents: list[tuple[str, Incident]]) -> list[Run]:
    recorded = {history.run for _, history in histories}
    by_id: dict[object, Run] = {}  # by the id of each part, or of a launch
    for place, incident in incidents:
        if incident.run not in recorded:
            by_id.setdefault((place, incident.run), Run(place)).incidents.append(incident)
    runs = list(by_id.values())
    for place, history in sorted(histories, key=lambda pair: pair[1].started):
        before = [run for run in runs if run.folder == place and run.latest <= history.started]
        run = by_id.get(history.launch) or (max(before, key=_by_time) if before and history.continues else None)
        if run is None:
            run = Run(place)
            runs.append(run)
        run.parts.append(history)
        by_id[history.run] = run
        if history.launch is not None:
            by_id[history.launch] = run
    for _, incident in sorted(incidents, key=lambda pair: pair[1].time or ""):
        if incident.run in recorded:
            by_id[incident.run].incidents.append(incident)
    return sorted(runs, key=_by_time)


def _by_time(run: Run) -> tuple[str, int, str]:
    """Where there are no times, version_10 comes after version_9."""
    return run.latest, len(run.folder), run.folder
