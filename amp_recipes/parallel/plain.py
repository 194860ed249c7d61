"""Processes whose model has no wrapper: one device, or several that only evaluate."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from amp_recipes.numerics.ranks import Ranks
from amp_recipes.numerics.rollback.memento import Memento


class Parallel:
    """What the engine asks of a wrapper such as DDP. Here there is none, so nothing is done.

    Attributes:
        ranks: All the processes; ``alone`` is this one by itself.
        wraps: Whether a wrapper holds on to the weights, whose dtypes must then stay as they are.
    """

    wraps = False

    def __init__(self, device: torch.device, *, together: bool = False) -> None:
        self.ranks, self.alone = Ranks(device, together=together), Ranks(device)

    @property
    def compresses(self) -> bool:
        """Whether sharing the gradients may overflow where a replay does not."""
        return False

    @property
    def shares_buffers(self) -> bool:
        """Whether every rank will get the buffers of rank zero when the next step begins."""
        return False

    @property
    def needs_rebuild(self) -> bool:
        return False

    def share_buffers(self, memento: Memento) -> None:
        """Do the same to the copies in ``memento``."""

    def catch_up(self, *, buffers: bool) -> None:
        """Join the collectives with which the wrapper begins a forward pass, if a step raised before the call."""

    def replaying(self, *, backward: bool, abandoned: bool) -> AbstractContextManager[None]:
        """Run steps without the wrapper.

        Args:
            backward: Whether backward passes will run, which some reducers count even when they are not expecting any.
            abandoned: Whether a forward pass through the wrapper was left without its backward pass, or raised.
        """
        return nullcontext()

    def rebuild(self, weights: Sequence[Tensor]) -> None:
        """Put the wrapper in working order again, on all ranks together."""

    def release(self) -> None:
        """Leave the wrapper fit for use without the guard. It is no collective: a rank may be on its way out."""
