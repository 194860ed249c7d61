"""Refuse, at set-up, what the guard cannot protect."""

from __future__ import annotations

import torch
from lightning.pytorch import Trainer

from amp_recipes.engine.support import UnsupportedSetup, check_optimizer
from amp_recipes.integrations.lightning.package import classes
from amp_recipes.snapshot.gradients import parameters_of

_WITHOUT_GUARD = "or remove the guard and use amp_recipes.diagnose and keep_in_fp32 on one device"
_STRATEGIES = classes("strategies.SingleDeviceStrategy", "strategies.DDPStrategy", "strategies.ModelParallelStrategy")
_FOREIGN_STRATEGIES = classes(*(f"strategies.{name}Strategy" for name in ("DeepSpeed", "XLA", "SingleDeviceXLA")))
_FOREIGN_PRECISIONS = classes(
    *(
        f"plugins.precision.{name}Precision"
        for name in ("Bitsandbytes", "DeepSpeed", "FSDP", "TransformerEngine", "XLA")
    )
)


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if not isinstance(strategy, _STRATEGIES) or isinstance(strategy, _FOREIGN_STRATEGIES):
        raise UnsupportedSetup(
            f"amp-recipes does not support {type(strategy).__name__}: it cannot roll back a step whose weights are "
            f"sharded in that way, or whose graph runs elsewhere. Use one device, strategy='ddp', or "
            f"ModelParallelStrategy with fully_shard (FSDP2), {_WITHOUT_GUARD}."
        )
    if isinstance(plugin := trainer.precision_plugin, _FOREIGN_PRECISIONS):
        raise UnsupportedSetup(
            f"amp-recipes does not support {type(plugin).__name__}: it cannot move that plugin's layers to fp32. "
            f"Use precision '16-mixed', 'bf16-mixed', '16-true', 'bf16-true' or '32-true', {_WITHOUT_GUARD}."
        )


def check_optimizers(trainer: Trainer, *, masters: bool) -> None:
    weights = parameters_of(trainer.optimizers)
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if not masters and scaler is not None and any(p.dtype == torch.float16 and p.requires_grad for p in weights):
        raise UnsupportedSetup(
            "The model has fp16 weights, whose gradients the GradScaler of '16-mixed' refuses. "
            "Add MasterWeights() or AmpGuard() to the callbacks, or leave the weights in fp32."
        )
    for optimizer in trainer.optimizers:
        check_optimizer(optimizer, masters=masters)
