"""Find and read the user's image files, and divide them into a training and a validation part."""

import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from amp_recipes.recipes.errors import RecipeError, warn

T = TypeVar("T")

# A file of these that does not open is broken, and stops the run. Any other is an image if Pillow reads it.
IMAGE_SUFFIXES = (".jfif", ".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
HIDDEN = (".", "__MACOSX", "@eaDir")  # the last holds a Synology drive's thumbnails
NEARLY_WHITE = 230

_PART_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT_FOLDER = re.compile(rf"({'|'.join(_PART_OF_WORD)})[ _-]?(?:set|data|images|\d+)?", re.IGNORECASE | re.ASCII)


def existing_folder(folder: str, key: str) -> Path:
    if folder == "":  # as from a shell variable that is not set; Path would take it for the current folder
        raise RecipeError(f"{key} is empty. Name a folder, or write {key}=null for the sample images.")
    path = Path(str(folder)).expanduser()  # YAML reads a folder named 2024 as a number
    if not path.is_dir():
        hint = "" if isinstance(folder, str | Path) else f""". To keep a name as it is typed, write '{key}="NAME"'"""
        raise RecipeError(f"{key}: there is no folder {path.absolute()}{hint}")
    return path


def find_images(folder: Path) -> list[Path]:
    """The images in and below a folder, without hidden ones such as macOS's ``._photo.jpg``."""
    found: list[Path] = []
    others: list[Path] = []
    for path in sorted(_files_below(folder)):
        (found if path.suffix.lower() in IMAGE_SUFFIXES or _is_readable(path) else others).append(path)
    kinds = ", ".join(sorted({path.suffix.lower() or path.name for path in others})[:10])
    if not found:
        raise RecipeError(f"{folder} holds no image that Pillow reads{f', only {kinds}' if others else ''}")
    if others:
        warn(f"Left out {len(others)} of the files in {folder}, which Pillow cannot read: {kinds}")
    return found


def open_image(path: Path, *, upright: bool = True) -> Image.Image:
    """The decoded image, turned as its EXIF tag says if ``upright``."""
    try:
        with Image.open(path) as image:
            image.load()
            if upright:
                with suppress(Exception):  # damaged EXIF data leaves the pixels usable
                    ImageOps.exif_transpose(image, in_place=True)
            return image
    except FileNotFoundError as error:
        raise RecipeError(f"there is no image {path}") from error
    except Exception as error:  # each of Pillow's formats fails in its own ways
        raise RecipeError(f"cannot read the image {path} ({error}). Replace or remove it.") from error


def image_sizes(paths: Iterable[Path]) -> list[tuple[int, int]]:
    """Each image's width and height. It decodes them all, so that a broken one is found before training."""
    return [open_image(path).size for path in with_progress(paths)]


def with_progress(items: Iterable[T]) -> Iterable[T]:
    return tqdm(items, desc="Checking images", delay=2, leave=False)


def raw_pixels(image: Image.Image) -> Tensor:
    """3 x height x width, with the values that the file holds: up to 255, or 65535 at 16 bits."""
    if is_deep(image):
        return torch.from_numpy(np.array(image, dtype=np.float32)).repeat(3, 1, 1)
    return torch.from_numpy(np.array(_opaque(image), dtype=np.float32)).permute(2, 0, 1).contiguous()


def unit_pixels(image: Image.Image) -> Tensor:
    """3 x height x width, from 0 to 1. A floating-point file keeps its values."""
    if image.mode == "F":
        return raw_pixels(image)
    return raw_pixels(image) / (65535 if is_deep(image) else 255)


def is_deep(image: Image.Image) -> bool:
    """Whether it has more than 8 bits a pixel in one channel. Converting it to RGB would clip it at 255."""
    return image.mode.startswith(("I", "F"))


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the files that are not hidden. Links are followed, except those that lead back up."""
    for path in folder.glob("*"):  # iterdir would raise for a folder that is closed to the user, such as lost+found
        if path.name.startswith(HIDDEN):
            continue
        if not path.is_dir():
            yield path
        elif not (path.is_symlink() and any(map(path.samefile, path.absolute().parents))):
            yield from _files_below(path)


def _is_readable(path: Path) -> bool:
    try:
        return path.is_file() and bool(open_image(path))
    except RecipeError:
        return False


def _opaque(image: Image.Image) -> Image.Image:
    """RGB on white, as a viewer shows it; or on black, where the whole drawing would vanish on white."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    pixels = np.array(image)
    visible = pixels[pixels[..., 3] > 0, :3]
    page = "black" if visible.size and visible.min() >= NEARLY_WHITE else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, page), image).convert("RGB")


def split_files(items: Sequence[T], paths: Sequence[Path], val_share: float) -> tuple[list[T], list[T]]:
    """The items under ``train/``, and those under ``val/`` or else ``test/``. Without these, a share is held out.

    ``paths`` has each item's file, relative to the folder that the user named.
    """
    parts: dict[str | None, list[T]] = {}
    for item, path in zip(items, paths, strict=True):
        parts.setdefault(_part(path), []).append(item)
    if not has_split_folders(paths) or len(parts) == 1:
        return _hold_out(items, val_share)

    held_out = "val" if "val" in parts else "test"
    if held_out == "test":
        warn("data.images has no val folder, so its test folder is used for validation.")
    if unused := [path for path in paths if _part(path) not in ("train", held_out)]:
        warn(f"Left out {len(unused)} of the images, such as {unused[0]}: they are in no train or {held_out} folder.")
    return parts["train"], parts[held_out]


def has_split_folders(paths: Sequence[Path]) -> bool:
    """Return whether the files lie in ``train/`` and the like. A ``train`` among ``bus`` and ``truck`` is a class."""
    parts = set(map(_part, paths))
    return "train" in parts and parts != {"train", None}


def without_split_folder(path: Path) -> Path:
    """Return ``cat/1.png`` for ``train/cat/1.png`` and for ``cat/train/1.png``."""
    folders = list(path.parent.parts)
    if name := next(filter(_SPLIT_FOLDER.fullmatch, folders), None):
        folders.remove(name)
    return Path(*folders, path.name)


def _hold_out(items: Sequence[T], val_share: float) -> tuple[list[T], list[T]]:
    """A training and a validation part, the same for every seed, with one item at least in each."""
    if not 0 < val_share < 1:
        raise RecipeError(f"data.val_share must lie between 0 and 1, not {val_share}")
    if len(items) < 2:
        raise RecipeError(f"data.images: training and validation need an image each, but there is {len(items)} in all")
    shuffled = random.Random(0).sample(items, len(items))
    held_out = min(max(1, round(val_share * len(items))), len(items) - 1)
    return shuffled[held_out:], shuffled[:held_out]


def _part(path: Path) -> str | None:
    found = next(filter(None, map(_SPLIT_FOLDER.fullmatch, path.parent.parts)), None)
    return _PART_OF_WORD[found[1].lower()] if found else None
