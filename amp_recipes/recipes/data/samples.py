"""Real images that come with scikit-learn: handwritten digits, two photographs, and the one drawn on the other."""

import random
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

import torch
from sklearn.datasets import load_digits, load_sample_images
from torch import Tensor
from torch.nn.functional import interpolate

Split = Literal["train", "val"]

VALIDATION_DIGITS = 496  # four batches of 124
VALIDATION_COLUMNS = 192  # of each photograph's 640
INK_THRESHOLD = 0.3


@dataclass(frozen=True)
class Scene:
    image: Tensor  # 3 x size x size, from 0 to 1
    boxes: Tensor  # one row for each digit: left, top, right, bottom
    mask: Tensor  # size x size, True on the ink


@cache
def photographs(split: Split) -> list[Tensor]:
    """The left part of each photograph for training, and the rest for validation."""
    columns = slice(None, -VALIDATION_COLUMNS) if split == "train" else slice(-VALIDATION_COLUMNS, None)
    return [torch.tensor(photo).permute(2, 0, 1)[..., columns] / 255 for photo in load_sample_images().images]


@cache
def digits(split: Split) -> list[tuple[Tensor, int]]:
    """8 x 8 digits from 0 to 1, each with its value."""
    bunch = load_digits()
    labelled = list(zip(torch.tensor(bunch.images, dtype=torch.float32) / 16, bunch.target.tolist(), strict=True))
    return labelled[:-VALIDATION_DIGITS] if split == "train" else labelled[-VALIDATION_DIGITS:]


@lru_cache(maxsize=2)  # both splits, for the runs of a comparison
def labelled_digits(split: Split, size: int) -> list[tuple[Tensor, int]]:
    """Each digit filling a dim piece of a photograph."""
    rng = random.Random(split)
    return [
        (torch.lerp(0.25 * _background(split, size, rng), torch.ones(()), _resized(digit, size)), value)
        for digit, value in digits(split)
    ]


@lru_cache(maxsize=2)
def scenes(split: Split, count: int, size: int) -> list[Scene]:
    """Pieces of the photographs with one or two digits on each. The same arguments give the same scenes."""
    rng = random.Random(split)
    return [_scene(split, size, rng) for _ in range(count)]


def random_crop(image: Tensor, side: int, rng: random.Random) -> Tensor:
    top, left = (rng.randint(0, extent - side) for extent in image.shape[-2:])
    return image[..., top : top + side, left : left + side]


def _scene(split: Split, size: int, rng: random.Random) -> Scene:
    image = 0.7 * _background(split, size, rng)
    mask = torch.zeros(size, size, dtype=torch.bool)
    boxes = []
    half = size // 2
    for half_start in rng.sample([0, half], k=rng.randint(1, 2)):  # a half each, so that digits never overlap
        side = rng.randint(size * 5 // 16, half)
        top = rng.randint(0, size - side)
        left = half_start + rng.randint(0, half - side)
        ink = torch.zeros(size, size)
        ink[top : top + side, left : left + side] = _resized(rng.choice(digits(split))[0], side)
        colour = torch.tensor([rng.uniform(0.8, 1.0) for _ in range(3)]).view(3, 1, 1)
        image = torch.lerp(image, colour, ink)
        mask |= ink > INK_THRESHOLD
        rows, columns = torch.where(ink > INK_THRESHOLD)
        boxes.append(torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]))
    return Scene(image, torch.stack(boxes).float(), mask)


def _background(split: Split, size: int, rng: random.Random) -> Tensor:
    return _resized(random_crop(rng.choice(photographs(split)), rng.randint(64, VALIDATION_COLUMNS), rng), size)


def _resized(image: Tensor, size: int) -> Tensor:
    planes = interpolate(image.reshape(1, -1, *image.shape[-2:]), size=(size, size), mode="bilinear")
    return planes.reshape(*image.shape[:-2], size, size)
