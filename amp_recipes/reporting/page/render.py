"""Fill the page's template. It escapes every value, and takes the folders out of it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from amp_recipes.incident import Incident
from amp_recipes.reporting.history import Column, History, full_name
from amp_recipes.reporting.messages.phrases import as_text, counted, path_in_words, percent
from amp_recipes.reporting.page.charts import as_svg, loss_chart, spread_chart
from amp_recipes.reporting.page.folder import Run
from amp_recipes.reporting.page.verdict import DONE, pins_of, skips_of, tally, verdict_on
from amp_recipes.reporting.range_map import MOST_ROWS, NARROW, WIDE, drawing, grids, range_map
from amp_recipes.reporting.redaction import without_folders
from amp_recipes.reporting.summary import CAUSE_TITLES

_MOST_RUNS = 6  # in full; the others get a row
_MOST_SPREADS = 6
_MOST_NEAREST = 5
_MOST_MESSAGES = 1000  # of one kind


@dataclass(frozen=True)
class Kind:
    """The incidents with one cause and one action. ``modules`` are those most often named, with their counts."""

    title: str
    incidents: list[Incident]
    modules: list[tuple[str, int]]


def render(runs: list[Run], problems: list[str]) -> str:
    """Return the page. It opens with the last of ``runs``."""
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"counted": counted, "module": path_in_words, "percent": percent, "times": _times}
    environment.filters["when"] = lambda time: f"{time[:19].replace('T', ' ')} UTC" if time else "not recorded"
    shown: list[dict[str, Any]] = [{"run": run, "verdict": verdict_on(run), "tally": tally(run)} for run in runs]
    latest, *earlier = reversed(shown)
    troubled_first = sorted(earlier, key=lambda each: (each["verdict"].tone != "bad", not each["tally"]))
    with drawing():
        for each in [latest, *troubled_first[: _MOST_RUNS - 1]]:
            each.update(_details(each["run"]))
    page = environment.get_template("report.html.jinja")
    return page.render(runs=[latest, *earlier], problems=problems, most_messages=_MOST_MESSAGES)


def _printable(value: Any) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(as_text(without_folders(line)) for line in value.split("\n"))


def _details(run: Run) -> dict[str, Any]:
    whole = _joined(run.parts)
    has_curve = bool(run.incidents) or any(part.losses for part in run.parts)
    spreads = whole.spreads[:_MOST_SPREADS]
    return {
        "whole": whole,
        "skips": skips_of(run),
        "kinds": _kinds(run.incidents),
        "pins": [(full_name(name, path), scope) for name, own in pins_of(run).items() for path, scope in own.items()],
        "loss_chart": _both_widths(partial(loss_chart, run)) if has_curve else None,
        "range_map": _both_widths(partial(range_map, whole)) if whole.columns else None,
        "shares_rows": len(whole.modules) > MOST_ROWS,
        "nearest": [_nearest(whole, grid) for grid in grids(whole)] if whole.columns else None,
        "spread_chart": _both_widths(partial(spread_chart, spreads)) if spreads else None,
        "spreads_shown": len(spreads),
    }


def _both_widths(draw: Callable[[float], Figure]) -> list[Markup]:
    """A wide chart that is shrunk to a phone cannot be read."""
    return [Markup(as_svg(draw(width))) for width in (WIDE, NARROW)]


def _joined(parts: list[History]) -> History:
    """Return the modules, columns, spreads and set-up of all the parts."""
    whole = History(modules=list(dict.fromkeys(module for part in parts for module in part.modules)))
    place = {module: index for index, module in enumerate(whole.modules)}
    columns = []
    for part in parts:
        for column in part.columns:
            headroom, footroom = (
                list(map(dict(zip(part.modules, bits, strict=False)).get, whole.modules))
                for bits in (column.headroom, column.footroom)
            )
            at_fault = [place[part.modules[index]] for index in column.at_fault]
            columns.append(Column(column.step, column.last_step, headroom, footroom, at_fault, column.merged))
        known = {spread.module for spread in whole.spreads}
        whole.spreads += [spread for spread in part.spreads if spread.module not in known]
        whole.setup |= part.setup
        whole.note_dtypes(part.dtypes)
    for column in sorted(columns, key=lambda each: each.step):
        whole.add_column(column)
    return whole


def _nearest(whole: History, grid: np.ndarray) -> list[tuple[str, float, int]]:
    """Return the modules with the least room, each with its bits of room and the step."""
    least = np.fmin.reduce(grid, axis=1)
    rows = [row for row in np.argsort(least, kind="stable")[:_MOST_NEAREST] if not np.isnan(least[row])]
    return [(whole.modules[row], least[row], whole.columns[np.nanargmin(grid[row])].last_step) for row in rows]


def _kinds(incidents: list[Incident]) -> list[Kind]:
    groups: dict[tuple[int, str], list[Incident]] = defaultdict(list)
    for incident in incidents:
        title = f"{DONE[incident.action]}: {CAUSE_TITLES[incident.cause]}"
        groups[list(DONE).index(incident.action), title].append(incident)
    return [
        Kind(title, found, Counter(each.module for each in found if each.module is not None).most_common())
        for (_, title), found in sorted(groups.items())
    ]


def _times(bits: float) -> str:
    """Return that much room as a factor, to two digits."""
    factor = float(f"{2.0 ** min(bits, 1000):.2g}")
    return "none" if bits < 0 else f"{factor:,g}x"
