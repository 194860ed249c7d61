"""Small real models, a quiet Trainer, and simulated faults, for the guard's tests."""

import tempfile
from collections import defaultdict
from functools import partial

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.data import DataLoader

from amp_recipes import CpuFp16
from tests import simulated

DEVICE = torch.device("sim:0" if simulated.is_loaded() else "cpu")
_SCRATCH = tempfile.TemporaryDirectory()  # for incidents.jsonl


class Toy(L.LightningModule):
    """Trains ``net`` on a fixed list of batches. ``loss(module, batch)`` replaces the mean squared error."""

    def __init__(self, net, batches, *, loss=None, optimizer=None):
        super().__init__()
        self.net = net
        self._batches, self._loss, self._optimizer = (lambda: batches), loss, optimizer

    def loss(self, batch):
        return self._loss(self, batch) if self._loss else F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        return loss

    def train_dataloader(self):
        return loader(self._batches())

    def configure_optimizers(self):
        return self._optimizer(self) if self._optimizer else torch.optim.Adam(self.parameters(), lr=1e-2)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def loader(batches):
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def first_layer(linear):
    """`tests/hosts/qlora.py` replaces it."""
    return linear


def mlp(*middle, seed=0, gain=1.0):
    torch.manual_seed(seed)
    first, last = nn.Linear(4, 16), nn.Linear(16, 2)
    with torch.no_grad():
        first.weight.mul_(gain)
    return nn.Sequential(first_layer(first), *middle, nn.ReLU(), last)


def overflowing_mlp():
    """Its first layer, and no other, overflows fp16 on ordinary inputs."""
    return mlp(nn.LayerNorm(16), gain=1.2e5)


def regression(count=6, *, nan_in=(), seed=1):
    generator = torch.Generator().manual_seed(seed)
    batches = [[x, 0.2 * x[:, :2]] for x in torch.randn(count, 8, 4, generator=generator)]
    for index in nan_in:
        batches[index][0][3, 1] = torch.nan
    return batches


def mixed_precision(scaler=None):
    """The plugin that a user would have for fp16 with CUDA's autocast rules on ``DEVICE``."""
    if simulated.is_loaded():
        return MixedPrecision("16-mixed", DEVICE.type, scaler or torch.amp.GradScaler(DEVICE.type))
    return CpuFp16(scaler=scaler)


def placed(options, precision, scale=65536.0, cpu_plugin=CpuFp16):
    """A Trainer's ``options``, completed for ``DEVICE``. A caller who names an accelerator or strategy gets the CPU."""
    if simulated.is_loaded() and not options.keys() & {"accelerator", "strategy"}:
        return simulated.trainer_options(precision, scale) | options
    if precision == "16-mixed":
        return {"accelerator": "cpu", "plugins": [cpu_plugin(scaler=torch.amp.GradScaler("cpu", scale))], **options}
    return {"accelerator": "cpu", "precision": precision, **options}


def trainer(*callbacks, precision="16-mixed", scale=1024.0, package=L.pytorch, **options):
    """``16-mixed`` is real fp16 here, and starts at a scale that the toys do not overflow."""
    options = placed(options, precision, scale, partial(package.plugins.MixedPrecision, "16-mixed", "cpu"))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0, **quiet}
    defaults["default_root_dir"] = _SCRATCH.name
    return package.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def fit(model, *callbacks, **options):
    L.seed_everything(0, verbose=False)
    fitted = trainer(*callbacks, **options)
    fitted.fit(model)
    return fitted


def trained_dtypes(net):
    return {weight.dtype for weight in net.parameters() if weight.requires_grad}


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def summary(guard):
    return [(incident.step, incident.cause, incident.module, incident.action) for incident in guard.incidents]


def timeless(state):
    """A guard's state, less what two equal runs do not share. None stays None."""
    return state and {**state, "incidents": [{**each, "time": None, "run": None} for each in state["incidents"]]}


class Logged(L.Callback):
    """Every value that reaches the callback metrics, by name."""

    def __init__(self):
        self.values = defaultdict(list)

    def on_train_batch_end(self, trainer, *_):
        for name, value in trainer.callback_metrics.items():
            self.values[name].append(float(value))

    def on_train_end(self, trainer, _):
        self.on_train_batch_end(trainer)


class Glitch(TorchDispatchMode):
    """A simulated transient fault: the ``call``-th run of ``op`` writes ``value`` over one element of its result."""

    def __init__(self, op, *calls, value=torch.nan):
        super().__init__()
        self.op, self.calls, self.value, self.seen = op, calls, value, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__.rstrip("_") == self.op:
            if self.seen in self.calls:
                result[(0,) * result.dim()] = self.value
            self.seen += 1
        return result


def is_traced():
    return any(type(mode).__name__ == "Tracer" for mode in _get_current_dispatch_mode_stack())


def short_of_memory(when):
    """A layer with a simulated lack of memory while ``when()`` holds."""

    def layer(x):
        if when():
            raise torch.OutOfMemoryError("Out of memory (simulated).")
        return x

    return Apply(layer)
