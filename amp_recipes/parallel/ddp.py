"""Keep DDP out of replays, and in working order after them.

Only a step's first attempt goes through DDP. Replays call the module itself, and the attempt that counts averages its
gradients by hand, so the reducer never sees a backward pass that it did not expect.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from amp_recipes.integrations.lightning.private import rebuild_ddp
from amp_recipes.numerics import torch_private
from amp_recipes.numerics.gradients import parameters_of
from amp_recipes.numerics.precision.pins import Pins
from amp_recipes.numerics.ranks import Ranks
from amp_recipes.numerics.rollback.memento import Memento


class DataParallel:
    """The strategy's DDP wrapper, if it has one."""

    def __init__(self, trainer: Trainer, pins: Pins, ranks: Ranks) -> None:
        self._trainer, self._pins, self._ranks = trainer, pins, ranks
        model = trainer.strategy.model
        self._wrapper = model if isinstance(model, DistributedDataParallel) else None
        self._retired = False
        self._retyped = pins.retyped

    @property
    def compresses(self) -> bool:
        """Whether a communication hook may overflow where a replay does not."""
        return self._wrapper is not None and bool(torch_private.communication_hooks(self._wrapper))

    @property
    def worn_out(self) -> bool:
        return self._wrapper is not None and (self._retired or self._retyped != self._pins.retyped)

    @property
    def shares_buffers(self) -> bool:
        """Whether DDP will give every rank the buffers of rank zero when the next step begins."""
        return self._wrapper is not None and self._wrapper.will_sync_module_buffers()

    def share_buffers(self, memento: Memento) -> None:
        """Do the same to the copies in ``memento``."""
        assert self._wrapper is not None
        copies = map(memento.value_of, self._wrapper.modules_buffers)
        self._ranks.broadcast(copy for copy in copies if copy is not None)

    def finish_backward(self, loss: Tensor) -> None:
        """With a static graph, Lightning averages the first manual gradients late, when they may have become fp32."""
        strategy = self._trainer.strategy
        if self._wrapper is not None and self._wrapper.static_graph and isinstance(strategy, DDPStrategy):
            DDPStrategy.post_backward(strategy, loss)

    @contextmanager
    def bypassed(self, *, backward: bool, abandoned: bool = False) -> Iterator[None]:
        """Run steps without the wrapper.

        Args:
            backward: Whether backward passes will run, which some reducers count even when they are not expecting any.
            abandoned: Whether a forward pass through the wrapper was left without its backward pass, or raised.
        """
        wrapper, strategy = self._wrapper, self._trainer.strategy
        if wrapper is None:
            yield
            return
        if backward and (abandoned or wrapper.static_graph or wrapper.find_unused_parameters):
            self._retire()
        elif abandoned:
            wrapper.require_forward_param_sync = False  # as on the ranks whose evaluation step came to its end
        strategy.model = strategy.lightning_module
        try:
            yield
        finally:
            strategy.model = wrapper

    def rebuild(self) -> None:
        """Make a new wrapper, on all ranks together."""
        assert self._wrapper is not None
        self._retire()
        with torch.inference_mode(False), torch.enable_grad():
            # The new reducer would not know which weights the micro-batches so far have used.
            self._ranks.average_gradients(parameters_of(self._trainer.optimizers))
            hooks = torch_private.communication_hooks(self._wrapper)
            self._wrapper = wrapper = rebuild_ddp(self._trainer)
            for hook, state in [] if torch_private.communication_hooks(wrapper) else hooks:
                wrapper.register_comm_hook(state, hook)
        self._retired, self._retyped = False, self._pins.retyped

    def _retire(self) -> None:
        if self._wrapper is not None and not self._retired:
            torch_private.detach_reducer(self._wrapper)
            self._retired = True
