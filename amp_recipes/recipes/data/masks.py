"""Finds the classes in segmentation masks, whichever of Pillow's modes each was saved in."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from amp_recipes.recipes.data.files import is_deep, open_image, with_progress
from amp_recipes.recipes.errors import RecipeError, warn

MOST_CLASSES = 256
TRANSPARENT = -1
GREY = 0x010101  # a grey level times this is its colour, as 0xRRGGBB
SIXTEEN_BIT_STEP = 65535 // 255
MOST_THIN_CLASSES = 3  # outlines and lane markings are thin by design


@dataclass(frozen=True)
class _Survey:
    """What one mask holds."""

    path: Path
    mode: str
    deep: bool
    palette: tuple[int, ...]
    numbers: np.ndarray | None  # as stored: palette indices or grey levels. None if it has several channels
    colours: np.ndarray
    solid_colours: np.ndarray  # those that fill a square of 3 x 3 somewhere


class MaskClasses:
    """Each colour or grey level is a class, and the lowest is the background.

    If all the masks share one palette, as Pascal VOC's do, its indices are the classes. So are the stored numbers of
    masks in mixed modes that agree in these and not in their colours, such as palette indices beside grey levels.

    Attributes:
        names: Of each class: its index, its grey level, its colour as ``#rrggbb``, or ``transparent``.
        names_in: For each mask, the classes that it holds.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        masks = [_survey(path) for path in with_progress(paths)]
        self._black_ink = any({TRANSPARENT, 0} <= set(mask.colours) for mask in masks)
        deep = [mask.colours for mask in masks if mask.deep]
        self._scaled_up = len(deep) < len(masks) and not any((each % (SIXTEEN_BIT_STEP * GREY)).any() for each in deep)

        colours = [self._unified(mask.colours, mask.deep) for mask in masks]
        numbers = _numbers_if_classes(masks, colours)
        self._by_number = numbers is not None
        held = numbers or colours
        self._values = np.empty(0, dtype=np.int64)
        for mask, values in zip(masks, held, strict=True):
            self._values = np.union1d(self._values, values)
            if len(self._values) > MOST_CLASSES:
                raise _not_a_mask(mask.path)
        if len(self._values) < 2:
            raise RecipeError(
                "data.masks: every pixel of every mask has the same value, so there is nothing to segment"
            )
        self.names = [*map(self._name, self._values.tolist())]
        self.names_in = {mask.path: {*map(self._name, values)} for mask, values in zip(masks, held, strict=True)}
        if disagreement := _disagreement(masks, held):
            examples = "; ".join(f"{self._name(value)} in mode {mode}" for mode, value in disagreement.items())
            warn(
                f"Masks of different modes mark their objects differently ({examples}), so these are separate "
                "classes. If they are not meant to be, save all the masks with the same values."
            )
        _warn_if_smoothed(masks, colours, [self._unified(mask.solid_colours, mask.deep) for mask in masks])

    def labels(self, mask: Image.Image) -> np.ndarray:
        """Each pixel's class, from 0."""
        values = np.array(mask) if self._by_number else self._unified(_colours(mask), is_deep(mask))
        return np.searchsorted(self._values, values)

    def _unified(self, colours: np.ndarray, deep: bool) -> np.ndarray:
        """Transparent is black, unless a mask draws on it in black. Beside 8-bit masks, 65535 is their 255."""
        if deep:
            return colours // SIXTEEN_BIT_STEP if self._scaled_up else colours
        return colours if self._black_ink else np.maximum(colours, 0)

    def _name(self, value: int) -> str:
        if self._by_number:
            return str(value)
        if value == TRANSPARENT:
            return "transparent"
        return f"#{value:06x}" if value % GREY else str(value // GREY)


def _survey(path: Path) -> _Survey:
    mask = open_image(path)
    if mask.format in ("JPEG", "MPO") or (mask.mode == "F" and (np.array(mask) % 1).any()):
        raise _not_a_mask(path)
    pixels = _colours(mask)
    colours = np.unique(pixels)
    if len(colours) > MOST_CLASSES:
        raise _not_a_mask(path)
    palette = tuple(mask.getpalette() or ()) if mask.mode == "P" else ()
    numbers = np.unique(np.array(mask)).astype(np.int64) if len(mask.getbands()) == 1 else None
    return _Survey(path, mask.mode, is_deep(mask), palette, numbers, colours, _solid(pixels))


def _numbers_if_classes(masks: list[_Survey], colours: list[np.ndarray]) -> list[np.ndarray] | None:
    """Each mask's stored numbers, if these are the classes and its colours are not."""
    numbers = [mask.numbers for mask in masks if mask.numbers is not None]
    longest = max((mask.palette for mask in masks), key=len)
    if len(numbers) < len(masks) or any(mask.palette != longest[: len(mask.palette)] for mask in masks):
        return None
    if all(mask.palette for mask in masks) or (_disagreement(masks, colours) and not _disagreement(masks, numbers)):
        return numbers
    return None


def _disagreement(masks: list[_Survey], held: list[np.ndarray]) -> dict[str, int]:
    """An object's value in each mode, if the modes have none in common, as when one uses 1 and another white."""
    background = min(values.min() for values in held)
    objects: dict[str, set[int]] = {}
    for mask, values in zip(masks, held, strict=True):
        for value in values[values != background].tolist():
            objects.setdefault(mask.mode, set()).add(value)
    if len(objects) < 2 or set.intersection(*objects.values()):
        return {}
    return {mode: min(values) for mode, values in objects.items()}


def _solid(pixels: np.ndarray) -> np.ndarray:
    centres = pixels[1:-1, 1:-1]
    in_rows = (pixels[:, :-2] == pixels[:, 1:-1]) & (pixels[:, 2:] == pixels[:, 1:-1])
    in_columns = (pixels[:-2, 1:-1] == centres) & (pixels[2:, 1:-1] == centres)
    return np.unique(centres[in_rows[:-2] & in_rows[1:-1] & in_rows[2:] & in_columns])


def _warn_if_smoothed(masks: list[_Survey], colours: list[np.ndarray], solid_colours: list[np.ndarray]) -> None:
    solid = np.unique(np.concatenate(solid_colours))
    thin = np.setdiff1d(np.concatenate(colours), solid)
    if len(thin) > max(MOST_THIN_CLASSES, len(solid)):
        example = next(mask.path for mask, held in zip(masks, colours, strict=True) if np.isin(held, thin).any())
        warn(
            f"{len(thin)} of the masks' values appear only as specks or thin edges, as in {example}, and each is "
            "taken for a class. If smoothing or lossy compression made them, save the masks as PNG, with hard edges."
        )


def _colours(mask: Image.Image) -> np.ndarray:
    if is_deep(mask):
        return np.array(mask).astype(np.int64) * GREY
    red, green, blue, alpha = np.moveaxis(np.array(mask.convert("RGBA"), dtype=np.int64), -1, 0)
    # Opacity counts against the mask's highest, since an overlay is often faint throughout.
    return np.where(2 * alpha > alpha.max(), red << 16 | green << 8 | blue, TRANSPARENT)


def _not_a_mask(path: Path) -> RecipeError:
    return RecipeError(
        f"{path} cannot be a mask: each distinct value is a class, and JPEG or smoothing invents values. "
        "Save the masks as PNG, with hard edges."
    )
