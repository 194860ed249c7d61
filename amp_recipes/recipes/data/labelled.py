"""Images with one label each."""

import math
from functools import partial
from pathlib import Path

from torch import Tensor
from torchvision.transforms.functional import resize

from amp_recipes.recipes.data import samples
from amp_recipes.recipes.data.files import existing_folder, find_images, image_sizes, open_image, unit_pixels
from amp_recipes.recipes.data.loaders import DataWithClasses, Samples
from amp_recipes.recipes.data.splits import has_split_folders, split_files, without_split_folder
from amp_recipes.recipes.errors import RecipeError, warn


class LabelledData(DataWithClasses):
    """Digits with their values, or the folder ``images`` with one subfolder for each label.

    A subfolder's label is its place in sorted order. With ``numeric_labels`` it is the number that the subfolder is
    named after, if all of them are named so. The subfolders may lie in ``train/`` and ``val/``.
    """

    def __init__(
        self,
        *,
        images: str | None = None,
        image_size: int = 32,
        numeric_labels: bool = False,
        batch_size: int = 32,
        val_share: float = 0.2,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        if images is None:
            self.class_names = [*map(str, range(10))]
            self.train_set = Samples(samples.labelled_digits("train", image_size))
            self.val_set = Samples(samples.labelled_digits("val", image_size))
            return

        folder = existing_folder(images, "data.images")
        paths = find_images(folder)
        relative = [path.relative_to(folder) for path in paths]
        train, val = split_files(relative, relative, val_share)
        in_split_folders = has_split_folders(relative)
        subfolders = {path: _subfolders(path, folder, in_split_folders) for path in sorted([*train, *val])}
        names = {path: first for path, (first, *_) in subfolders.items()}
        labels = _labels(sorted(set(names.values())), numeric_labels)
        self.class_names = list(labels)
        if len(labels) < 2:
            raise RecipeError(
                f"data.images: {folder} needs a subfolder for each label, and has only {min(labels)}. "
                "If the labels' folders are inside that one, name it instead."
            )
        image_sizes(folder / path for path in names)
        self.show_classes("images", (names[path] for path in train), (names[path] for path in val))
        _warn_if_classes_lie_deeper(set(subfolders.values()))
        load = partial(_from_file, size=image_size)
        self.train_set, self.val_set = (
            Samples([(folder / path, labels[names[path]]) for path in part], load) for part in (train, val)
        )


def _subfolders(path: Path, folder: Path, in_split_folders: bool) -> tuple[str, ...]:
    """Return the folders that lead to an image, without ``train`` or ``val``. The first is its label."""
    subfolders = (without_split_folder(path) if in_split_folders else path).parent.parts
    if not subfolders:
        raise RecipeError(
            f"{folder / path} has no label. Put each image in a subfolder of {folder / path.parent} named after its "
            f"label, or move those without one out of {folder}."
        )
    return subfolders


def _warn_if_classes_lie_deeper(subfolders: set[tuple[str, ...]]) -> None:
    """Warn of ``seg_train/cat`` beside ``seg_test/cat``. No error: it may be ``cat/indoor`` beside ``dog/indoor``."""
    seen: dict[str, tuple[str, ...]] = {}
    for parts in sorted(subfolders):
        if len(parts) > 1 and (other := seen.setdefault(parts[-1], parts))[0] != parts[0]:
            warn(
                f"{other[0]} and {parts[0]} are taken for classes, but both hold a folder {parts[-1]}. If that is "
                f"the class, arrange the images as train/{parts[-1]} and val/{parts[-1]}."
            )
            return


def _labels(names: list[str], numeric: bool) -> dict[str, float]:
    words = [name for name in names if not _is_number(name)]
    if numeric and not words:
        return {name: float(name) for name in names}
    if numeric and words != names:
        warn(
            f"The folder name {words[0]} is not a number like 2.5, so the model learns each folder's place in sorted "
            "order, not its name. To learn the numbers, rename or remove that folder."
        )
    return {name: place for place, name in enumerate(names)}


def _is_number(name: str) -> bool:
    try:
        return math.isfinite(float(name))
    except ValueError:
        return False


def _from_file(item: tuple[Path, float], size: int) -> tuple[Tensor, float]:
    path, label = item
    return resize(unit_pixels(open_image(path)), [size, size]), label
