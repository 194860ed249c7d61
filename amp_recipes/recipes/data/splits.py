"""Divide the user's files into a training and a validation part."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from amp_recipes.recipes.errors import RecipeError, warn

T = TypeVar("T")
_PART_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT_FOLDER = re.compile(rf"({'|'.join(_PART_OF_WORD)})[ _-]?(?:set|data|images|\d+)?", re.IGNORECASE | re.ASCII)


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
