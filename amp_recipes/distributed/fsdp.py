"""FSDP2: no rank can run the model alone, so replays go through its collectives like any step.

A rank that raises in a forward pass leaves the others waiting for the next unit's weights. It therefore joins the
gathers that they make, one by one, and tells them at the check that follows.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.distributed.roll_call import roll_call
from amp_recipes.numerics import foreach
from amp_recipes.numerics.sharding import is_distributed, units_of
from amp_recipes.torch_hooks import private_autograd, private_fsdp


class Fsdp(Parallel):
    is_sharded = True
    gathers_weights = True

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(device, together=True)
        self._units = units_of(model)
        self.reshard()
        weights: list[Any] = list(filter(is_distributed, model.parameters()))
        self.shards = max((weight.device_mesh.size(-1) for weight in weights), default=1)
        self.constants = {name for module in model.modules() for name in private_fsdp.state_attributes(module)}
        self._hooks = ExitStack()
        private_fsdp.watch_gathers(self._hooks, self._units, note_forward_gather)

    @override
    def any_trial_raised(self, ranks: Ranks, *, here: bool) -> bool:
        return any(ranks.gather(here))

    @override
    def reshard(self) -> None:
        private_fsdp.end_iteration(self._units)

    @override
    def whole_gradients(self) -> Sequence[tuple[Tensor, Tensor]]:
        return private_fsdp.whole_gradients(self._units)

    @override
    def reduce_whole_gradients(self) -> None:
        if any(self.ranks.gather(bool(self.whole_gradients()))):
            private_fsdp.end_backward(self._units)

    @override
    def plain_weights(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        gathered = {id(weight) for _, weight in private_fsdp.gathered_weights(self._units)}
        return [weight for weight in weights if id(weight) not in gathered]

    @override
    def in_graph(self, weights: frozenset[int]) -> frozenset[int]:
        pairs = private_fsdp.gathered_weights(self._units)
        by_rank = self.ranks.gather([id(sharded) in weights for sharded, _ in pairs])
        return weights.difference(id(sharded) for sharded, _ in pairs) | {
            id(gathered) for (_, gathered), *bad in zip(pairs, *by_rank, strict=True) if any(bad)
        }

    @override
    def keep_whole_gradients(self) -> Callable[[float], None]:
        held = [holder for holder in self._holders() if getattr(*holder) is not None]
        copies = foreach.copies([getattr(*holder) for holder in held])

        def restore(factor: float) -> None:
            for holder in self._holders():
                setattr(*holder, None)
            for holder, copy in zip(held, copies, strict=True):
                setattr(*holder, copy * factor)

        return restore

    @override
    def release(self) -> None:
        self._hooks.close()

    def _holders(self) -> list[tuple[Any, str]]:
        return [(holder, name) for _, holder, name in private_fsdp.gradient_holders(self._units)]

    @override
    def _join(self, name: Any) -> None:
        self.reshard()
        with torch.no_grad():
            private_fsdp.gather_and_free(self._units, name)


def note_forward_gather(name: Any) -> None:
    if private_autograd.running_node() is None:  # no rank can follow a backward pass
        roll_call().note_joinable(name)
