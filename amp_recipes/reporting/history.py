"""What a run keeps for its report beside the incidents, as ``run-<id>.json``. It holds no path and no data."""

import json
import math
import os
import platform
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from itertools import zip_longest

import torch
from fsspec.core import url_to_fs
from torch import nn

from amp_recipes.incident import AuditReport
from amp_recipes.numerics.kinds import kind_of
from amp_recipes.tracing.meter import LARGEST
from amp_recipes.tracing.origin import Origin

FORMAT_VERSION = 1
FILE_PATTERN = "run-????????-??????-*.json"
SIMULATED = "simulated-fault.txt"  # a recipe's word on its fault, which the guard takes for real
MODEL = "model"  # the name of a run's only model
MOST_POINTS = 1024
MOST_COLUMNS = 48
_FEWEST_COLUMNS = 4
_MOST_CELLS = 100_000
_MOST_SPREADS = 32
_LIBRARIES = ("lightning", "pytorch_lightning", "transformers", "accelerate", "deepspeed", "diffusers", "peft")


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_id() -> str:
    """It draws on no generator that a script may have seeded."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(3).hex()}"


@dataclass
class Column:
    """The worst that each module showed from one step to another. Its lists follow ``History.modules``.

    Attributes:
        headroom: As in :class:`AuditReport`, but its log2, and None where nothing was measured; ``footroom`` likewise.
        at_fault: The positions of the modules that an incident blamed.
        merged: How many columns it was made of.
    """

    step: int
    last_step: int
    headroom: list[float | None]
    footroom: list[float | None]
    at_fault: list[int]
    merged: int = 1

    def absorb(self, later: "Column") -> None:
        self.last_step = later.last_step
        self.headroom = _least(self.headroom, later.headroom)
        self.footroom = _least(self.footroom, later.footroom)
        self.at_fault = sorted({*self.at_fault, *later.at_fault})
        self.merged += later.merged


@dataclass
class Spread:
    """The true result of an op that failed.

    Attributes:
        counts: Of a sample, each exponent ``e`` with the number of values from ``2 ** e`` to ``2 ** (e + 1)``.
    """

    step: int
    module: str
    op: str | None
    backward: bool
    peak: float | None
    counts: list[tuple[int, int]]


@dataclass
class History:
    """One guard's run in one process. Its size does not grow with the length of the run.

    Attributes:
        launch: What the processes and the guards of one launched program share.
        continues: Whether its guard had trained, or had incidents, before; as in a resumed run.
        ended: False from its first record to its end, and so after a kill.
        error: The class of the exception that ended it.
        incidents: How many it had, which tells a healthy run from one whose incident log is lost.
        setup: Versions, the device and the models, by their titles.
        pins: By the name of the model.
        companion_pins: By paths that begin with a companion's name.
        losses: For each stretch of ``updates_a_point`` updates: its first step, its lowest, mean and highest loss.
    """

    run: str = field(default_factory=new_id)
    started: str = field(default_factory=timestamp)
    launch: str | None = None
    rank: int = 0
    ranks: int = 1
    continues: bool = False
    ended: bool = True
    error: str | None = None
    incidents: int = 0
    setup: dict[str, str] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=list)
    batches: int = 0
    skipped_batches: int = 0
    loss_scale: float | None = None
    grad_underflow: float | None = None
    pins: dict[str, dict[str, str]] = field(default_factory=dict)
    companion_pins: dict[str, str] = field(default_factory=dict)
    fp32_share: float = 0.0
    last_step: int | None = None
    updates_a_point: int = 1
    losses: list[tuple[int, float, float, float]] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    columns: list[Column] = field(default_factory=list)
    spreads: list[Spread] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._stretch: list[tuple[int, float]] = []  # the steps and losses since the last point

    def note_setup(self, name: str, model: nn.Module, device: torch.device) -> None:
        weights = sum(kind_of(weight).size(weight) for weight in model.parameters())
        if weights or not self.setup:  # a launched program's losses and transforms are modules too
            described = {name: f"{type(model).__name__}, {weights:,} weights", "device": _device_name(device)}
            self.setup |= described | _versions(device)

    def note_dtypes(self, names: Collection[str]) -> None:
        self.dtypes = sorted({*self.dtypes, *names})

    def note_loss(self, step: int, loss: float) -> None:
        """Take the finite loss of an update. When the curve is full, its points merge in pairs, which keeps spikes."""
        self.last_step = step
        self._stretch.append((step, loss))
        if len(self._stretch) < self.updates_a_point:
            return
        self.losses.append(self._last_point())
        self._stretch = []
        if len(self.losses) == MOST_POINTS:
            pairs = zip(self.losses[::2], self.losses[1::2], strict=True)
            self.losses = [(a[0], min(a[1], b[1]), a[2] / 2 + b[2] / 2, max(a[3], b[3])) for a, b in pairs]
            self.updates_a_point *= 2

    def note_range(self, step: int, name: str, report: AuditReport, origins: Collection[Origin] = ()) -> None:
        """Take what a traced step of the model ``name`` showed. If it failed, it did so at ``origins``."""
        headroom = dict(report.headroom)
        for origin in origins:
            if origin.in_half and origin.true_peak and origin.true_result_is_finite:
                path = origin.site.module or ""
                headroom[path] = min(headroom.get(path, math.inf), LARGEST[origin.dtype] / origin.true_peak)
            self._note_spread(step, name, origin)
        at_fault = [origin.site.module or "" for origin in origins]
        paths = {full_name(name, path): path for path in (*report.modules, *headroom, *at_fault)}
        if not paths:
            return
        self.note_dtypes(report.dtypes)
        self.modules = list(dict.fromkeys([*self.modules, *paths]))
        own = [paths.get(module) for module in self.modules]
        blamed = [index for index, path in enumerate(own) if path in at_fault]
        self.add_column(Column(step, step, _in_bits(headroom, own), _in_bits(report.footroom, own), blamed))

    def save(self, directory: str) -> None:
        """Replace the file at a stroke, so that a reader or a kill finds it whole."""
        unfinished = [self._last_point()] if self._stretch else []
        fields = {"format_version": FORMAT_VERSION, **vars(self), "losses": [*self.losses, *unfinished]}
        del fields["_stretch"]
        text = json.dumps(fields, default=vars, separators=(",", ":"))
        filesystem, folder = url_to_fs(directory)
        path = f"{folder}/run-{self.run}.json"
        filesystem.makedirs(folder, exist_ok=True)
        try:
            filesystem.pipe_file(f"{path}.partial", text.encode())
            filesystem.mv(f"{path}.partial", path)
        except BaseException:
            with suppress(OSError):
                filesystem.rm_file(f"{path}.partial")
            raise

    def _last_point(self) -> tuple[int, float, float, float]:
        losses = [loss for _, loss in self._stretch]
        mean = sum(loss / len(losses) for loss in losses)  # their own sum may overflow
        return self._stretch[0][0], min(losses), mean, max(losses)

    def add_column(self, column: Column) -> None:
        columns = self.columns
        if columns and columns[-1].step == column.step:
            columns[-1].absorb(column)
        else:
            columns.append(column)
        while len(columns) > min(MOST_COLUMNS, max(_FEWEST_COLUMNS, _MOST_CELLS // len(self.modules))):
            index = min(range(len(columns) - 1), key=lambda at: columns[at].merged + columns[at + 1].merged)
            columns[index].absorb(columns.pop(index + 1))

    def _note_spread(self, step: int, name: str, origin: Origin) -> None:
        module = full_name(name, origin.site.module or "")
        is_new = all(spread.module != module for spread in self.spreads)
        if origin.spread and is_new and len(self.spreads) < _MOST_SPREADS:
            peak = origin.true_peak if origin.true_result_is_finite else None
            self.spreads.append(Spread(step, module, origin.site.op, origin.backward, peak, list(origin.spread)))


def full_name(model: str, path: str) -> str:
    """A launched program may have several models, so there a path comes with its model's name."""
    return path if model == MODEL else ".".join(filter(None, [model, path]))


def _in_bits(rooms: Mapping[str, float], paths: list[str | None]) -> list[float | None]:
    found = (math.inf if path is None else rooms.get(path, math.inf) for path in paths)
    return [round(math.log2(room), 2) if 0 < room < math.inf else None for room in found]


def _least(first: list[float | None], second: list[float | None]) -> list[float | None]:
    return [min((bits for bits in pair if bits is not None), default=None) for pair in zip_longest(first, second)]


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    return f"{device} ({platform.machine()})"


def _versions(device: torch.device) -> dict[str, str]:
    found = {"system": platform.system(), "Python": platform.python_version(), "torch": torch.__version__}
    if device.type == "cuda":
        found |= {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}
    found |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in _LIBRARIES if name in sys.modules}
    with suppress(metadata.PackageNotFoundError):  # a launched program borrows the launcher's copy
        found["amp-recipes"] = metadata.version("amp-recipes")
    return found
