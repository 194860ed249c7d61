"""What a run needs under FSDP2: its units, its strategy, and a look at one rank's gradients."""

import functools
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.strategies.model_parallel import _setup_device_mesh
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from amp_recipes.numerics.sharding import units_of
from amp_recipes.torch_hooks.private_fsdp import local_shard, whole_gradients
from benchmarks.campaign.plan import Setup

_lightnings_mesh = functools.cache(_setup_device_mesh)


class Sharding(ModelParallelStrategy):
    """It hands its checkpoints to the ``CheckpointIO``, as other strategies do."""

    def setup_environment(self) -> None:
        # A new mesh for each run would leave its process groups behind, whose threads slow the worker down.
        with patch("lightning.pytorch.strategies.model_parallel._setup_device_mesh", _lightnings_mesh):
            super().setup_environment()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, filepath)


@functools.cache
def _mesh(ranks: int, hybrid: bool) -> DeviceMesh:
    shape, names = ((2, ranks // 2), ("replicate", "shard")) if hybrid else ((ranks,), None)
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


def shard(net: nn.Module, setup: Setup) -> None:
    """Each child with weights is a unit, except the last, which stays with the root."""
    unit = functools.partial(
        fully_shard, mesh=_mesh(setup.ranks, setup.layout == "hybrid"), reshard_after_forward=setup.layout != "gathered"
    )
    narrow = setup.dtype if setup.has_policy else None
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):  # its weights must have the dtype of its statistics
            unit(module)
    for child in [child for child in net.children() if list(child.parameters())][:-1]:
        unit(child, mp_policy=MixedPrecisionPolicy(narrow, torch.float32))
    unit(net, mp_policy=MixedPrecisionPolicy(narrow, torch.float32, torch.float32 if narrow else None))


def gradients_of(model: nn.Module) -> list[Tensor]:
    """All that this rank holds: its shards', and the whole ones that FSDP has not reduced yet."""
    reduced = [local_shard(weight.grad) for weight in model.parameters() if weight.grad is not None]
    return reduced + [gradient for _, gradient in whole_gradients(units_of(model))]
