"""The map of layers by steps, for the report and for TensorBoard: how near each came to overflow and underflow."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby, takewhile

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from amp_recipes.reporting.history import Column, History
from amp_recipes.reporting.messages.phrases import path_in_words
from amp_recipes.reporting.redaction import without_folders

WIDE = 9.6  # inches
NARROW = 3.7
MOST_ROWS = 32
_OWN_ROWS = 4  # for the first modules at fault, and for those nearest to each limit
_ROW = 0.19  # inches, as are the next three
_ABOVE = 0.3
_BELOW = 0.95
_LETTER = 0.062
_FAR = 15  # bits of room, beyond which all look alike
_MOST_RULED = 16  # columns
_INK = "#30343b"
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # a name may hold dollar signs
    "svg.fonttype": "none",
    "axes.edgecolor": "#b8bec7",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}


@contextmanager
def drawing() -> Iterator[None]:
    """Go around making and saving a figure, so that the user's own settings of matplotlib do not reach it."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # a browser has more fonts
        yield


def as_image(history: History) -> np.ndarray:
    """Return the map as RGB, height by width by channel."""
    with drawing():
        canvas = FigureCanvasAgg(range_map(history, WIDE))
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def range_map(history: History, width: float) -> Figure:
    """Draw it ``width`` inches wide. The history needs at least one column."""
    headroom, footroom = grids(history)
    rows = _rows(history, headroom, footroom)
    stacked = width < WIDE
    labels = _labels(history.modules, rows, 26 if stacked else 42)
    left = _LETTER * max(map(len, labels)) + 0.2
    panel_width = width - left - 0.2 if stacked else (width - left - 0.6) / 2
    rows_height = max(len(rows) * _ROW, 0.6)
    panel_height = _ABOVE + rows_height + _BELOW
    height = panel_height * (2 if stacked else 1)
    figure = Figure((width, height))

    for place, (title, colours, grid) in enumerate([("Overflow", "YlOrRd", headroom), ("Underflow", "GnBu", footroom)]):
        x = left + (0 if stacked else place * (panel_width + 0.4))
        y = _BELOW + (panel_height if stacked and place == 0 else 0)
        axes = figure.add_axes((x / width, y / height, panel_width / width, rows_height / height))
        scale = figure.add_axes((x / width, (y - 0.54) / height, panel_width / width, 0.08 / height))
        _paint(axes, scale, np.array([np.fmin.reduce(grid[row]) for row in rows]), colours)
        axes.set_title(title)
        axes.set_yticks(*((range(len(rows)), labels) if stacked or place == 0 else ([], [])), fontsize=8)
        _name_steps(axes, history.columns, most=max(2, int(panel_width / 0.55)))
        if place == 0:
            _cross_faults(axes, rows, history.columns)
    return figure


def grids(history: History) -> tuple[np.ndarray, np.ndarray]:
    """Return the headroom and the footroom in bits, modules by columns, with NaN where nothing was measured."""
    both = np.full((2, len(history.modules), len(history.columns)), np.nan)
    for index, column in enumerate(history.columns):
        both[0, : len(column.headroom), index] = column.headroom
        both[1, : len(column.footroom), index] = column.footroom
    return both[0], both[1]


def short_name(module: str, most: int) -> str:
    """Cut the words of a path short, but not its numbers, which tell the blocks apart."""
    parts = without_folders(path_in_words(module)).split(".")
    for longest in range(most, 1, -1):
        name = ".".join(part if len(part) <= longest or part.isdigit() else f"{part[: longest - 1]}…" for part in parts)
        if len(name) <= most:
            return name
    return f"…{name[1 - most :]}"


def _rows(history: History, headroom: np.ndarray, footroom: np.ndarray) -> list[list[int]]:
    """Return the modules of each row. Where there are too many, neighbours share a row, but the notable ones do not."""
    count = len(history.modules)
    if count <= MOST_ROWS:
        return [[index] for index in range(count)]
    at_fault = list(dict.fromkeys(index for column in history.columns for index in column.at_fault))
    alone = {*at_fault[:_OWN_ROWS]}
    for grid, most in ((headroom, _OWN_ROWS), (footroom, _OWN_ROWS // 2)):
        alone.update(np.argsort(np.fmin.reduce(grid, axis=1), kind="stable")[:most].tolist())
    size = math.ceil(count / (MOST_ROWS - len(alone)))
    rows = groupby(range(count), key=lambda index: (index // size, index if index in alone else None))
    return [list(row) for _, row in rows]


def _labels(modules: list[str], rows: list[list[int]], most: int) -> list[str]:
    """Name each row by its first module. Long names lose the beginning that they all share."""
    names = [modules[row[0]] for row in rows]
    if max(map(len, names)) > most:
        by_depth = zip(*(name.split(".")[:-1] for name in names if "." in name), strict=False)
        shared = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, by_depth))
        names = [name.replace(f"{shared}.", "…", 1) if name.startswith(f"{shared}.") else name for name in names]
    others = [f" +{len(row) - 1}" if len(row) > 1 else "" for row in rows]
    return [short_name(name, most - len(more)) + more for name, more in zip(names, others, strict=True)]


def _paint(axes: Axes, scale: Axes, bits: np.ndarray, colours: str) -> None:
    dark_to_pale = ListedColormap(colormaps[colours](np.linspace(0.85, 0.04, _FAR)))
    shades = dark_to_pale.with_extremes(under=colormaps[colours](1.0), bad="#e4e6ea")
    image = axes.imshow(bits, cmap=shades, vmin=0, vmax=_FAR, aspect="auto", interpolation="none")
    axes.hlines(np.arange(len(bits) - 1) + 0.5, -0.5, bits.shape[1] - 0.5, color="white", linewidth=0.6)
    if bits.shape[1] <= _MOST_RULED:
        axes.vlines(np.arange(bits.shape[1] - 1) + 0.5, -0.5, len(bits) - 0.5, color="white", linewidth=0.6)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    bar = axes.figure.colorbar(image, cax=scale, orientation="horizontal", extend="min")
    bar.set_ticks([0, math.log2(10), math.log2(100), math.log2(10_000)], labels=["limit", "10x", "100x", "10,000x"])
    bar.set_label("room left", fontsize=8, labelpad=1)
    scale.tick_params(labelsize=8, length=2)
    scale.invert_xaxis()


def _name_steps(axes: Axes, columns: list[Column], *, most: int) -> None:
    shown = range(0, len(columns), math.ceil(len(columns) / most))
    axes.set_xticks(shown, [str(columns[index].step) for index in shown], fontsize=8)
    axes.set_xlabel("step", fontsize=8, labelpad=1)


def _cross_faults(axes: Axes, rows: list[list[int]], columns: list[Column]) -> None:
    row_of = {index: number for number, row in enumerate(rows) for index in row}
    cells = {(place, row_of[index]) for place, column in enumerate(columns) for index in column.at_fault}
    if cells:
        x, y = zip(*cells, strict=True)
        axes.scatter(x, y, marker="X", s=42, color="black", edgecolor="white", linewidth=0.7)
