"""Refuse what the engine cannot guard."""

from __future__ import annotations

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import units_of, unsupported_sharding
from amp_recipes.precision.pins.pins import first_quantized
from amp_recipes.torch_hooks import private_compile


class UnsupportedSetup(ValueError):
    """The guard cannot work with this loop or model."""


def check_model(tree: ModuleTree) -> None:
    refuse_quantized(tree)
    for path, module in tree.root.named_modules():
        if private_compile.uses_cuda_graphs(module):
            raise UnsupportedSetup(
                f"amp-recipes does not support CUDA graphs, which {path or 'the model'} uses: a captured graph can be "
                "neither traced nor pinned. Compile with mode='default' or 'max-autotune-no-cudagraphs'."
            )


def check_sharding(tree: ModuleTree, *, masters: bool) -> None:
    if other := unsupported_sharding(tree.root):
        raise UnsupportedSetup(
            f"amp-recipes does not support {other}. Shard the model with fully_shard alone (FSDP2), over all ranks."
        )
    for name, weight in tree.root.named_parameters() if masters and units_of(tree.root) else ():
        if weight.requires_grad and weight.dtype in HALF_DTYPES:
            raise UnsupportedSetup(
                f"Master weights do not support shards in half precision, such as {name}. Keep the shards in fp32 and "
                f"pass MixedPrecisionPolicy(param_dtype={weight.dtype}) to fully_shard, or set master_weights=False."
            )


def refuse_quantized(tree: ModuleTree) -> None:
    if found := first_quantized(tree.root.named_parameters()):
        raise UnsupportedSetup(
            f"amp-recipes does not support bitsandbytes' 8-bit and 4-bit layers, as in QLoRA: {found}, which cannot "
            "move to fp32. Load the base model in half precision."
        )


def check_optimizer(optimizer: Optimizer, *, masters: bool) -> None:
    if masters and hasattr(optimizer, "consolidate_state_dict"):
        raise UnsupportedSetup(
            f"Master weights do not support {type(optimizer).__name__}, which shards the half-precision weights. "
            "Use an optimizer that is not sharded, or keep the weights in fp32 with '16-mixed' or 'bf16-mixed'."
        )


def wrapper_of(model: nn.Module) -> DistributedDataParallel | None:
    """The DDP around the whole of ``model``, if any."""
    root = ModuleTree(model).root
    found = None
    for path, module in model.named_modules():
        if isinstance(module, DistributedDataParallel):
            if ModuleTree(module).root is not root or module.process_group is not dist.group.WORLD:
                raise UnsupportedSetup(
                    f"Guard supports one DistributedDataParallel around the whole model, in the default process group; "
                    f"the one at {path or 'the root'!r} is not such. Wrap the model once, or give each part a Guard."
                )
            found = module
        elif isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            raise UnsupportedSetup(
                "Guard does not support nn.DataParallel, whose threads it cannot trace. Use DistributedDataParallel."
            )
    return found
