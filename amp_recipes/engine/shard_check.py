"""Let one rank of an FSDP2 run know, with no collective at that time, whether the others' shards are finite."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.engine.engine import Engine
from amp_recipes.engine.host import Host
from amp_recipes.engine.journal import Journal
from amp_recipes.incident import Action, Cause, Incident
from amp_recipes.torch_hooks.patching import patch


class ShardCheck:
    """After each update the ranks share the results of their checks. Those stay on the device until a save."""

    def __init__(self, engine: Engine, host: Host, journal: Journal) -> None:
        self._engine = engine
        self._host = host
        self._journal = journal
        self._by_rank: Tensor | None = None
        self._step = 0
        patch(ExitStack(), engine.updates.check, "after_update", self._after_update)

    def forget(self) -> None:
        self._by_rank = None

    def refuse_bad_shards(self) -> None:
        """Stop the run if the last update has made any rank's shard non-finite."""
        totals = [] if self._by_rank is None else self._by_rank.tolist()
        rank = next((rank for rank, total in enumerate(totals) if not math.isfinite(total)), None)
        if rank is None:
            return
        message = (
            f"step {self._step}, rank {rank}: after the update that rank's shard of the weights or of the optimizer's "
            "state is not finite\n  The run was stopped, and no further checkpoint is written. "
            + (self._engine.divergence.way_back() or "Resume from a checkpoint that was saved before this step.")
        )
        incident = Incident(
            step=self._step,
            stage="train",
            phase="update",
            cause=Cause.OPTIMIZER,
            module=None,
            op=None,
            source=None,
            action=Action.STOPPED,
            message=message,
            rank=rank,
        )
        self._journal.record.ruined_by = incident
        self._journal.publish(incident)

    def _after_update(self, original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        original(optimizer)
        device = self._engine.state.device
        self._step = self._host.step
        self._by_rank = torch.zeros(dist.get_world_size(), dtype=torch.float32, device=device)
        if probes := self._engine.updates.check._pending:
            # Times zero, so that a sum of large finite values cannot overflow.
            self._by_rank[dist.get_rank()] = (torch.stack([probe.to(device) for probe in probes]) * 0).sum()
        dist.all_reduce(self._by_rank)
