"""Read a COCO JSON file, and check it against its images."""

import json
import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unicodedata import normalize

from amp_recipes.recipes.data.files import open_image, with_progress
from amp_recipes.recipes.errors import RecipeError, warn


@dataclass
class AnnotatedImage:
    path: Path
    size: tuple[int, int]  # width, height
    upright: bool  # the boxes were drawn after the image was turned as its EXIF tag says
    boxes: list[list[float]] = field(default_factory=list)  # left, top, right, bottom
    labels: list[int] = field(default_factory=list)  # from 1, since 0 is the background
    crowds: list[bool] = field(default_factory=list)


def read_coco(annotations: Path, folder: Path) -> tuple[list[AnnotatedImage], list[str]]:
    """Return the images that the file lists, with their boxes, and the names of the categories."""
    document = _parse(annotations)
    categories = _by_id(document, "categories", annotations)
    labels = {category: label for label, category in enumerate(sorted(categories), start=1)}
    images = {
        image_id: _image(entry, folder, f"{annotations}: image {image_id}")
        for image_id, entry in with_progress(_by_id(document, "images", annotations).items())
    }

    empty = 0
    for index, entry in enumerate(document["annotations"]):
        where = f"{annotations}: annotations[{index}]"
        image = _referenced(entry, "image_id", images, where)
        label = _referenced(entry, "category_id", labels, where)
        if box := _clipped_box(_required(entry, "bbox", where), image.size, where):
            image.boxes.append(box)
            image.labels.append(label)
            image.crowds.append(entry.get("iscrowd") in (1, "1"))
        else:
            empty += 1
    boxes = [box for image in images.values() for box in image.boxes]
    if not boxes:
        raise RecipeError(f"{annotations} has no box that covers any of its image. A bbox is [x, y, width, height].")
    if all(right - left <= 1 and bottom - top <= 1 for left, top, right, bottom in boxes):
        raise RecipeError(
            f"{annotations}: no box is larger than a pixel. A bbox is [x, y, width, height] in pixels, not in shares "
            "of the image: multiply by its width and height."
        )
    if empty:
        warn("%s: left out %d boxes that cover none of their image", annotations, empty)
    return list(images.values()), _names_of(categories)


def _names_of(categories: dict[str, dict[str, Any]]) -> list[str]:
    """Return the names in the order of the labels. A name that is missing or repeated shows its id."""
    names = {key: str(categories[key].get("name") or key) for key in sorted(categories)}
    uses = Counter(names.values())
    return [name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()]


def _parse(path: Path) -> dict[str, list[Any]]:
    try:
        document = json.loads(path.read_bytes())  # given bytes, json copes with a BOM and with UTF-16
    except OSError as error:
        raise RecipeError(f"data.annotations: cannot read {path.absolute()}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RecipeError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise RecipeError(f"{path} is not valid JSON: {error}") from error
    for section in ("images", "annotations", "categories"):
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise RecipeError(f'{path} is not COCO JSON: it has no list "{section}"')
    return document


def _by_id(document: dict[str, list[Any]], section: str, path: Path) -> dict[str, dict[str, Any]]:
    entries: dict[str, dict[str, Any]] = {}
    for index, entry in enumerate(document[section]):
        where = f"{path}: {section}[{index}]"
        entry_id = _id(entry, "id", where)
        if entries.setdefault(entry_id, entry) is not entry:
            raise RecipeError(f"{where} has the id {entry_id} of an earlier entry")
    return entries


def _required(entry: Any, key: str, where: str) -> Any:
    if not isinstance(entry, dict) or entry.get(key) is None:
        raise RecipeError(f'{where} has no "{key}"')
    return entry[key]


def _id(entry: Any, key: str, where: str) -> str:
    value = _required(entry, key, where)  # exporters write 7, 7.0 or "7"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _referenced(entry: Any, key: str, known: dict[str, Any], where: str) -> Any:
    if (entry_id := _id(entry, key, where)) not in known:
        raise RecipeError(f"{where} has the {key} {entry_id}, which the file does not list")
    return known[entry_id]


def _image(entry: dict[str, Any], folder: Path, where: str) -> AnnotatedImage:
    name = str(_required(entry, "file_name", where)).replace("\\", "/")
    spellings = [folder / name, folder / normalize("NFC", name), folder / normalize("NFD", name)]  # of accents
    path = next((each for each in spellings if each.is_file()), spellings[0])
    size = open_image(path).size
    if not (entry.get("width") and entry.get("height")):
        return AnnotatedImage(path, size, upright=True)
    stated = tuple(_numbers([entry["width"], entry["height"]], 2, f"{where}: width and height"))
    if stated == size:
        return AnnotatedImage(path, size, upright=True)
    if stated == (stored := open_image(path, upright=False).size):
        return AnnotatedImage(path, stored, upright=False)
    raise RecipeError(
        f"{where} is said to be {stated[0]:g} x {stated[1]:g}, but {path} is {size[0]} x {size[1]}, so its boxes "
        "would be misplaced. Use the images that were annotated."
    )


def _clipped_box(bbox: Any, size: tuple[int, int], where: str) -> list[float] | None:
    x, y, width, height = _numbers(bbox, 4, f"{where}: bbox")
    left = max(x, 0)
    top = max(y, 0)
    right = min(x + width, size[0])
    bottom = min(y + height, size[1])
    return [left, top, right, bottom] if right > left and bottom > top else None


def _numbers(values: Any, count: int, where: str) -> list[float]:
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise RecipeError(f"{where} must be {count} numbers, not {values!r}")
    return numbers
