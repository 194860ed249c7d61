"""One fine-tuning run of a copy of a model, in one precision, with or without the guard."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import MixedPrecision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from amp_recipes import AmpGuard, CpuFp16
from amp_recipes.incident import Incident
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from benchmarks.zoo.models import Batch, Task

LEARNING_RATE = 1e-5

# The Trainer's arguments for each mode, on a device.
MODES: dict[str, Callable[[str], dict[str, Any]]] = {
    "autocast": lambda device: {"plugins": [CpuFp16()]} if device == "cpu" else {"precision": "16-mixed"},
    "half": lambda device: {},  # the model and the batches are halved by hand
    "16-true": lambda device: {"precision": "16-true"},
    "torch-autocast": lambda device: {"plugins": [MixedPrecision("16-mixed", device)]},
}


@dataclass
class Result:
    """What a run showed.

    Attributes:
        losses: One for each step that ended. A run ends at the first that is not finite.
        updates: How often the optimizer stepped. A GradScaler leaves out the steps whose gradients are not finite.
        error: The exception that ended the run, as text.
    """

    losses: list[float] = field(default_factory=list)
    updates: int = 0
    error: str | None = None
    incidents: Sequence[Incident] = ()
    pins: Mapping[str, str] = field(default_factory=dict)
    fp32_share: float = 0.0

    def distance(self, reference: "Result") -> float:
        """The largest relative difference of a step's loss from the reference's; inf if one is missing or NaN."""
        if self.error or len(self.losses) != len(reference.losses) or not all(map(math.isfinite, self.losses)):
            return math.inf
        return max(abs(ours - theirs) / abs(theirs) for ours, theirs in zip(self.losses, reference.losses, strict=True))


class FineTuning(LightningModule):
    def __init__(self, task: Task, result: Result) -> None:
        super().__init__()
        self.model, self._loss, self._result = copy.deepcopy(task.model), task.loss, result

    def training_step(self, batch: Batch) -> Tensor:
        return self._loss(self.model, batch)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self._result.losses.append(float(outputs["loss"]))
        self.trainer.should_stop = not math.isfinite(self._result.losses[-1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], LEARNING_RATE)
        optimizer.register_step_post_hook(self._count_update)
        return optimizer

    def _count_update(self, *_: Any) -> None:
        self._result.updates += 1


def fine_tune(task: Task, steps: int, mode: str | None = None, *, guarded: bool = False, device: str = "cpu") -> Result:
    """Train on the task's batches in turn. Without a ``mode`` the run is fp32's."""
    result = Result()
    module, batches = FineTuning(task, result), [task.batches[step % len(task.batches)] for step in range(steps)]
    if mode == "half":
        module.half()
        batches = apply_to_collection(batches, Tensor, lambda t: t.half() if t.is_floating_point() else t)
    guard = AmpGuard()
    trainer = Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        callbacks=[guard] if guarded else [],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **(MODES[mode](device) if mode else {}),
    )
    try:
        with fast_half_kernels() if mode else nullcontext():
            trainer.fit(module, iter(batches))
    except (RuntimeError, ValueError) as error:
        if mode is None:
            raise
        result.error = f"{type(error).__name__}: {error}"
    result.incidents, result.pins, result.fp32_share = guard.incidents, guard.fp32_modules, guard.status.fp32_share
    return result
