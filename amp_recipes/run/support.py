"""Everything that the engine refuses to guard, in any host."""

from collections.abc import Iterable
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from amp_recipes.distributed.ranks import warn
from amp_recipes.numerics import kinds
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import is_distributed, units_of, unsupported_sharding
from amp_recipes.reporting.messages.phrases import as_text, listing
from amp_recipes.run.options import Options
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks import private_compile, private_deepspeed

_SHARDS = "it cannot restore or pin a step whose weights are sharded in that way"
_OTHER_FORMAT = "it cannot move layers of that format to fp32"
_FOREIGN = {  # by the start of a host's name for its strategy or its precision
    "DeepSpeed": _SHARDS,
    "FSDP": _SHARDS,
    "Megatron": _SHARDS,
    "XLA": "it cannot trace a graph that runs elsewhere",
    "DataParallel": "it cannot trace the threads that run the model's copies",
    "TransformerEngine": _OTHER_FORMAT,
    "fp8": _OTHER_FORMAT,
}


class UnsupportedSetup(ValueError):
    """The guard cannot work with this loop or model."""


def check_framework(names: Iterable[str], ways_out: str) -> None:
    """Refuse a host by its ``names`` for its strategy and its precision, and say in its terms what would work."""
    for name in names:
        bare = name.removeprefix("SingleDevice").removeprefix("nn.").lower()
        for start, reason in _FOREIGN.items():
            if bare.startswith(start.lower()):
                refuse(name, ways_out, reason)


def refuse(name: str, ways_out: str, reason: str = _SHARDS) -> NoReturn:
    raise UnsupportedSetup(f"amp-recipes does not support {as_text(name)}: {as_text(reason)}. {ways_out}")


def check_model(model: nn.Module, tree: ModuleTree, options: Options, *, trains: bool) -> None:
    """``model`` is as it was given, with the wrappers that ``tree`` leaves out."""
    if private_deepspeed.is_engine(model):
        _check_engine(model, options)
    if other := unsupported_sharding(tree.root):
        refuse(other, "Shard the model with fully_shard alone (FSDP2), over all ranks.")
    _warn_of_unknown_weights(tree)
    for module in model.modules():
        if private_compile.uses_cuda_graphs(module) and not options.only_explains:
            refuse_cuda_graphs(tree.path_of(module) or "the model")
    if options.master_weights and trains and units_of(tree.root):
        _refuse_half_shards(tree, (torch.float16,) if options.master_weights == "auto" else HALF_DTYPES)


def _warn_of_unknown_weights(tree: ModuleTree) -> None:
    unknown = {name: weight for name, weight in tree.root.named_parameters() if kinds.kind_of(weight) is kinds.UNKNOWN}
    if unknown:
        warn(
            f"amp-recipes does not know weights such as this {type(next(iter(unknown.values()))).__name__}, so it does "
            f"not check, restore or widen {listing(list(unknown))}. What their layers compute is still checked."
        )


def _check_engine(engine: nn.Module, options: Options) -> None:
    if other := private_deepspeed.unsupported(engine):
        ways_out = "Use ZeRO 1, 2 or 3 without it, in a release that amp-recipes[deepspeed] installs."
        refuse(f"DeepSpeed's {other}", ways_out, "it is not known to leave the gradients intact in a replay")
    if options.on_divergence == "roll_back":
        refuse("on_divergence='roll_back' under DeepSpeed", "Use 'warn' or 'stop'.", "it cannot restore ZeRO's masters")


def refuse_cuda_graphs(user: str) -> NoReturn:
    refuse(
        f"CUDA graphs, which {user} uses",
        "Compile with mode='default' or 'max-autotune-no-cudagraphs'.",
        "a captured graph can be neither traced nor pinned",
    )


def _refuse_half_shards(tree: ModuleTree, dtypes: tuple[torch.dtype, ...]) -> None:
    for name, weight in tree.root.named_parameters():
        if weight.requires_grad and weight.dtype in dtypes:
            raise UnsupportedSetup(
                f"Master weights do not support shards in half precision, such as {as_text(name)}. Keep the shards in "
                f"fp32 and pass MixedPrecisionPolicy(param_dtype={weight.dtype}) to fully_shard, or set "
                "master_weights=False."
            )


def check_optimizer(optimizer: Optimizer, *, masters: bool) -> None:
    weights = parameters_of([optimizer]) if masters else []
    if any(is_distributed(weight) and weight.dtype in HALF_DTYPES and weight.requires_grad for weight in weights):
        raise UnsupportedSetup(
            f"{type(optimizer).__name__} needs master weights here, which do not support shards in bf16. Use one of "
            "torch's optimizers without a loss scale, keep the shards in fp32, or set master_weights=False."
        )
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
            check_framework(["nn.DataParallel"], "Use DistributedDataParallel.")
    return found
