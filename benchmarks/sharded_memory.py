"""The guard's own memory on a rank under FSDP2, at 1, 2 and 4 gloo ranks.

    python -m benchmarks.sharded_memory

It adds up the live tensors after every op, and takes the peak of the rank that needs the most. All are in a CPU's
memory: "host" is what would stay there beside an accelerator. The audit's own ops are hidden from this count.
"""

import weakref
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from amp_recipes import Guard
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.numerics.finite import is_dense
from amp_recipes.numerics.sharding import units_of
from amp_recipes.torch_hooks import private_fsdp
from benchmarks.campaign.workers import Workers
from benchmarks.harness import announce, print_row

WIDTH, LAYERS, UPDATES = 256, 16, 3


class Run(NamedTuple):
    """``fault`` is simulated, in the last batch, on rank zero."""

    accumulate: int = 1
    on_divergence: str = "warn"
    fault: str | None = None


class Peaks(NamedTuple):
    device: int
    host: int
    gathered: float  # as a share of the model


RUNS = {
    "healthy": Run(),
    "accumulating": Run(accumulate=2),
    "accumulating, `roll_back`": Run(accumulate=2, on_divergence="roll_back"),
    "an overflow is pinned": Run(fault="precision"),
    "0 / 0, tried with the whole model in fp32": Run(fault="math"),
}


class Count(TorchDispatchMode):
    """FSDP frees a weight by resizing its storage, so each size is read anew."""

    def __init__(self, model):
        super().__init__()
        self.peaks, self._units = Peaks(0, 0, 0.0), units_of(model)
        self._size = sum(weight.numel() for weight in model.parameters())
        self._device, self._host = weakref.WeakSet(), weakref.WeakSet()
        self._device.update(weight.to_local().untyped_storage() for weight in model.parameters())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on the shards
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and is_dense(tensor) and tensor.untyped_storage() not in self._host:
                # A restore point is one block of bytes.
                (self._host if tensor.dtype == torch.uint8 else self._device).add(tensor.untyped_storage())
        weights = (weight for _, weight in private_fsdp.gathered_weights(self._units) if weight is not None)
        gathered = sum(weight.numel() for weight in weights if weight.untyped_storage().nbytes()) / self._size
        live = (sum(storage.nbytes() for storage in held) for held in (self._device, self._host))
        self.peaks = Peaks(*map(max, self.peaks, (*live, gathered)))
        return result


class Hazard(nn.Module):
    fault = None

    def forward(self, x):
        if self.fault == "precision":
            return x * 2.0**12 * 2.0**12 / 2.0**24
        return x * 0 / (x * 0) if self.fault == "math" else x


def measure(run, guarded, layers, rank):
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.FileStore("alone", 1), rank=0, world_size=1)
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)), hazard := Hazard())
    mesh, policy = init_device_mesh("cpu", (dist.get_world_size(),)), MixedPrecisionPolicy(torch.float16, torch.float32)
    for unit in (*net[:-1], net):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    optimizer, batches = torch.optim.Adam(net.parameters(), 1e-4), torch.randn(UPDATES * run.accumulate, 4, WIDTH)
    guard = Guard(net, init_scale=1024, on_divergence=run.on_divergence) if guarded else None
    scaler = guard.scaler if guard else torch.amp.GradScaler("cpu", 1024.0)

    def forward_backward(x):
        scaler.scale(net(x).float().square().mean()).backward()

    with guard or nullcontext(), fast_half_kernels(), Count(net) as count:
        for index, batch in enumerate(batches, 1):
            hazard.fault = run.fault if (index, rank) == (len(batches), 0) else None
            guard.run(forward_backward, batch) if guard else forward_backward(batch)
            if index % run.accumulate == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert not guard or [incident.cause for incident in guard.incidents] == [run.fault] * bool(run.fault)
    return count.peaks


def main():
    announce()
    print(f"{LAYERS} layers, each a unit: {LAYERS * WIDTH * (WIDTH + 1) * 4 / 2**20:.1f} MiB in fp32\n")
    headings = "unguarded peak, MiB", "added on the device, MiB", "on the host, MiB", "most gathered", "unguarded"
    print_row("run", "ranks", *headings, header=True)
    for ranks in (1, 2, 4):
        with Workers(ranks, timeout=300) as workers:

            def peaks(run, guarded):
                return Peaks(*map(max, zip(*workers.call(measure, run, guarded, LAYERS), strict=True)))

            unguarded = {count: peaks(Run(count), False) for count in {run.accumulate for run in RUNS.values()}}
            for name, run in RUNS.items():
                ours, bare = peaks(run, True), unguarded[run.accumulate]
                sizes = (f"{size / 2**20:.2f}" for size in (bare.device, ours.device - bare.device, ours.host))
                print_row(name, str(ranks), *sizes, f"{ours.gathered:.1%}", f"{bare.gathered:.1%}")


if __name__ == "__main__":
    main()
