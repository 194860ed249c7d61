"""The usual forum remedy for ``model.half()``, to compare with master weights."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer
from typing_extensions import override

HALF_DTYPES = {"16-true": torch.float16, "bf16-true": torch.bfloat16}


class FloatStep(Callback):
    """Calls ``model.float()`` before each step of the optimizer, and ``model.half()`` after it.

    The optimizer's state is then fp32, so the run stays finite. But no fp32 copy of the weights outlives the step,
    so an update under half the gap between two fp16 numbers is rounded away, every time.
    """

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.precision not in HALF_DTYPES:
            raise ValueError(
                f"guard=float_step is for a model held in half precision, not for precision={trainer.precision}. "
                "Add precision=16-true."
            )

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.float()  # a resume comes next, and casts the optimizer's state to the weights' dtype

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        pl_module.float()

    def _halve(self, trainer: Trainer, pl_module: LightningModule, *args: object) -> None:
        pl_module.to(HALF_DTYPES[trainer.precision])

    on_sanity_check_start = on_train_start = on_train_batch_end = _halve  # type: ignore[assignment]
