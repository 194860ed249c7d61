"""Images with boxes."""

from os.path import relpath
from pathlib import Path

import torch
from torch import Tensor

from amp_recipes.recipes.data import samples
from amp_recipes.recipes.data.coco import AnnotatedImage, read_coco
from amp_recipes.recipes.data.files import existing_folder, open_image, unit_pixels
from amp_recipes.recipes.data.loaders import DataWithClasses, Samples
from amp_recipes.recipes.data.splits import split_files
from amp_recipes.recipes.errors import RecipeError

Target = dict[str, Tensor]


class DetectionData(DataWithClasses):
    """Digits on photographs as one class, or the folder ``images`` with the COCO JSON file ``annotations``.

    The label 0 is the background, so ``class_names`` begins with the label 1.
    """

    def __init__(
        self,
        *,
        images: str | None = None,
        annotations: str | None = None,
        image_size: int = 64,
        batch_size: int = 4,
        val_share: float = 0.2,
        num_workers: int = 0,
    ) -> None:
        super().__init__(batch_size, num_workers)
        self.collate = _as_lists
        if images is None and annotations is None:
            self.class_names = ["digit"]
            self.train_set = Samples(samples.scenes("train", 160, image_size), _from_scene)
            self.val_set = Samples(samples.scenes("val", 64, image_size), _from_scene)
        elif images is None or annotations is None:
            raise RecipeError("detection needs both data.images (a folder) and data.annotations (a COCO JSON file)")
        else:
            folder = existing_folder(images, "data.images")
            annotated, names = read_coco(Path(annotations).expanduser(), folder)
            self.class_names = names
            parts = split_files(annotated, [Path(relpath(image.path, folder)) for image in annotated], val_share)
            self.show_classes("boxes", *([names[n - 1] for image in part for n in image.labels] for part in parts))
            self.train_set, self.val_set = (Samples(part, _from_file) for part in parts)


def _from_scene(scene: samples.Scene) -> tuple[Tensor, Target]:
    ones = torch.ones(len(scene.boxes), dtype=torch.long)
    return scene.image, {"boxes": scene.boxes, "labels": ones, "iscrowd": torch.zeros_like(ones)}


def _from_file(annotated: AnnotatedImage) -> tuple[Tensor, Target]:
    return unit_pixels(open_image(annotated.path, upright=annotated.upright)), {
        "boxes": torch.tensor(annotated.boxes, dtype=torch.float32).reshape(-1, 4),
        "labels": torch.tensor(annotated.labels, dtype=torch.long),
        "iscrowd": torch.tensor(annotated.crowds, dtype=torch.long),
    }


def _as_lists(batch: list[tuple[Tensor, Target]]) -> tuple[list[Tensor], list[Target]]:
    return [image for image, _ in batch], [target for _, target in batch]
