"""The Trainer, as the engine sees it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.checkpoints.checkpoints import Checkpoints
from amp_recipes.distributed.ddp import Ddp
from amp_recipes.incident import Position
from amp_recipes.integrations.lightning.private import averaged_model, rebuild_ddp
from amp_recipes.precision.pins.pins import Pins


class TrainerHost:
    """A :class:`Host`.

    Args:
        callback: One of the guard's callbacks.

    Attributes:
        batch_index: That of the latest step.
    """

    saves_on_one_rank = False

    def __init__(self, trainer: Trainer, callback: Callback) -> None:
        self._trainer: Any = trainer
        self._callback = callback
        self.checkpoints = Checkpoints()
        self.checkpoints.stays = self._stays
        self.batch_index: int | None = None

    def _stays(self, path: str) -> bool:
        """Whether the Trainer keeps all its checkpoints, each under a name of its own."""
        savers = self._trainer.checkpoint_callbacks
        return bool(savers) and all(
            getattr(saver, "save_top_k", None) == -1
            and "{step" in (saver.filename or "{step}")
            and path != saver.last_model_path
            for saver in savers
        )

    @property
    def step(self) -> int:
        return self._trainer.global_step

    @property
    def position(self) -> Position:
        return Position(self._trainer.current_epoch, self.batch_index)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.optimizers

    @property
    def schedulers(self) -> Sequence[Any]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    @property
    def log_every(self) -> int:
        return self._trainer.log_every_n_steps

    @property
    def tuning(self) -> bool:
        """The Tuner puts the callbacks aside for its trial runs, which are meant to diverge and are then undone."""
        return not any(callback is self._callback for callback in self._trainer.callbacks)

    @property
    def planned_steps(self) -> int | None:
        steps = self._trainer.estimated_stepping_batches
        return int(steps) if 0 < steps < math.inf else None

    @property
    def averages(self) -> Sequence[nn.Module]:
        return [average for average in map(averaged_model, self._trainer.callbacks) if average is not None]


class TrainerDdp(Ddp):
    """The strategy owns the wrapper, so it is swapped instead of changed in place."""

    def __init__(self, trainer: Trainer, wrapper: DistributedDataParallel, pins: Pins) -> None:
        self._strategy = trainer.strategy
        super().__init__(
            wrapper,
            trainer.strategy.root_device,
            pins,
            retyped=pins.retyped,
            bypass=self._swapped_out,
            renew=lambda _: rebuild_ddp(trainer),
        )

    @override
    def release(self) -> None:
        """The strategy drops the wrapper when the run ends, so it needs no new reducer."""
        self._watch.remove()

    @contextmanager
    def _swapped_out(self, wrapper: DistributedDataParallel) -> Iterator[None]:
        self._strategy.model = self._strategy.lightning_module  # the strategy would talk to the reducer itself
        try:
            yield
        finally:
            self._strategy.model = wrapper
