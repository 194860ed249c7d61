"""Private API of DDP and of process groups. `tests/setups/test_in_step.py` fails when one of them moves."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def collectives_by_group() -> dict[str, int]:
    """How many this process has begun in each of its groups, by a name that is the same on all ranks."""
    names: Any = dist.distributed_c10d._world.pg_names
    return {name: group._get_sequence_number_for_group() for group, name in list(names.items())}


def communicate_as_before_forward(ddp: DistributedDataParallel, *, buckets: bool, buffers: bool) -> None:
    """Agree on the ``buckets``, if that is due, as it is once in a reducer's life; and share the ``buffers``."""
    if buckets:
        ddp.reducer._rebuild_buckets()
    if buffers:
        ddp._sync_buffers()


def steps_an_optimizer(hook: Any) -> bool:
    """Whether ``hook`` is the one by which DDP updates the weights during the backward pass."""
    return getattr(hook, "__module__", "").endswith(".optimizer_overlap_hooks")
