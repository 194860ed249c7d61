"""The Trainer as the session sees it, and the Trainers that it refuses."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.checkpoints.checkpoints import Checkpoints
from amp_recipes.distributed.ddp import Ddp
from amp_recipes.incident import Position
from amp_recipes.integrations.hosted import lightning_names
from amp_recipes.integrations.lightning.private import averaged_model, rebuild_ddp
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.run.support import UnsupportedSetup, check_framework, refuse
from amp_recipes.snapshot.gradients import parameters_of

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_WAYS_OUT = (
    "Use one device, strategy='ddp', or ModelParallelStrategy with fully_shard (FSDP2), in a plain precision such as "
    "'16-mixed' or 'bf16-true'. Or remove the guard, and use amp_recipes.diagnose and keep_in_fp32 on one device."
)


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


def check_trainer(trainer: Trainer) -> None:
    names = lightning_names(trainer.strategy)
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
