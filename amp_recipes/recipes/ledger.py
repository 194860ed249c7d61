"""Keeps the score of a run by watching it from outside, the same with a guard as without."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.numerics.nested import tensors_in


class Ledger(Callback):
    """Counts the steps that were lost, and notes what was not finite.

    A step is lost if no optimizer ran in it, or if it left a weight non-finite.
    """

    def __init__(self) -> None:
        self.began = False
        self.steps = 0
        self.lost_steps = 0
        self.first_bad_loss: int | None = None  # the step
        self.eval_batches = 0  # of the latest evaluation, on all ranks
        self.bad_eval_batches = 0
        self._last_loss_finite = True
        self._stepped = False
        self._step = 0

    def non_finite(self, model: LightningModule) -> list[str]:
        """What is not finite as the run ends."""
        found = []
        if not self._last_loss_finite:
            found.append("the last training loss")
        weights = [not _finite([weight]) for weight in model.parameters()]
        buffers = [bool(buffer.isnan().any()) for buffer in model.buffers()]  # an infinite one is often a mask
        for kind, corrupt in (("weight tensors", weights), ("buffers", buffers)):
            if any(corrupt):
                found.append(f"{sum(corrupt)} of {len(corrupt)} {kind}")
        if self.bad_eval_batches:
            found.append(f"the outputs of {self.bad_eval_batches} of {self.eval_batches} validation batches")
        return found

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self._after_optimizer_step)

    def _after_optimizer_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        self._stepped |= not getattr(optimizer, "found_inf", False)  # a scaler calls a fused optimizer to skip

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.began = True
        self._step = trainer.global_step

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._last_loss_finite = _finite(tensors_in(loss))
        if not self._last_loss_finite and self.first_bad_loss is None:
            self.first_bad_loss = self._step
        done = batch_idx + 1
        if done % trainer.accumulate_grad_batches == 0 or done == trainer.num_training_batches:
            self.steps += 1
            self.lost_steps += not (self._stepped and _finite(pl_module.parameters()))
            self._stepped = False

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.began = True
        self.eval_batches = 0
        self.bad_eval_batches = 0

    @override
    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        self.eval_batches += 1
        self.bad_eval_batches += not _finite(tensors_in(outputs))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = torch.tensor([self.eval_batches, self.bad_eval_batches], device=pl_module.device)
        self.eval_batches, self.bad_eval_batches = trainer.strategy.reduce(counts, reduce_op="sum").tolist()


def _finite(tensors: Iterable[Tensor]) -> bool:
    extremes = [torch.stack(each.detach().aminmax()) for each in tensors if each.is_floating_point() and each.numel()]
    return not extremes or bool(torch.cat(extremes).isfinite().all())  # one read from the device
