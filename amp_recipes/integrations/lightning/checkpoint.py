"""The guard's part of a checkpoint: the master weights in `state_dict`, and one key for the rest.

That key is not under "callbacks": a Trainer without the guard would warn of it, and a weights-only checkpoint lack it.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from amp_recipes.checkpoints.files import folder_of, unused
from amp_recipes.incident import NumericsError
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.module_tree import merge_pins
from amp_recipes.numerics.sharding import units_of
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.precision.pins.pin_file import write_beside_weights
from amp_recipes.run import remainder_files
from amp_recipes.run.run_state import RunState
from amp_recipes.run.state_format import KEY, checked_record
from amp_recipes.torch_hooks.patching import patch


def trained_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """``WeightAveraging`` moves the weights that train aside, and puts their average in ``state_dict``."""
    return checkpoint.get("current_model_state", checkpoint["state_dict"])


def write_after_run(record: RunState, module: LightningModule, checkpoint: dict[str, Any]) -> None:
    if record.ruined_by is not None:
        raise NumericsError(record.ruined_by)
    record.masters.fill_state(module, trained_weights(checkpoint))
    checkpoint[KEY] = record.state_dict()


def write_pins(trainer: Trainer, record: RunState, filepath: Any) -> None:
    """Put the file for ``load_pins`` beside a checkpoint. During a run, only the record has a pin of the root."""
    if trainer.is_global_zero and isinstance(filepath, str | os.PathLike):
        write_beside_weights(folder_of(filepath), merge_pins(pins_of(trainer.lightning_module), record.fp32_modules))


def write_remainders(record: RunState, trainer: Trainer, folder: Any) -> None:
    if units_of(trainer.lightning_module):
        remainder_files.write_remainders(record, trainer.lightning_module, trainer.strategy.broadcast(folder))


class SavesAfterRun:
    """Stands in for ``trainer.save_checkpoint`` between runs, since with ``weights_only`` it calls no callback."""

    def __init__(self, trainer: Trainer, callback: Callback, record: RunState) -> None:
        self._trainer: Any = trainer
        self._callback = callback
        self._record = record
        self._replaced = vars(trainer).get("save_checkpoint")

    @classmethod
    def install(cls, trainer: Trainer, callback: Callback, record: RunState) -> None:
        """Leave the Trainer as it is, if the guard has nothing to add to the weights or to say against them."""
        has_masters = any(weight.dtype in HALF_DTYPES for weight in trainer.lightning_module.parameters())
        if has_masters or record.all_pins() or record.fp32_fields or record.ruined_by is not None:
            vars(trainer)["save_checkpoint"] = cls(trainer, callback, record)

    @classmethod
    def remove(cls, trainer: Trainer) -> None:
        if isinstance(installed := vars(trainer).get("save_checkpoint"), cls):
            del vars(trainer)["save_checkpoint"]
            if installed._replaced is not None:
                vars(trainer)["save_checkpoint"] = installed._replaced

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        save = self._replaced or type(trainer).save_checkpoint.__get__(trainer)
        with ExitStack() as stack:
            if self._callback in trainer.callbacks:
                patch(stack, trainer.strategy, "save_checkpoint", self._write)
            save(*args, **kwargs)

    def _write(
        self, original: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        if KEY not in checkpoint:
            write_after_run(self._record, self._trainer.lightning_module, checkpoint)
        original(checkpoint, filepath, *args, **kwargs)
        write_remainders(self._record, self._trainer, filepath)
        write_pins(self._trainer, self._record, filepath)


def save_at_stop(trainer: Trainer) -> str | None:
    """Save beside the Trainer's own checkpoints, if it writes any, and return the path. A collective."""
    for saver in trainer.checkpoint_callbacks:
        folder = getattr(saver, "dirpath", None)
        if folder and (getattr(saver, "save_top_k", 1) or getattr(saver, "save_last", False)):
            path = trainer.strategy.broadcast(unused(f"{folder}/stopped-at-step-{trainer.global_step}.ckpt"))
            trainer.save_checkpoint(path, weights_only=getattr(saver, "save_weights_only", False))
            return path
    return None


def read(record: RunState, checkpoint: Mapping[str, Any], *, resuming: bool) -> None:
    """Take the pins from ``checkpoint``, and if ``resuming`` all the rest."""
    state = checkpoint.get(KEY)
    if state is not None:
        state = checked_record(
            state, f"The checkpoint's {KEY!r} entry", "delete that entry to load the weights without their pins"
        )
        if resuming:
            record.load_state_dict(state)
        else:
            record.fp32_modules = merge_pins(record.fp32_modules, state["fp32_modules"])
            record.companion_pins = merge_pins(record.companion_pins, state["companion_pins"])
            record.fp32_fields = list(dict.fromkeys([*record.fp32_fields, *state["fp32_fields"]]))
            record.without_tf32 |= state["without_tf32"]
    elif resuming:
        # Lightning files a scaler under its plugin's class name, and the plugin may be another one now.
        scalers = (v for v in checkpoint.values() if isinstance(v, dict) and {"scale", "growth_factor"} <= v.keys())
        record.loss_scale = next((dict(scaler) for scaler in scalers), record.loss_scale)
