"""What a run is made of, as plain data that can be sent to a worker."""

from dataclasses import dataclass
from typing import Literal

import torch

Phase = Literal["forward", "backward", "update"]

SAFE_SCALE = 512.0  # no healthy step overflows at it, so unguarded Lightning skips none
HIGH_SCALE = 2.0**20  # most first steps do
PRECISIONS = {
    "32-true": torch.float32,
    "16-mixed": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "16-true": torch.float16,
    "bf16-true": torch.bfloat16,
}
# A policy gathers the weights in half precision: in fp16 with autocast and a scaler, and in bf16 with neither.
SHARDED_PRECISIONS = {name.replace("true", "policy") if "16" in name else name: d for name, d in PRECISIONS.items()}
# Under FSDP2: the weights stay `gathered` between the passes; the gradients stay `unreduced` until the last
# micro-batch; or two replicas are each sharded over half of the ranks, which takes four.
LAYOUTS = ("plain", "gathered", "unreduced", "hybrid")


@dataclass(frozen=True)
class Setup:
    """A healthy run.

    Attributes:
        missing_targets: NaN marks the missing values of one field, and the loss masks them.
        layout: How FSDP2 shards it; None if it does not.
        zero: The stage of DeepSpeed's ZeRO; None without it.
    """

    architecture: str
    precision: str
    optimizer: str = "sgd"
    batches: int = 4
    accumulation: int = 1
    ranks: int = 1
    missing_targets: bool = False
    loss_scale: float = SAFE_SCALE
    seed: int = 0
    layout: str | None = None
    zero: int | None = None

    @property
    def dtype(self) -> torch.dtype:
        return (SHARDED_PRECISIONS if self.layout else PRECISIONS)[self.precision]

    @property
    def has_policy(self) -> bool:
        return self.precision.endswith("policy")

    @property
    def half_weights(self) -> bool:
        return self.precision in ("16-true", "bf16-true")

    def window_of(self, batch: int) -> list[int]:
        """The micro-batches of the update that ``batch`` belongs to."""
        return [other for other in range(self.batches) if other // self.accumulation == batch // self.accumulation]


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
    """One call of ``Trainer.fit``. The last seven fields do by hand, in a reference, what the guard should do.

    Attributes:
        pin_from: The batch from which the fault's module is in fp32.
        others_pin_from: Likewise on the other ranks, which may hear of the pin later.
        dropped: The batches that the fault's rank leaves out; under FSDP2, every rank.
        unlogged: Those of which it does not log the loss.
        end_before: The batch before which the run ends.
        scales: By rank, the loss scale of each batch.
        averaged: The batches after which the ranks average their gradients, whether or not an update follows.
    """

    setup: Setup
    fault: Fault | None = None
    guarded: bool = False
    strikes: bool = False
    pin_from: int | None = None
    others_pin_from: int | None = None
    dropped: tuple[int, ...] = ()
    unlogged: tuple[int, ...] = ()
    end_before: int | None = None
    scales: tuple[tuple[float, ...], ...] = ()
    averaged: tuple[int, ...] = ()
