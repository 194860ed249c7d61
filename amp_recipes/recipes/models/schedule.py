"""The optimizer that most of the recipes share."""

import math
from functools import partial

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch.optim import Adam
from torch.optim.lr_scheduler import LambdaLR
from typing_extensions import override

WARMUP_SHARE = 0.1


class CosineAdamModule(LightningModule):
    """Trains with Adam. The rate ends near zero, so a short run's last metric does not hang on its last few batches."""

    def __init__(self, lr: float, warmup_share: float = WARMUP_SHARE) -> None:
        super().__init__()
        self.lr = lr
        self.warmup_share = warmup_share

    @override
    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = Adam([weight for weight in self.parameters() if weight.requires_grad], lr=self.lr)
        factor = partial(_factor, steps=max(1, self.trainer.estimated_stepping_batches), warmup_share=self.warmup_share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": LambdaLR(optimizer, factor), "interval": "step"}}


def _factor(step: int, steps: float, warmup_share: float) -> float:
    if math.isinf(steps):
        return 1.0
    return min((step + 1) / (warmup_share * steps), (1 + math.cos(math.pi * min(step / steps, 1))) / 2)
