"""The page's charts of the loss and of magnitudes, and any figure as SVG."""

import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from amp_recipes.incident import Action
from amp_recipes.reporting.history import Spread
from amp_recipes.reporting.messages.phrases import operation
from amp_recipes.reporting.page.folder import Run
from amp_recipes.reporting.page.verdict import DONE
from amp_recipes.reporting.range_map import WIDE, short_name
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_MARKS = {  # a shape for each, since colour alone does not reach every reader
    Action.STOPPED: ("#c62828", "X"),
    Action.ROLLED_BACK: ("#7b3fb0", "<"),
    Action.PINNED: ("#1b7f4b", "o"),
    Action.REPORTED: ("#c62828", "^"),
    Action.SKIPPED: ("#c77700", "v"),
    Action.RETRIED: ("#5f6b7a", "D"),
}
_LINES = ("#2563a8", "#4aa3a2", "#8a7a52", "#b06c9b")
_MOST_NAMED_LINES = 4
_MOST_ON_THE_CURVE = 30  # marks of one kind; more would hide it
_PLACES = 300  # along the axis, at each of which one mark is drawn
_RED = "#c62828"
_FP16 = torch.finfo(torch.float16)
_BF16 = torch.finfo(torch.bfloat16)


def as_svg(figure: Figure) -> str:
    """matplotlib escapes the texts."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def loss_chart(run: Run, width: float) -> Figure:
    """Draw the loss, if it was recorded, above a lane of incidents for each action."""
    steps = {action: [each.step for each in run.incidents if each.action is action] for action in _MARKS}
    lanes = {action: found for action, found in steps.items() if found}
    has_loss = any(part.losses for part in run.parts)
    heights = [height for height in (2.4 if has_loss else 0, 0.24 * len(lanes)) if height]
    figure = Figure((width, sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    if has_loss:
        _draw_loss(panels[0], run, lanes)
    if lanes:
        _draw_lanes(panels[-1], lanes)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(
        MaxNLocator(10 if width >= WIDE else 4, steps=[1, 2, 5], integer=True, min_n_ticks=1)
    )
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    return figure


def _draw_loss(axes: Axes, run: Run, lanes: dict[Action, list[int]]) -> None:
    parts = [part for part in run.parts if part.losses]
    for number, part in enumerate(parts):
        steps, lowest, mean, highest = np.array(part.losses).T
        colour = _LINES[number % len(_LINES)]
        label = f"rank {part.rank}" if any(other.rank for other in parts) else f"from step {steps[0]:,.0f}"
        axes.fill_between(steps, lowest, highest, color=colour, alpha=0.35, linewidth=0.8)
        axes.plot(steps, mean, color=colour, linewidth=1.2, label=label, marker="." if len(steps) < 3 else "")
    if 1 < len(parts) <= _MOST_NAMED_LINES:
        axes.legend(fontsize=8)
    points = np.array(sorted(point for part in parts for point in part.losses))
    for action, found in lanes.items():
        if len(found) <= _MOST_ON_THE_CURVE:
            colour, marker = _MARKS[action]
            heights = np.interp(found, points[:, 0], points[:, 2])
            axes.scatter(found, heights, color=colour, marker=marker, s=55, edgecolor="white", zorder=3)
    axes.set_ylabel("training loss")
    if 0 < 100 * points[:, 1].min() < points[:, 3].max():
        axes.set_yscale("log")
        axes.set_ylabel("training loss (log scale)")
        axes.yaxis.set_major_locator(LogLocator(numticks=7))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(color="#eceef1")


def _draw_lanes(axes: Axes, lanes: dict[Action, list[int]]) -> None:
    gap = max(max(found) for found in lanes.values()) // _PLACES + 1
    for lane, (action, found) in enumerate(lanes.items()):
        colour, marker = _MARKS[action]
        shown = list({step // gap: step for step in found}.values())
        axes.scatter(
            shown, [lane] * len(shown), color=colour, marker=marker if len(found) <= _MOST_ON_THE_CURVE else "|"
        )
    axes.set_yticks(range(len(lanes)), [DONE[action].split(" the ")[0] for action in lanes], fontsize=8)
    axes.set_ylim(len(lanes) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(color="#eceef1")
    axes.set_axisbelow(True)


def spread_chart(spreads: Sequence[Spread], width: float) -> Figure:
    """Draw a histogram for each, under bars for the ranges of fp16 and bf16."""
    exponents: list[float] = [exponent for spread in spreads for exponent, _ in spread.counts]
    exponents += [math.log2(spread.peak) for spread in spreads if spread.peak]
    span = min(*exponents, -24) - 3, max(*exponents, 16) + 6
    figure = Figure((width, 1.15 * len(spreads) + 1.1), layout="constrained")
    ranges, *panels = figure.subplots(len(spreads) + 1, sharex=True, height_ratios=[0.65, *[1] * len(spreads)])
    _draw_ranges(ranges, span, wide=width >= WIDE)
    for axes, spread in zip(panels, spreads, strict=True):
        _draw_spread(axes, spread, wide=width >= WIDE)
    decade = math.log2(10)
    ticks = MaxNLocator(12 if width >= WIDE else 5, integer=True).tick_values(span[0] / decade, span[1] / decade)
    panels[-1].set_xticks(np.multiply(ticks, decade), [f"1e{tick:.0f}" if tick else "1" for tick in ticks])
    panels[-1].set_xlim(span)
    panels[-1].set_xlabel("magnitude")
    return figure


def _draw_ranges(axes: Axes, span: tuple[float, float], *, wide: bool) -> None:
    for row, (words, limits) in enumerate([("bf16: 1.2e-38 to 3.4e38", _BF16), ("fp16: 6.1e-5 to 65504", _FP16)]):
        faintest, normal, largest = map(math.log2, (limits.tiny * limits.eps, limits.tiny, limits.max))
        axes.barh(row, normal - faintest, left=faintest, color="#eef1f5")
        axes.barh(row, largest - normal, left=normal, color="#cfdcec")
        axes.text((max(normal, span[0]) + min(largest, span[1])) / 2, row, words, ha="center", va="center", fontsize=8)
        if wide and limits is _FP16:
            axes.text((faintest + normal) / 2, row, "loses digits", ha="center", va="center", fontsize=8)
    axes.invert_yaxis()
    axes.set_axis_off()


def _draw_spread(axes: Axes, spread: Spread, *, wide: bool) -> None:
    exponents, counts = np.array(spread.counts, dtype=float).reshape(-1, 2).T
    largest = math.log2(_FP16.max)
    faintest = math.log2(_FP16.tiny * _FP16.eps)
    colours = [_LINES[0] if faintest <= exponent < largest else _RED for exponent in exponents]
    axes.bar(exponents, counts, width=0.9, align="edge", color=colours)
    for limit in (faintest, largest):
        axes.axvline(limit, color="#5f6b7a", linewidth=0.8, linestyle="--")
    what = operation(Origin(OriginKind.COMPUTED, Site(op=spread.op), backward=spread.backward))
    details = f"{short_name(what, 30)}, step {spread.step}"
    if spread.peak:
        colour = _RED if spread.peak > _FP16.max else _LINES[0]
        axes.plot(math.log2(spread.peak), 0, marker="^", color=colour, markeredgecolor="white", ms=9, clip_on=False)
        details += f", largest {spread.peak:.3g}".replace("e+0", "e").replace("e+", "e")
    name = short_name(spread.module, 70 if wide else 44)
    axes.set_title(f"{name}:{' ' if wide else chr(10)}{details}", fontsize=9, fontweight="normal")
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
