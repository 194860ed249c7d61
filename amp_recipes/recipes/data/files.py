"""Find and read the user's image files."""

from collections.abc import Iterable, Iterator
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
