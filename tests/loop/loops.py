"""The pieces of a plain loop, on ``DEVICE``."""

import pytest
import torch
from torch.nn import functional as F

from amp_recipes import Guard
from tests import toys
from tests.hosts.plain_driver import Unguarded
from tests.toys import DEVICE

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32

# Any warning that a test does not expect is a false alarm.
no_false_alarm = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:An output with one or more elements was resized",  # by the simulated device
)


def mlp(*middle, seed=0):
    return toys.mlp(*middle, seed=seed).to(DEVICE)


def overflowing_mlp():
    return toys.overflowing_mlp().to(DEVICE)


def batches(count=4, *, nan_in=(), without=(), dtype=FP32):
    every = enumerate(toys.regression(count, nan_in=nan_in))
    return [[tensor.to(DEVICE, dtype) for tensor in batch] for index, batch in every if index not in without]


def guarded(model, dtype=FP16, scale=1024.0, **options):
    return Guard(model, dtype=dtype, **({"init_scale": scale} if dtype == FP16 else {}), **options)


def unguarded(model, dtype=FP16, scale=1024.0):
    return Unguarded(dtype, torch.amp.GradScaler(DEVICE.type, scale, enabled=dtype == FP16))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=1e-2)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9, weight_decay=0.1)


def passes(guard, model):
    """The usual function, not yet protected."""

    def forward_backward(x, y):
        with guard.autocast():
            loss = F.mse_loss(model(x), y)
        guard.scaler.scale(loss).backward()
        return loss

    return forward_backward


def train(guard, model, data, optimizer=None, function=None):
    """The usual loop. Returns what the function returned for each batch."""
    optimizer, protected = optimizer or sgd(model), guard.protect(function or passes(guard, model))
    results = []
    torch.manual_seed(0)
    for batch in data:
        optimizer.zero_grad()
        results.append(protected(*batch))
        guard.scaler.step(optimizer)
        guard.scaler.update()
    return results


def trained(model, data, make_guard=guarded, dtype=FP16, **options):
    with make_guard(model, dtype, **options) as guard:
        train(guard, model, data)
    return model
