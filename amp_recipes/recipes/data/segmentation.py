"""Frames with a class for each pixel. The frames keep their raw pixel values."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import resize
from typing_extensions import override

from amp_recipes.recipes.data import samples
from amp_recipes.recipes.data.files import existing_folder, find_images, open_image, raw_pixels, with_progress
from amp_recipes.recipes.data.loaders import DataWithClasses, Samples
from amp_recipes.recipes.data.masks import MaskClasses
from amp_recipes.recipes.data.splits import split_files
from amp_recipes.recipes.errors import RecipeError


class SegmentationData(DataWithClasses):
    """The ink of digits on photographs, or the folder ``images`` with a mask of the same name in ``masks``.

    The sample frames come from a camera that is replaced part-way: 8-bit values at first, and 16-bit values from
    epoch ``sixteen_bit_from_epoch`` on. The user's frames are always left as their files hold them. Each distinct
    value or colour in the masks is a class, and the lowest is the background.
    """

    def __init__(
        self,
        *,
        images: str | None = None,
        masks: str | None = None,
        image_size: int = 64,
        sixteen_bit_from_epoch: int | None = 2,
        batch_size: int = 8,
        val_share: float = 0.2,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.sixteen_bit_from_epoch = sixteen_bit_from_epoch if images is None else None
        if images is None and masks is None:
            self.class_names = ["background", "ink"]
            self.train_set = Samples(samples.scenes("train", 320, image_size), _from_scene)
            self.val_set = Samples(samples.scenes("val", 64, image_size), _from_scene)
        elif images is None or masks is None:
            raise RecipeError("segmentation needs both data.images and data.masks, two folders with matching names")
        else:
            parts = _pairs(existing_folder(images, "data.images"), existing_folder(masks, "data.masks"), val_share)
            classes = MaskClasses([mask for part in parts for _, mask in part])
            self.class_names = classes.names
            self.show_classes(
                "masks", *([name for _, mask in part for name in classes.names_in[mask]] for part in parts)
            )
            load = partial(_from_files, classes=classes, size=image_size)
            self.train_set, self.val_set = (Samples(part, load) for part in parts)

    @override
    def on_before_batch_transfer(self, batch: list[Tensor], dataloader_idx: int) -> list[Tensor]:
        frames, masks = batch
        first = self.sixteen_bit_from_epoch
        if first is not None and self.trainer is not None and self.trainer.current_epoch >= first:
            frames = frames * (65535 / 255)
        return [frames, masks]


def _from_scene(scene: samples.Scene) -> tuple[Tensor, Tensor]:
    return (scene.image * 255).round(), scene.mask.long()


def _pairs(images: Path, masks: Path, val_share: float) -> list[list[tuple[Path, Path]]]:
    """Each frame with its mask, for training and for validation."""
    if images.samefile(masks):
        raise RecipeError(
            f"data.images and data.masks are both {images}, so frames cannot be told from masks. "
            "Use two folders with the same layout, as in images/train/1.jpg and masks/train/1.png."
        )
    by_name: dict[Path, list[Path]] = {}
    for path in find_images(masks):
        by_name.setdefault(path.relative_to(masks).with_suffix(""), []).append(path)
    frames = find_images(images)
    mask_folder = masks.resolve()
    if not images.resolve().is_relative_to(mask_folder):  # the masks' folder may lie among the frames
        frames = [path for path in frames if not path.parent.resolve().is_relative_to(mask_folder)]
    parts = split_files(frames, [frame.relative_to(images) for frame in frames], val_share)

    def mask_of(frame: Path) -> Path:
        name = frame.relative_to(images).with_suffix("")
        if name not in by_name:
            raise RecipeError(f"{frame} has no mask: expected {masks / name}.png")
        mask, *others = by_name[name]
        if others:
            raise RecipeError(f"{frame} has two masks, {mask} and {others[0]}. Remove one.")
        return mask

    pairs = [[(frame, mask_of(frame)) for frame in part] for part in parts]
    for frame, mask in with_progress([*pairs[0], *pairs[1]]):  # decoded, so that a broken file is found before training
        size = open_image(frame).size
        width, height = open_image(mask).size
        if size != (width, height):
            raise RecipeError(f"{mask} is {width} x {height}, but {frame} is {size[0]} x {size[1]}")
    return pairs


def _from_files(pair: tuple[Path, Path], classes: MaskClasses, size: int) -> tuple[Tensor, Tensor]:
    frame, mask = map(open_image, pair)
    labels = Image.fromarray(classes.labels(mask).astype(np.uint8)).resize((size, size), Image.Resampling.NEAREST)
    return resize(raw_pixels(frame), [size, size]), torch.from_numpy(np.array(labels, dtype=np.int64))
