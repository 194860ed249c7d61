"""Four tiny architectures, the LightningModule around them, and their data."""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from benchmarks.campaign.plan import Setup
from benchmarks.campaign.sharding import shard

SAMPLES, CLASSES, WIDTH, LENGTH = 6, 3, 8, 4
Batch = dict[str, Tensor]


def perceptron() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(WIDTH, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh()),
        nn.Linear(16, CLASSES),
    )


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.relu(self.norm(self.conv(maps)))


def convolutional() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), Residual(), nn.MaxPool2d(2), nn.Flatten()),
        nn.Linear(16, CLASSES),
    )


class Transformer(nn.Module):
    """Its causal mask holds -inf by design. Its modules are not declared in the order in which they run."""

    positions: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True)
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("positions", torch.randint(-4, 5, (LENGTH, WIDTH)) / 8)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        mask = torch.full((LENGTH, LENGTH), -math.inf, dtype=hidden.dtype).triu(1)
        return self.head(self.layer(hidden + self.positions.to(hidden.dtype), mask).mean(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.gru = nn.Linear(WIDTH, WIDTH), nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.dropout(self.gru(self.embed(tokens))[0][:, -1]))


# The network, the shape of a sample, and the module that reads it.
ARCHITECTURES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], str]] = {
    "perceptron": (perceptron, (WIDTH,), "net.0"),
    "convolutional": (convolutional, (2, 4, 4), "net.0"),
    "transformer": (Transformer, (LENGTH, WIDTH), "net.embed"),
    "recurrent": (Recurrent, (2, WIDTH), "net.embed"),
}


class Task(LightningModule):
    """Classification, and a regression on the samples whose target is known. It has a metric, a log and a counter."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        torch.manual_seed(setup.seed)
        self.net = ARCHITECTURES[setup.architecture][0]()
        self.error = MeanSquaredError()
        self.samples_seen = 0
        self._setup = setup

    def configure_model(self) -> None:
        if self._setup.layout:
            shard(self.net, self._setup)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._setup.layout == "unreduced":
            root: Any = self.net
            root.set_requires_gradient_sync(batch_idx == self._setup.window_of(batch_idx)[-1])

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        logits = self.net(batch["inputs"])
        loss = (F.cross_entropy(logits, batch["labels"], reduction="none") * batch["weights"]).mean()
        # The usual mistake with `where`: a non-finite target of an unknown sample reaches the gradient alone.
        loss = loss + torch.where(batch["known"], (logits[:, 0] - batch["targets"]) ** 2, 0).mean()
        present = ~batch["sparse_targets"].isnan()
        return loss + F.mse_loss(logits[present, 1], batch["sparse_targets"][present]), logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        loss, logits = self(batch)
        self.samples_seen += len(logits)
        self.error.update(logits.detach().float(), F.one_hot(batch["labels"], CLASSES).float())
        self.log_loss(loss, batch_idx)
        return loss

    def log_loss(self, loss: Tensor, batch_idx: int) -> None:
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=SAMPLES)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self._setup, self)


def make_optimizer(setup: Setup, model: nn.Module) -> torch.optim.Optimizer:
    if setup.optimizer == "adam":
        return torch.optim.AdamW(model.parameters(), lr=0.01)
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)


def make_batch(setup: Setup, generator: torch.Generator) -> Batch:
    def normal(*shape: int) -> Tensor:
        return torch.randn(SAMPLES, *shape, generator=generator)

    known = torch.arange(SAMPLES) % 2 == 0
    return {
        "inputs": normal(*ARCHITECTURES[setup.architecture][1]),
        "labels": torch.randint(CLASSES, (SAMPLES,), generator=generator),
        "weights": normal().sigmoid() + 0.5,
        "targets": normal(),
        "known": known,
        "sparse_targets": normal().masked_fill(known & setup.missing_targets, math.nan),
    }


def make_batches(setup: Setup, rank: int) -> DataLoader[Batch]:
    generator = torch.Generator().manual_seed(2 * setup.seed + rank)
    batches: Any = [make_batch(setup, generator) for _ in range(setup.batches)]
    return DataLoader(batches, batch_size=None)
