"""Private API of torch's optimizers, `GradScaler` and TensorBoard writer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


def unscales_by_itself(optimizer: Optimizer) -> bool:
    """Whether a GradScaler leaves the unscaling to ``optimizer``, as it does for the fused ones."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def step_without_hooks(optimizer: Optimizer) -> None:
    """The step that its class defines, which no hook or scheduler sees."""
    step: Any = type(optimizer).step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    step(optimizer)


def register_first_step_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]
    return handle


@contextmanager
def sharing_bitsandbytes_overrides(
    optimizer: Any, weights: Sequence[Tensor], stand_ins: Sequence[Tensor]
) -> Iterator[None]:
    """Give each stand-in the settings that were made for its weight alone, such as 32 bits for an embedding."""
    if not optimizer.initialized:
        optimizer.check_overrides()
    settings = optimizer.mng.pid2config
    pairs = zip(weights, stand_ins, strict=True)
    shared = {id(new): settings[id(old)] for old, new in pairs if new is not old and id(old) in settings}
    settings.update(shared)
    try:
        yield
    finally:
        for key in shared:
            del settings[key]


def drop_event_files(writer: Any) -> None:
    """Leave a ``SummaryWriter`` as its ``close`` would, were that not to raise."""
    writer.file_writer = writer.all_writers = None


def has_scaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether ``scaler`` has ever scaled a loss."""
    return scaler._scale is not None
