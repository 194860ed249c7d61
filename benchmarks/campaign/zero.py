"""What DeepSpeed needs to run on gloo ranks that exist already. Nothing is compiled."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy


@contextmanager
def deepspeed_on_these_ranks() -> Iterator[Any]:
    ranks = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    with patch.dict(os.environ, ranks, DS_ACCELERATOR="cpu"):
        import deepspeed

        deepspeed.utils.logger.setLevel(logging.ERROR)
        place = deepspeed.DeepSpeedEngine._set_distributed_vars  # Lightning tells it an index, which a CPU lacks
        with (
            patch.dict(deepspeed.ops.__compatible_ops__, clear=True),  # or it would compile its own collectives
            patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True),  # it asks for fast kernels
            patch.object(deepspeed.DeepSpeedEngine, "_set_distributed_vars", lambda engine, _: place(engine, None)),
            patch.object(deepspeed.comm.comm, "cdb", None),  # it keeps its process group for the whole process
            patch.object(deepspeed.utils.groups, "_WORLD_GROUP", dist.group.WORLD),
            patch.object(torch.nn.functional, "linear", torch.nn.functional.linear),  # ZeRO 3 replaces it for good
        ):
            yield deepspeed


def zero_config(
    stage: int, dtype: torch.dtype, *, scale: float = 1024.0, zero: Any = (), fp16: Any = (), **further: Any
) -> dict[str, Any]:
    """The buckets are so small that a tiny model fills several, and ZeRO 3 frees all weights but the smallest."""
    sizes = {"reduce_bucket_size": 64, "stage3_prefetch_bucket_size": 64, "stage3_param_persistence_threshold": 16}
    first_scale = {"initial_scale_power": int(scale).bit_length() - 1}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, **sizes, **dict(zero)},
        "fp16": {"enabled": dtype == torch.float16, **first_scale, **dict(fp16)},
        "bf16": {"enabled": dtype == torch.bfloat16},
        **further,
    }


def state_on_this_rank(engine: Any) -> dict[str, Any]:
    """Its part of the masters and of the optimizer's state, in the form of an optimizer's ``state_dict``."""
    zero = engine.optimizer
    masters = getattr(zero, "fp32_partitioned_groups_flat", None) or zero.single_partition_of_fp32_groups
    state = {index: {"master": part.detach(), **zero.state.get(part, {})} for index, part in enumerate(masters)}
    return {"state": state, "param_groups": [group["lr"] for group in zero.param_groups]}


class DeepSpeedOnCpus(DeepSpeedStrategy):
    """Lightning's own insists on CUDA devices, in these two methods."""

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._init_deepspeed_distributed()
