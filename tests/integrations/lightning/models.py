"""A small model whose batches say how they fail, and a quiet Trainer for it."""

import math
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from amp_recipes import AmpGuard, Fp32Fallback, LossScaling, MasterWeights, NonFiniteCheck, keep_in_fp32
from tests.toys import DEVICE, placed

GUARDS = [AmpGuard, Fp32Fallback, NonFiniteCheck, LossScaling, MasterWeights]
PIN = {"wide": "all"}
each_guard = pytest.mark.parametrize("make_guard", GUARDS)
each_pinning_guard = pytest.mark.parametrize("make_guard", [AmpGuard, Fp32Fallback])


def make_batch(seed, fault=None):
    """Faults: "nan" (data), "overflow" and "raises" (precision), "root" (math, in backward), "bug" (a KeyError),
    "glitch" (a simulated transient fault) and "muted" (a healthy batch whose loss is multiplied by zero)."""
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
    batch = {
        "x": x,
        "y": x[:, :2] - x[:, 2:],
        "gain": torch.tensor(2**20 if fault in ("overflow", "raises") else 1),
        "offset": torch.tensor(0 if fault == "root" else 1),
        "weight": torch.tensor(0 if fault == "muted" else 1),
    }
    if fault == "nan":
        x[3, 1] = math.nan
    if fault in ("raises", "bug", "glitch"):
        batch[fault] = seed
    return batch


def make_batches(faults=None, *, count=5, seed=0, without=()):
    return [make_batch(100 * seed + i, (faults or {}).get(i)) for i in range(count) if i not in without]


def as_is(batch):
    return batch


def loader(batches):
    """With a generator of its own, so that starting an epoch leaves the global one alone."""
    return DataLoader(batches, batch_size=None, collate_fn=as_is, generator=torch.Generator())


class Wide(nn.Module):
    """The gain cancels out, but not before it has overflowed fp16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, hidden, gain, check=False):
        wide = F.linear(hidden * gain, self.weight)
        if check and not wide.isfinite().all():
            raise ValueError("The features are not finite.")
        return wide / gain


class Glitches:
    """Simulated transient faults, each of which strikes once. They are outside the model, as a device's are."""

    struck = frozenset()

    @classmethod
    def strike(cls, hidden, name):
        if name in cls.struck:
            return hidden
        cls.struck |= {name}
        return hidden * math.nan


class Net(L.LightningModule):
    def __init__(self, *, dropout=0.0, norm=nn.Identity, optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        Glitches.struck = frozenset()
        self.body = nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Dropout(dropout))
        self.wide = Wide()
        self.head = nn.Linear(8, 2)
        self.make_optimizer = optimizer or partial(torch.optim.SGD, lr=0.05, momentum=0.9)

    def on_device(self, batch):
        """Lightning leaves it to the model to move a batch that the step fetches, or one of an unknown type."""
        return move_data_to_device(batch, self.device)

    def features(self, batch):
        return self.wide(self.body(batch["x"]), batch["gain"], "raises" in batch)

    def forward(self, batch):
        if "bug" in batch:
            raise KeyError("a bug")
        hidden = self.features(batch)
        return self.head(Glitches.strike(hidden, batch["glitch"]) if "glitch" in batch else hidden)

    def loss(self, batch):
        output = self(batch).float()
        root = (output.sum() * 0 + batch["offset"]).sqrt()
        return (F.mse_loss(output, batch["y"].float()) + root - 1) * batch["weight"] / 8

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("loss", self.loss(batch), batch_size=8)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return self.make_optimizer([p for p in self.parameters() if p.requires_grad])


class TwoOptimizers(Net):
    """Manual optimization in the manner of a GAN: the head trains on `batch`, the rest on `batch["second"]`, if any."""

    def __init__(self, *, toggle=False, clip=None, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.toggle, self.clip = toggle, clip

    def training_step(self, batch, batch_idx):
        for optimizer, part in zip(self.optimizers(), (batch, batch.get("second", batch)), strict=True):
            if self.toggle:
                self.toggle_optimizer(optimizer)
            loss = self.loss(part)
            optimizer.zero_grad()
            self.manual_backward(loss)
            if self.clip:
                self.clip_gradients(optimizer, gradient_clip_val=self.clip, gradient_clip_algorithm="norm")
            optimizer.step()
            if self.toggle:
                self.untoggle_optimizer(optimizer)
        return loss

    def configure_optimizers(self):
        rest = [*self.body.parameters(), *self.wide.parameters()]
        return [self.make_optimizer(self.head.parameters()), self.make_optimizer(rest)]


class ByHand(Net):
    """Accumulates some batches and steps its own scheduler."""

    def __init__(self, every=2):
        super().__init__()
        self.automatic_optimization = False
        self.every = every

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if (batch_idx + 1) % self.every == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Checkpointed(Net):
    def __init__(self, reentrant, **options):
        super().__init__(**options)
        self.reentrant = reentrant

    def features(self, batch):
        def block(hidden):
            return self.wide(self.body[3](self.body[2](self.body[1](hidden))), batch["gain"])

        hidden = self.body[0](batch["x"])
        return block(hidden) if self.reentrant is None else checkpoint(block, hidden, use_reentrant=self.reentrant)


class Embeds(Net):
    def __init__(self, optimizer=None):
        super().__init__(optimizer=optimizer or partial(torch.optim.SGD, lr=0.05))
        self.table = nn.Embedding(20, 8, sparse=True)

    def features(self, batch):
        return super().features(batch) + self.table((batch["x"][:, 0] > 0).long() + torch.arange(8)) / 2


class PinAt(L.Callback):
    """What a user without the guard would do by hand, from one batch on."""

    def __init__(self, batch_idx):
        self.batch_idx = batch_idx

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == self.batch_idx:
            keep_in_fp32(pl_module, PIN)
            # In a manual step the backward pass would run under autocast, and be narrowed again.
            pl_module.backward = torch.autocast(DEVICE.type, enabled=False)(pl_module.backward)


class CountUpdates(L.Callback):
    """`updates` has, for each batch, how often each optimizer stepped."""

    def on_fit_start(self, trainer, pl_module):
        self.updates = []
        for index, optimizer in enumerate(trainer.optimizers):
            optimizer.register_step_post_hook(partial(self._count, index))

    def on_train_batch_start(self, trainer, *_):
        self.updates.append([0] * len(trainer.optimizers))

    def _count(self, index, *_):
        self.updates[-1][index] += 1


def make_trainer(*callbacks, precision="16-mixed", **options):
    """ "16-mixed" is real fp16, with a loss scale at which the healthy batches fit."""
    options = placed(options, precision, 1024.0)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    short = {"max_epochs": 1, "num_sanity_val_steps": 0}
    return L.Trainer(callbacks=list(callbacks), **{**quiet, **short, **options})


def fit(model, batches, *callbacks, validation=None, ckpt_path=None, **options):
    """Train, and return the model's state."""
    validation = None if validation is None else loader(validation)
    make_trainer(*callbacks, **options).fit(model, loader(batches), validation, ckpt_path=ckpt_path)
    return state_of(model)


def state_of(model):
    return {name.replace("_orig_mod.", ""): value.clone() for name, value in model.state_dict().items()}


def story(guard):
    return [(incident.step, incident.cause, incident.action) for incident in guard.incidents]


def assert_same(actual, expected):
    """Bit for bit. NaN equals nothing."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
