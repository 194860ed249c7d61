"""Private API of torch's optimizers, `GradScaler` and TensorBoard writer."""

from typing import Any

import torch
from torch.optim import Optimizer


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether a GradScaler leaves the unscaling to ``optimizer``, as it does for the fused ones."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def drop_event_files(writer: Any) -> None:
    """Leave a ``SummaryWriter`` as its ``close`` would, were that not to raise."""
    writer.file_writer = writer.all_writers = None


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether ``scaler`` has ever scaled a loss."""
    return scaler._scale is not None
