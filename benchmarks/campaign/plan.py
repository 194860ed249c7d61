"""What a run is made of, as plain data that can be sent to a worker."""

from dataclasses import dataclass
from typing import Literal

import torch

Phase = Literal["forward", "backward", "update"]

SAFE_SCALE = 512.0  # no healthy step overflows at it, so stock Lightning skips none
HIGH_SCALE = 2.0**20  # most first steps do
PRECISIONS = {
    "32-true": torch.float32,
    "16-mixed": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
}


@dataclass(frozen=True)
class Setup:
    """A healthy run. With ``missing_targets``, NaN marks the missing values of one field, and the loss masks them."""

    architecture: str
    precision: str
    optimizer: str = "sgd"
    batches: int = 4
    accumulation: int = 1
    ranks: int = 1
    missing_targets: bool = False
    loss_scale: float = SAFE_SCALE
    seed: int = 0

    @property
    def half_weights(self) -> bool:
        return self.precision in ("16-true", "bf16-true")


@dataclass(frozen=True)
class Fault:
    """One simulated fault.

    Attributes:
        cause: What the guard should call it.
        module: Where it is put.
        form: An op, a hazard, a field of the batch or the name of a tensor, depending on the cause.
        batches: The batches that it strikes, on ``rank``.
        value: ``"nan"`` or ``"inf"``, where the fault writes one.
        dtype: That of the op's result. The op is sound in other dtypes.
        call: Which of the module's calls of the op a transient fault strikes.
        kept: Whether autograd keeps that call's result for the backward pass.
        spot: Picks the value that is struck.
    """

    cause: str
    phase: Phase
    module: str
    form: str
    batches: tuple[int, ...]
    rank: int = 0
    value: str = "nan"
    dtype: torch.dtype = torch.float32
    call: int = 0
    kept: bool = False
    spot: int = 0


@dataclass(frozen=True)
class Job:
    """One call of ``Trainer.fit``. The last six fields do by hand, in a reference, what the guard should do.

    Attributes:
        pin_from: The batch from which the fault's module is in fp32.
        dropped: The batches that the fault's rank leaves out.
        unlogged: Those of which it does not log the loss.
        end_before: The batch before which the run ends.
        scales: The loss scale of each batch.
        averaged: The batches after which the ranks average their gradients, whether or not an update follows.
    """

    setup: Setup
    fault: Fault | None = None
    guarded: bool = False
    strikes: bool = False
    pin_from: int | None = None
    dropped: tuple[int, ...] = ()
    unlogged: tuple[int, ...] = ()
    end_before: int | None = None
    scales: tuple[float, ...] = ()
    averaged: tuple[int, ...] = ()
