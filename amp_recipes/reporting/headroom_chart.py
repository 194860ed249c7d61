"""Draws an audit's headroom by layer, with Pillow, which TensorBoard needs for any image."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from amp_recipes.reporting.console import LOW_HEADROOM
from amp_recipes.reporting.messages.phrases import path_in_words

WIDTH = 640
HEIGHT = 300
_LEFT = 64
_TOP = 52
_RIGHT = WIDTH - 16
_BOTTOM = HEIGHT - 30
_LONGEST_LABEL = 56
_GRID_LINES = 5

INK = (60, 60, 60)
GRID = (225, 225, 225)
SAFE = (66, 133, 200)
TIGHT = (214, 69, 52)


def draw_headroom(headroom: Mapping[str, float]) -> np.ndarray:
    """Draw a bar for each module, in call order, that rises towards the dtype's limit on a log axis.

    Args:
        headroom: At least one module, with finite values.

    Returns:
        An RGB image, height by width by channel.
    """
    bits = [math.log2(max(room, 1.0)) for room in headroom.values()]
    # A module of nearly all zeros must not flatten the rest, so the axis ends 16 bits after the tightest.
    bits_a_line = math.ceil((min(max(bits), min(bits) + 16) + 1) / _GRID_LINES)

    def height(spare_bits: float) -> float:
        return min(_TOP + (_BOTTOM - _TOP) * spare_bits / (bits_a_line * _GRID_LINES), _BOTTOM - 1)

    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(14)

    for line in range(1, _GRID_LINES + 1):
        y = height(line * bits_a_line)
        draw.line((_LEFT, y, _RIGHT, y), fill=GRID)
        draw.text((_LEFT - 6, y), _times(2.0 ** (line * bits_a_line)), fill=INK, anchor="rm")

    # The tightest go last: with more modules than pixels, they are the ones that must show.
    pitch = (_RIGHT - _LEFT) / len(bits)
    for index in sorted(range(len(bits)), key=bits.__getitem__, reverse=True):
        left = _LEFT + (index + 0.1) * pitch
        colour = TIGHT if 2 ** bits[index] < LOW_HEADROOM else SAFE
        draw.rectangle((left, height(bits[index]), left + 0.8 * pitch, _BOTTOM), fill=colour)

    draw.line((_LEFT, _TOP, _RIGHT, _TOP), fill=TIGHT, width=2)
    draw.text((_LEFT - 6, _TOP), "overflow", fill=TIGHT, anchor="rm")
    tightest = min(headroom, key=headroom.__getitem__)
    draw.text((_LEFT, 6), "Headroom: how many times larger a module's values could grow", fill=INK)
    draw.text((_LEFT, 26), f"Least: {_times(headroom[tightest])} in {_shortened(path_in_words(tightest))}", fill=INK)
    draw.text(((_LEFT + _RIGHT) / 2, _BOTTOM + 8), f"{len(bits)} modules, in call order", fill=INK, anchor="ma")
    return np.asarray(image)


def _times(factor: float) -> str:
    return f"{factor:.0f}x" if 100 <= factor < 1e5 else f"{factor:.2g}x".replace("e+0", "e").replace("e+", "e")


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"...{label[-_LONGEST_LABEL:]}"
