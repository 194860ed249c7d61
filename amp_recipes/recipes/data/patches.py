"""Patches of photographs, each beside a copy at half its resolution."""

import random
from functools import partial
from pathlib import Path

from torch import Tensor
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader
from typing_extensions import override

from amp_recipes.recipes.data import samples
from amp_recipes.recipes.data.files import existing_folder, find_images, image_sizes, open_image, unit_pixels
from amp_recipes.recipes.data.loaders import Samples, TrainAndValidation
from amp_recipes.recipes.data.splits import split_files
from amp_recipes.recipes.errors import RecipeError

SCALE = 2

Source = Tensor | Path


class PatchData(TrainAndValidation):
    """Patches of the sample photographs, or of any images in and below the folder ``images``.

    ``patch_size`` is the side of the model's input. A CPU is too slow to train at that size, so there the training
    patches have the side ``cpu_train_patch_size``. Validation always uses ``patch_size``.
    """

    def __init__(
        self,
        *,
        images: str | None = None,
        patch_size: int = 64,
        cpu_train_patch_size: int = 16,
        train_patches: int = 200,
        val_patches: int = 8,
        batch_size: int = 4,
        val_share: float = 0.2,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.patch_size = patch_size
        self.cpu_train_patch_size = cpu_train_patch_size
        self.train_patches = train_patches

        side = SCALE * max(patch_size, cpu_train_patch_size)
        val_sources: list[Source]
        if images is None:
            if side > samples.VALIDATION_COLUMNS:
                raise RecipeError(f"the sample photographs allow patches up to {samples.VALIDATION_COLUMNS // SCALE}")
            self._train_sources: list[Source] = [*samples.photographs("train")]
            val_sources = [*samples.photographs("val")]
        else:
            folder = existing_folder(images, "data.images")
            paths = find_images(folder)
            train, val = split_files(paths, [path.relative_to(folder) for path in paths], val_share)
            self._train_sources = _large_enough(train, side)
            val_sources = _large_enough(val, side)
        self.val_set = _patches(val_sources, val_patches, patch_size)

    @override
    def train_dataloader(self) -> DataLoader:
        on_cpu = self.trainer is None or self.trainer.strategy.root_device.type == "cpu"
        size = self.cpu_train_patch_size if on_cpu else self.patch_size
        self.train_set = _patches(self._train_sources, self.train_patches, size)
        return super().train_dataloader()


def _large_enough(paths: list[Path], side: int) -> list[Source]:
    for path, (width, height) in zip(paths, image_sizes(paths), strict=True):
        if min(width, height) < side:
            raise RecipeError(
                f"{path} is {width} x {height}, too small for a patch of {side} x {side}. "
                "Remove it, or lower data.patch_size."
            )
    return [*paths]


def _patches(sources: list[Source], count: int, size: int) -> Samples:
    return Samples(range(count), partial(_patch, sources=sources, size=size))


def _patch(index: int, sources: list[Source], size: int) -> tuple[Tensor, Tensor]:
    source = sources[index % len(sources)]
    image = unit_pixels(open_image(source)) if isinstance(source, Path) else source
    sharp = samples.random_crop(image, SCALE * size, random.Random(index))
    return interpolate(sharp[None], size=(size, size), mode="bicubic", antialias=True)[0].clamp(0, 1), sharp
