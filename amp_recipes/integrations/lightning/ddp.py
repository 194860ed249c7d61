"""DDP under a Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from amp_recipes.distributed.ddp import Ddp
from amp_recipes.integrations.lightning.private import rebuild_ddp
from amp_recipes.precision.pins.pins import Pins


class TrainerDdp(Ddp):
    """The strategy owns the wrapper, so it is swapped instead of changed in place."""

    def __init__(self, trainer: Trainer, wrapper: DistributedDataParallel, pins: Pins) -> None:
        super().__init__(wrapper, trainer.strategy.root_device, pins, retyped=pins.retyped)
        self._trainer = trainer

    @override
    def release(self) -> None:
        """The strategy drops the wrapper when the run ends, so it needs no new reducer."""
        self._watch.remove()

    @override
    @contextmanager
    def _bypass(self) -> Iterator[None]:
        strategy = self._trainer.strategy
        strategy.model = strategy.lightning_module  # the strategy would talk to the reducer itself
        try:
            yield
        finally:
            strategy.model = self.wrapper

    @override
    def _renewed(self) -> DistributedDataParallel:
        return rebuild_ddp(self._trainer)
