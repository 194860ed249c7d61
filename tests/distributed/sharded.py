"""A plain loop over a model that FSDP2 shards, for the scenarios that run on two ranks."""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

from amp_recipes import Guard
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from tests.hosts.plain_driver import Unguarded
from tests.toys import regression

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def blocks(*middle, loud=False):
    """``loud``: its first layer overflows fp16 on ordinary inputs."""
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 16), *middle)
    if loud:
        first[0].weight.data.mul_(1.2e5)
    return nn.Sequential(first, nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 15), nn.ReLU()), nn.Linear(15, 2))


def shard(net, mode, units=lambda net: (net[0], net[1]), mesh=None, **settings):
    """``mode`` is a dtype and a way, as in "fp16 autocast" or "bf16 policy"."""
    name, way = mode.split()
    policy = MixedPrecisionPolicy(DTYPES[name], torch.float32) if way == "policy" else MixedPrecisionPolicy()
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*units(net), net):
        fully_shard(unit, mesh=mesh, mp_policy=policy, **settings)
    return net


def whole(net):
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in net.state_dict().items()
    }


def data_of(rank, count=4, **faults):
    return regression(count, seed=rank, **faults)


def train(
    net, mode, batches, *, options=None, accumulate=1, sync=True, rate=lambda step: 1e-2, before=None, after=None
):
    """Returns the guard, or None if ``options`` is None."""
    name, way = mode.split()
    dtype, optimizer = DTYPES[name], torch.optim.Adam(net.parameters(), 1e-2)
    if options is None:
        guard = Unguarded(dtype, torch.amp.GradScaler("cpu", 1024.0, enabled=name == "fp16"))
    else:
        guard = Guard(net, dtype=dtype, **({"init_scale": 1024} if name == "fp16" else {}), **options)
    with guard, fast_half_kernels():  # a Guard brings them only with its autocast

        @guard.protect
        def forward_backward(x, y):
            with guard.autocast() if way == "autocast" else nullcontext():
                loss = F.mse_loss(net(x).float(), y)
            guard.scaler.scale(loss).backward()

        if before:
            before(guard, optimizer)
        for index, batch in enumerate(batches):
            steps = (index + 1) % accumulate == 0
            net.set_requires_gradient_sync(sync or steps)
            forward_backward(*batch)
            if steps:
                optimizer.param_groups[0]["lr"] = rate(index)
                guard.scaler.step(optimizer)
                guard.scaler.update()
                optimizer.zero_grad()
        if after:
            after(guard, optimizer)
    return None if options is None else guard
