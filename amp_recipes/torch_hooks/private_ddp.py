"""Private API of DDP and of process groups. `tests/distributed/test_in_step.py` fails when one of them moves."""

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def collectives_by_group() -> dict[str, int]:
    """Count the collectives that this process has begun in each group, by a name that is the same on all ranks."""
    names: Any = dist.distributed_c10d._world.pg_names
    return {name: group._get_sequence_number_for_group() for group, name in list(names.items())}


def communicate_as_before_forward(ddp: DistributedDataParallel, *, buckets: bool, buffers: bool) -> None:
    """Agree on the ``buckets``, if that is due, as it is once in a reducer's life; and share the ``buffers``."""
    if buckets:
        ddp.reducer._rebuild_buckets()
    if buffers:
        ddp._sync_buffers()


def will_rebuild_buckets(ddp: DistributedDataParallel) -> bool:
    """Whether the ranks are yet to agree on the buckets, as they do in the forward pass after their first average."""
    return not (ddp._has_rebuilt_buckets or (ddp.find_unused_parameters and not ddp.static_graph))


def steps_an_optimizer(hook: Any) -> bool:
    """Whether ``hook`` is the one by which DDP updates the weights during the backward pass."""
    return getattr(hook, "__module__", "").endswith(".optimizer_overlap_hooks")


def collectives_so_far() -> int:
    """A count that rises with every collective of this process, in any group."""
    return sum(collectives_by_group().values())


def detach_reducer(ddp: DistributedDataParallel) -> None:
    """Make ``ddp`` deaf to backward passes, for good."""
    ddp._remove_autograd_hooks()


def renew_reducer(ddp: DistributedDataParallel) -> DistributedDataParallel:
    """Give ``ddp`` a new reducer for its weights as they are now, as unpickling it does. Its hooks are dropped."""
    fresh = {"_comm_hooks": [], "_static_graph_delay_allreduce_enqueued": False, "require_forward_param_sync": True}
    ddp.__setstate__(ddp.__getstate__() | fresh | {"_has_rebuilt_buckets": False})
    return ddp


def expects_uneven_inputs(ddp: DistributedDataParallel) -> bool:
    """Whether ``ddp`` was given to a ``Join``."""
    return ddp._join_config.enable


def communication_hooks(ddp: DistributedDataParallel) -> list[tuple[Any, Any]]:
    """The ``(hook, state)`` pairs that were registered on ``ddp``."""
    return list(ddp._comm_hooks)
