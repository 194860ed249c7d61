"""The Trainer as the session sees it."""

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.optim import Optimizer

from amp_recipes.checkpoints.checkpoints import Checkpoints
from amp_recipes.incident import Position
from amp_recipes.integrations.lightning.private import averaged_model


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
