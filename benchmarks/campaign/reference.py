"""Unguarded Lightning, doing by hand what the guard should have done."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_recipes import keep_in_fp32
from benchmarks.campaign.models import Batch, Task
from benchmarks.campaign.plan import PRECISIONS, Job
from benchmarks.campaign.sharding import gradients_of


class _Fp32LayerNorm(nn.LayerNorm):
    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values.float()).to(values.dtype)


class ReferenceTask(Task):
    """Unguarded Lightning has no master weights, but autocast over fp32 weights is the same arithmetic.

    So the reference for a "true" half precision is the mixed one, with the batch in half precision and the layer
    norms in fp32. On two ranks it also rounds the gradients as DDP does those of half-precision weights.
    """

    def __init__(self, job: Job) -> None:
        super().__init__(job.setup)
        self._job = job
        for module in self.modules() if job.setup.half_weights else ():
            if isinstance(module, nn.LayerNorm):
                module.__class__ = _Fp32LayerNorm
        norms = [module for module in self.modules() if isinstance(module, nn.LayerNorm | nn.BatchNorm2d)]
        self._held_in_fp32: set[Tensor] = {weight for norm in norms for weight in norm.parameters()}
        self._averaged_in_fp32: set[Tensor] = set()
        self._averages_in_half = self._averages_again = False
        for weight in self.parameters():
            weight.register_post_accumulate_grad_hook(partial(self._round_gradient, ranks=job.setup.ranks))

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        dtype = PRECISIONS[self._job.setup.precision] if self._job.setup.half_weights else torch.float32
        return {name: field.to(dtype) if field.is_floating_point() else field for name, field in batch.items()}

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        fault = self._job.fault
        finds_it = fault is not None and self.global_rank == fault.rank
        pin_from = self._job.pin_from if finds_it else self._job.others_pin_from
        if fault is not None and batch_idx == pin_from:
            keep_in_fp32(self, {fault.module: "own"})
            self._held_in_fp32.update(self._pinned_weights(fault.module))
        if fault is not None and batch_idx + 1 == pin_from != self._job.pin_from:
            self._averaged_in_fp32 = self._pinned_weights(fault.module)  # the other rank has pinned them already
        if self._job.scales and batch_idx < len(scales := self._job.scales[self.global_rank]):
            self._set_scale(scales[batch_idx])
        setup = self._job.setup
        ends_window = batch_idx == setup.window_of(batch_idx)[-1]
        self._averages_in_half = setup.half_weights and setup.ranks > 1 and ends_window
        self._averages_again = batch_idx in self._job.averaged

    def on_before_backward(self, loss: Tensor) -> None:
        for weight in self.parameters():
            self._round_gradient(weight)

    def on_after_backward(self) -> None:
        self._held_in_fp32 |= self._averaged_in_fp32
        for weight in self.parameters():
            self._round_gradient(weight)
            if self._averages_again and weight.grad is not None:
                self._round_gradient(weight, ranks=self._job.setup.ranks)
                dist.all_reduce(weight.grad.div_(self._job.setup.ranks))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        setup, dropped = self._job.setup, self._job.dropped
        if setup.layout and batch_idx in dropped:  # FSDP reduces what the other micro-batches left only in a real pass
            nothing = self.net.eval()(batch["inputs"]).sum() * 0
            self.net.train()
            return nothing
        if not self._is_struck(batch_idx, dropped):
            # With the cache, a weight that is used twice sums its gradients in half precision, as a half weight does.
            cached = (
                torch.autocast("cpu", PRECISIONS[setup.precision], cache_enabled=True) if setup.half_weights else None
            )
            with cached or nullcontext():
                return super().training_step(batch, batch_idx)
        if setup.ranks == 1 and set(setup.window_of(batch_idx)) <= set(dropped):
            return None
        # Returning None would cost the other micro-batches and ranks their update.
        return torch.stack([weight.flatten()[:0].sum() for weight in self.parameters()]).sum()

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        if self._job.setup.layout and set(self._job.setup.window_of(batch_idx)) <= set(self._job.dropped):
            optimizer_closure()
        else:
            super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)

    def log_loss(self, loss: Tensor, batch_idx: int) -> None:
        if not self._is_struck(batch_idx, self._job.unlogged):
            super().log_loss(loss, batch_idx)

    def _pinned_weights(self, path: str) -> set[Tensor]:
        pinned = self.get_submodule(path)
        return set(pinned.parameters(recurse=isinstance(pinned, nn.MultiheadAttention)))

    def _round_gradient(self, weight: Tensor, ranks: int = 1) -> None:
        ranks = 1 if weight in self._averaged_in_fp32 else ranks
        if self._averages_in_half and weight.grad is not None and weight not in self._held_in_fp32:
            weight.grad.copy_((weight.grad.to(PRECISIONS[self._job.setup.precision]) / ranks).float() * ranks)

    def _set_scale(self, scale: float) -> None:
        plugin: Any = self.trainer.precision_plugin
        for gradient in gradients_of(self):
            gradient *= scale / plugin.scaler.get_scale()
        plugin.scaler.load_state_dict({**plugin.scaler.state_dict(), "scale": scale})

    def _is_struck(self, batch_idx: int, batches: tuple[int, ...]) -> bool:
        return self._job.fault is not None and self.global_rank == self._job.fault.rank and batch_idx in batches
