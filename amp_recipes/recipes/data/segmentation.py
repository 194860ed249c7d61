"""Frames with a class for each pixel. The frames keep their raw pixel values."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import resize
from typing_extensions import override

from amp_recipes.recipes.data import samples
from amp_recipes.recipes.data.files import existing_folder, find_images, open_image, raw_pixels, split, with_progress
from amp_recipes.recipes.data.loaders import Samples, TrainAndValidation
from amp_recipes.recipes.errors import RecipeError

MOST_CLASSES = 256


class SegmentationData(TrainAndValidation):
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
            self.num_classes = 2
            self.train_set = Samples(samples.scenes("train", 320, image_size), _from_scene)
            self.val_set = Samples(samples.scenes("val", 64, image_size), _from_scene)
        elif images is None or masks is None:
            raise RecipeError("segmentation needs both data.images and data.masks, two folders with matching names")
        else:
            pairs = _pairs(existing_folder(images, "data.images"), existing_folder(masks, "data.masks"))
            classes = _classes(pairs)
            self.num_classes = len(classes)
            load = partial(_from_files, classes=classes, size=image_size)
            self.train_set, self.val_set = (Samples(part, load) for part in split(pairs, val_share))

    @override
    def on_before_batch_transfer(self, batch: list[Tensor], dataloader_idx: int) -> list[Tensor]:
        frames, masks = batch
        first = self.sixteen_bit_from_epoch
        if first is not None and self.trainer is not None and self.trainer.current_epoch >= first:
            frames = frames * (65535 / 255)
        return [frames, masks]


def _from_scene(scene: samples.Scene) -> tuple[Tensor, Tensor]:
    return (scene.image * 255).round(), scene.mask.long()


def _pairs(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    by_name = {path.relative_to(masks).with_suffix(""): path for path in find_images(masks)}
    pairs = []
    for frame in find_images(images):
        if masks != images and masks.is_relative_to(images) and frame.is_relative_to(masks):
            continue
        name = frame.relative_to(images).with_suffix("")
        if name not in by_name:
            raise RecipeError(f"{frame} has no mask: expected {masks / name}.png")
        pairs.append((frame, by_name[name]))
    return pairs


def _classes(pairs: list[tuple[Path, Path]]) -> np.ndarray:
    """The masks' distinct values, sorted. It decodes every file, so that a broken one is found before training."""
    classes = np.empty(0, dtype=np.int64)
    for frame, mask_path in with_progress(pairs):
        mask = open_image(mask_path)
        if mask.size != (size := open_image(frame).size):
            raise RecipeError(f"{mask_path} is {mask.width} x {mask.height}, but {frame} is {size[0]} x {size[1]}")
        classes = np.union1d(classes, _values(mask))
        if len(classes) > MOST_CLASSES or mask_path.suffix.lower() in (".jpg", ".jpeg"):
            raise RecipeError(
                f"{mask_path} cannot be a mask: each distinct value is a class, and JPEG or smoothing invents "
                "values. Save the masks as PNG, with hard edges."
            )
    if len(classes) < 2:
        raise RecipeError("data.masks: every pixel of every mask has the same value, so there is nothing to segment")
    return classes


def _values(mask: Image.Image) -> np.ndarray:
    if len(mask.getbands()) == 1:
        return np.array(mask, dtype=np.int64)
    return np.array(mask.convert("RGB"), dtype=np.int64) @ np.array([1 << 16, 1 << 8, 1])


def _from_files(pair: tuple[Path, Path], classes: np.ndarray, size: int) -> tuple[Tensor, Tensor]:
    frame, mask = map(open_image, pair)
    values = _values(mask.resize((size, size), Image.Resampling.NEAREST))
    return resize(raw_pixels(frame), [size, size]), torch.from_numpy(np.searchsorted(classes, values))
