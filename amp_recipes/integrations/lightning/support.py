"""The Trainers that the guard refuses."""

import torch
from lightning.pytorch import Trainer

from amp_recipes.integrations.hosted import lightning_names
from amp_recipes.run.support import UnsupportedSetup, check_framework, refuse
from amp_recipes.snapshot.gradients import parameters_of

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_WAYS_OUT = (
    "Use one device, strategy='ddp', DeepSpeed's ZeRO, or ModelParallelStrategy with fully_shard (FSDP2), in a plain "
    "precision such as '16-mixed' or 'bf16-true'. "
    "Or remove the guard, and use amp_recipes.diagnose and keep_in_fp32 on one device."
)


def check_trainer(trainer: Trainer) -> None:
    names = lightning_names(trainer.strategy)
    if "DeepSpeedStrategy" in names:  # the rest shows once its engine is there
        if not trainer.lightning_module.automatic_optimization:
            refuse("manual optimization under DeepSpeed", _WAYS_OUT, "its update would fall within the step")
        return
    check_framework(names, _WAYS_OUT)
    if _STRATEGIES.isdisjoint(names):
        refuse(type(trainer.strategy).__name__, _WAYS_OUT, "it cannot tell how that strategy runs a step")
    check_framework(lightning_names(trainer.precision_plugin), _WAYS_OUT)


def refuse_fp16_gradients(trainer: Trainer) -> None:
    """For a run without masters."""
    has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
    if has_scaler and any(w.dtype == torch.float16 and w.requires_grad for w in parameters_of(trainer.optimizers)):
        raise UnsupportedSetup(
            "The model has fp16 weights, whose gradients the GradScaler of '16-mixed' refuses. "
            "Add MasterWeights() or AmpGuard() to the callbacks, or leave the weights in fp32."
        )
