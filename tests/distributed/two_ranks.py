"""What the DDP tests run on each rank, and the models that communicate."""

from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from amp_recipes import NumericsError
from tests.integrations.lightning.models import (
    CountUpdates,
    Net,
    assert_same,
    loader,
    make_batches,
    make_trainer,
    state_of,
)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        dist.all_reduce(total := values.clone())
        return total

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(total := gradient.clone())
        return total


class SyncedNorm(nn.Module):
    """A CPU stand-in for SyncBatchNorm: a collective in forward, another in backward, and a running mean."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))

    def forward(self, hidden):
        if not self.training:
            return hidden - self.running_mean.to(hidden.dtype)
        mean = _SumOverRanks.apply(hidden.float().mean(0)) / dist.get_world_size()
        self.running_mean.lerp_(mean.detach().to(self.running_mean.dtype), 0.1)
        return hidden - mean.to(hidden.dtype)


class Gathers(Net):
    """As a contrastive loss does."""

    def features(self, batch):
        hidden = super().features(batch)
        return hidden + self.all_gather(hidden, sync_grads=self.training).mean(0) / 4


class Logs(Net):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric(nan_strategy="disable")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("synced", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=8)
        self.log("batches", 1.0, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="sum")
        self.mean(loss.detach())
        self.log("mean", self.mean, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=8)

    test_step = validation_step


class Branches(Net):
    """One layer is never used, and another on some batches of rank zero alone."""

    def __init__(self):
        super().__init__()
        self.never, self.sometimes = nn.Linear(2, 2), nn.Linear(2, 2)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if self.global_rank == 0 and batch_idx % 3 == 0:
            loss = loss + self.sometimes(torch.ones(2)).float().square().mean() / 8 * batch["weight"]
        return loss


class AfterEachBatch(L.Callback):
    def __init__(self, guard):
        self.guard, self.seen = guard, []

    def on_train_batch_end(self, trainer, pl_module, *_):
        averaged = not trainer.fit_loop._should_accumulate()  # until then a rank may have pins of its own
        weights = [weight.detach().clone() for weight in pl_module.parameters() if averaged]
        self.seen.append((weights, self.guard and (averaged and self.guard.fp32_modules, self.guard.status.loss_scale)))


@dataclass
class Result:
    state: dict
    after_each_batch: list
    updates: list
    logged: dict
    error: Any = None
    incidents: list = field(default_factory=list)
    status: Any = None

    @property
    def story(self):
        return [(incident.rank, incident.step, incident.cause, incident.action) for incident in self.incidents]


def ddp_trainer(*callbacks, ddp=None, **options):
    return make_trainer(
        *callbacks, strategy=DDPStrategy(**ddp or {}), devices=2, use_distributed_sampler=False, **options
    )


def train(
    rank, make_guard=None, faults=None, *, model=Net, extra=(), count=6, validation=None, ckpt_path=None, **options
):
    """`faults` maps a rank to its batches' faults; `validation` has each rank's batches."""
    guard, module = make_guard and make_guard(), model()
    watch, counter, error = AfterEachBatch(guard), CountUpdates(), None
    trainer = ddp_trainer(*filter(None, [guard]), watch, counter, *extra, **options)
    batches = make_batches((faults or {}).get(rank), count=count, seed=rank)
    try:
        trainer.fit(module, loader(batches), validation and loader(validation[rank]), ckpt_path=ckpt_path)
    except NumericsError as stop:
        error = stop
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    found = (guard.incidents, guard.status) if guard else ()
    return Result(state_of(module), watch.seen, counter.updates, logged, error, *found)


def agreed(results):
    """Rank zero's result, once it is sure that the ranks ended each batch with the same weights, pins and scale."""
    first, second = results
    for (weights, rest), (other_weights, other_rest) in zip(
        first.after_each_batch, second.after_each_batch, strict=True
    ):
        assert_same(weights, other_weights)
        assert rest == other_rest
    assert (first.incidents, first.status, first.updates) == (second.incidents, second.status, second.updates)
    return first
