"""Simulated bad data for a longer run. Each draw depends on the seed and its own number alone."""

import math
import random
from dataclasses import dataclass

import torch

from benchmarks.campaign.models import ARCHITECTURES, CLASSES, Batch
from benchmarks.campaign.plan import PRECISIONS, Setup

KINDS = ("wild input", "wild target", "short burst", "long burst", "heavy tails", "change of scale")
BATCHES = 150
SAMPLES = 16
HELD_OUT_SAMPLES = 512
DEFAULT_SCALE = 2.0**16  # a GradScaler's
_EARLIEST = 40  # by then the run is established
_LATEST = 100  # and after that there is time to recover


@dataclass(frozen=True)
class Hardship:
    """What is wrong with a run's data.

    Attributes:
        field: ``"inputs"`` or ``"targets"``.
        batches: Those that it strikes.
        size: The value that one sample gets; the index of a Pareto tail; or the factor of a change of scale.
    """

    kind: str
    field: str
    batches: range
    size: float


def draw_hardship(seed: int, number: int) -> tuple[Setup, Hardship]:
    rng = random.Random(f"twins {seed} {number}")
    setup = Setup(
        architecture=rng.choice(list(ARCHITECTURES)),
        # An unguarded run has a shield only in its GradScaler, so that precision is the hardest to match.
        precision=rng.choice([*PRECISIONS, "16-mixed", "16-mixed", "16-mixed"]),
        optimizer=rng.choice(["sgd", "sgd", "adam"]),
        batches=BATCHES,
        accumulation=rng.choice([1, 1, 1, 2]),
        loss_scale=DEFAULT_SCALE,
        seed=rng.randrange(2**30),
    )
    return setup, _hardship(KINDS[number % len(KINDS)], rng)


def _hardship(kind: str, rng: random.Random) -> Hardship:
    field = rng.choice(["inputs", "targets"])
    start = rng.randint(_EARLIEST, _LATEST)
    wild = float(round(10 ** rng.uniform(2, 6)))
    if kind in ("wild input", "wild target"):
        field = "inputs" if kind == "wild input" else "targets"
        return Hardship(kind, field, range(start, _LATEST + 1, rng.choice([20, BATCHES])), wild)
    if kind == "heavy tails":
        return Hardship(kind, field, range(BATCHES), rng.choice([1.0, 1.5, 2.0]))
    if kind == "change of scale":
        return Hardship(kind, field, range(start, BATCHES), float(round(10 ** rng.uniform(0.5, 2.5))))
    # The default patience is 10, or 32 in fp16.
    length = rng.randint(2, 9) if kind == "short burst" else rng.randint(11, 40)
    return Hardship(kind, field, range(start, start + length), rng.choice([wild, math.nan]))


def make_data(setup: Setup, hardship: Hardship) -> tuple[list[Batch], Batch]:
    """Return the training batches, and clean held-out samples at the scale with which the run ends.

    The inputs are a noisy linear image of the targets, which each architecture learns to undo.
    """
    generator = torch.Generator().manual_seed(setup.seed)
    shape = ARCHITECTURES[setup.architecture][1]
    mixing = torch.randn(CLASSES, math.prod(shape), generator=generator) / math.sqrt(CLASSES)

    def clean(samples: int) -> Batch:
        targets = torch.randn(samples, CLASSES, generator=generator)
        noise = 0.1 * torch.randn(samples, *shape, generator=generator)
        return {"inputs": (targets @ mixing).view_as(noise) + noise, "targets": targets}

    batches = [clean(SAMPLES) for _ in range(setup.batches)]
    held_out = clean(HELD_OUT_SAMPLES)
    for index in hardship.batches:
        _spoil(batches[index][hardship.field].view(SAMPLES, -1), hardship, generator)
    if hardship.kind == "change of scale":
        held_out[hardship.field] *= hardship.size
    return batches, held_out


def _spoil(values: torch.Tensor, hardship: Hardship, generator: torch.Generator) -> None:
    if hardship.kind == "change of scale":
        values *= hardship.size
    elif hardship.kind == "heavy tails":
        pareto = (1 - torch.rand(len(values), 1, generator=generator)) ** (-1 / hardship.size)
        values += 0.1 * pareto * torch.randn(values.shape, generator=generator)
    else:
        values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = hardship.size
