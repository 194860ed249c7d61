"""Places for the scalars: a host's logger, or a TensorBoard run, which also shows incidents, pins and headroom."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from typing_extensions import override

from amp_recipes.incident import AuditReport, Incident, Status
from amp_recipes.reporting.history import History
from amp_recipes.reporting.messages.phrases import as_text, path_in_words, percent
from amp_recipes.reporting.summary import CAUSE_TITLES
from amp_recipes.torch_hooks.private_training import drop_event_files

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

INCIDENT_CARDS = 100
TIGHTEST_MODULES = 10

# Category -> chart -> a pattern of tags. One curve a chart: all of a run's curves get one colour, and no legend.
_CHARTS = {
    "Half precision: the run": {
        "Training loss": r"(train(ing)?[_/])?[Ll]oss([_/]train)?(_step)?",
        "Incidents": "amp/nonfinite_events",
        "Batches skipped": "amp/skipped_batches",
        "Batches run again": "amp/retried_steps",
    },
    "Half precision: range": {
        "Least headroom (log2; overflow at 0)": "amp/min_headroom_log2",
        "Share of the weights in fp32": "amp/fp32_share",
        "Loss scale (log2)": "amp/loss_scale_log2",
        "Share of gradients lost to underflow": "amp/grad_underflow",
    },
    "Half precision: stability": {
        "Gradient norm (log10)": "amp/grad_norm_log10",
        "Update against the weights (log10)": "amp/update_ratio_log10",
        "Largest activation (log10)": "amp/max_activation_log10",
        "Loss off its course": "amp/loss_is_high",
        "Rollbacks": "amp/rollbacks",
    },
    "Half precision: incidents by cause": {
        f"{cause}: {title}": f"amp/cause/{cause}" for cause, title in CAUSE_TITLES.items()
    },
}
_LOGGER_PREFIX = "(.*-)?"
_SCOPES = {"own": "its own code only", "all": "with its children", "no_float8": "half precision, not float8"}


class Output(ABC):
    """A place for scalars. Any of its methods may raise.

    Attributes:
        dashboard: None unless this is a TensorBoard run.
        dead: Whether nothing more can be written.
    """

    name: str
    dashboard: Dashboard | None = None
    dead = False
    _writer: SummaryWriter | None = None

    @abstractmethod
    def open(self) -> None:
        """Prepare to write. It is called once, and only in the process that writes."""

    @abstractmethod
    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    def close(self) -> None:
        self.flush()

    def show_dashboard(self, writer: SummaryWriter) -> None:
        self._writer = writer
        self.dashboard = Dashboard(lambda: writer)
        # A run has one layout, the last one written. Ours goes first, so that a user's own replaces it.
        writer.add_custom_scalars(
            {
                category: {title: ["Multiline", [f"{_LOGGER_PREFIX}{tag}$"]] for title, tag in charts.items()}
                for category, charts in _CHARTS.items()
            }
        )

    def after_disk_error(self) -> None:
        if self._writer is not None:  # its writing thread is dead for good
            self.dead = True
            drop_event_files(self._writer)


class TensorBoardRun(Output):
    name = "TensorBoard"
    _writer: SummaryWriter

    def __init__(self, directory: str) -> None:
        self._directory = directory

    @override
    def open(self) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self.dead = True  # unless this works
        self.show_dashboard(SummaryWriter(self._directory))
        self.dead = False

    @override
    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    @override
    def flush(self) -> None:
        self._writer.flush()

    @override
    def close(self) -> None:
        self._writer.close()


class Dashboard:
    """Writes texts and images to one TensorBoard run.

    Args:
        writer: Returns the run's writer. It is called only when there is something to write.
        wording: Changes an incident's message.
    """

    def __init__(self, writer: Callable[[], SummaryWriter], *, wording: Callable[[str], str] = str) -> None:
        self._writer = writer
        self._wording = wording
        self._pins: dict[str, str] = {}
        self._cards = 0
        self._drawn = 0

    def incident(self, incident: Incident, *, number: int) -> None:
        # Under one tag TensorBoard keeps ten texts, and one a step, so an incident gets a tag of its own.
        # Not in a flood, though: thousands of tags would stall the page.
        self._cards = max(self._cards + 1, number)
        card = f"{self._cards:03d}" if self._cards <= INCIDENT_CARDS else "later"
        heading = f"**{incident.cause}, {incident.action}** ({incident.stage}, {incident.phase}, rank {incident.rank})"
        message = _code_block(self._wording(incident.message))
        self._writer().add_text(f"amp/incidents/{card}", f"{heading}\n\n{message}", incident.step)

    def pins(self, step: int, status: Status) -> None:
        if status.fp32_modules == self._pins:
            return
        rows = [f"| {_module(path)} | {scope}: {_SCOPES[scope]} |" for path, scope in status.fp32_modules.items()]
        heading = f"**{percent(status.fp32_share)} of the weights run in fp32**"
        table = "\n".join([heading, "", "| module | scope |", "| --- | --- |", *rows])
        self._writer().add_text("amp/fp32_modules", table, step)
        self._pins = dict(status.fp32_modules)

    def headroom(self, step: int, report: AuditReport) -> None:
        headroom = {path: room for path, room in report.headroom.items() if math.isfinite(room)}
        if headroom:
            self._writer().add_text("amp/least_headroom", _headroom_table(headroom), step)

    def range_map(self, history: History) -> None:
        """Draw the report's map of layers by steps, if it has news."""
        measured = sum(column.merged for column in history.columns)
        if measured == self._drawn:
            return
        self._drawn = measured
        try:
            from amp_recipes.reporting.range_map import as_image  # slow to import
        except ImportError:  # a launched program need not have matplotlib
            return
        step = history.columns[-1].last_step
        self._writer().add_image("amp/headroom_by_layer", as_image(history), step, dataformats="HWC")


def _headroom_table(headroom: Mapping[str, float]) -> str:
    tightest = sorted(headroom, key=headroom.__getitem__)[:TIGHTEST_MODULES]
    rows = [f"| {_module(path)} | {headroom[path]:.3g} |" for path in tightest]
    return "\n".join(["| module | headroom |", "| --- | --- |", *rows])


def _module(path: str) -> str:
    """The path as a Markdown code span, in which no character has a meaning."""
    if not path:
        return path_in_words(path)
    fence = "`" * (1 + max(map(len, re.findall("`+", path)), default=0))
    return f"{fence} {as_text(path)} {fence}"


def _code_block(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())
