"""The one engine of a Trainer: every place at which the guard reaches into Lightning, for the length of one run."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import HalfPrecision
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from amp_recipes.guard.journal import Journal
from amp_recipes.guard.options import Options
from amp_recipes.guard.precision import RunPrecision, held_half_dtypes
from amp_recipes.guard.record import Record
from amp_recipes.integrations.lightning import checkpoint, support
from amp_recipes.integrations.lightning import private as lightning_private
from amp_recipes.integrations.lightning.averaging import feed_averaged_models, widen_averaged_models
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.integrations.lightning.stepping import Stepping
from amp_recipes.numerics import device_asserts
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.gradients import parameters_of
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.patching import patch


class Engine:
    """Made in a callback's ``setup``, when the model may not exist yet, and closed in ``teardown``.

    It patches objects of this Trainer, never classes, and does not rely on callback hooks: the Tuner suspends them.
    """

    def __init__(self, trainer: Trainer, options: Options, record: Record, callback: Callback) -> None:
        support.check_trainer(trainer)
        self._trainer, self._options, self._record = trainer, options, record
        self._module = trainer.lightning_module
        self._fitting = trainer.state.fn == "fit"
        self._precision: RunPrecision | None = None
        self.run: Run | None = None
        self.closed = False
        record.model, record.ruined_by, record.skipped_in_a_row = weakref.ref(self._module), None, {}
        self._journal = Journal(trainer, record, callback, save_batches=options.save_batches)
        self._patches, self._step_patches = ExitStack(), ExitStack()
        patch(self._patches, trainer.precision_plugin, "convert_module", self._convert_module)
        patch(self._patches, trainer.strategy, "on_exception", self._on_exception)
        patch(self._patches, trainer.strategy, "setup", self._set_up_strategy)
        patch(self._patches, trainer.strategy, "setup_optimizers", self._set_up_optimizers)
        patch(self._patches, trainer.strategy, "load_model_state_dict", self._load_model)
        patch(self._patches, trainer.strategy, "load_optimizer_state_dict", self._load_optimizers)
        patch(self._patches, trainer.strategy, "lightning_module_state_dict", self._model_state)
        patch(self._patches, trainer.strategy, "save_checkpoint", self._save_checkpoint)

    def close(self, error: BaseException | None = None) -> None:
        """End the run, which ``error`` may have done."""
        if self.closed:
            return
        self.closed = True
        with closing(self._journal), device_asserts.unless_lost(error):
            self._patches.close()
            self._stop_run(device_lost=error is not None and device_asserts.advise_if_lost(error))

    def follow_model(self) -> None:
        """A hook may have added modules, or halved the model, since it was set up."""
        assert self.run is not None and self._precision is not None
        self.run.state.refresh()
        if not self._precision.held and held_half_dtypes(self.run.state.tree):
            self._stop_run()
            self._precision = RunPrecision(self._trainer, ModuleTree(self._module), self._options, self._record)
            self._start_run()

    def _on_exception(self, original: Callable[[BaseException], None], exception: BaseException) -> None:
        self.close(exception)  # the callback is not told while the Tuner has put it aside
        original(exception)

    # Set-up

    def _convert_module(self, original: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        """The model is now complete and restored, and neither DDP nor an optimizer has seen it."""
        narrows = self._options.master_weights and isinstance(self._trainer.precision_plugin, HalfPrecision)
        with self._record.masters.narrowing(self._module) if narrows else nullcontext():
            module = original(module)
        tree = ModuleTree(self._module)
        support.check_model(tree)
        self._precision = RunPrecision(self._trainer, tree, self._options, self._record)
        return module

    def _set_up_strategy(self, original: Callable[[Trainer], None], trainer: Trainer) -> None:
        original(trainer)
        if self._precision is None:
            raise support.UnsupportedSetup(
                f"amp-recipes does not support {type(trainer.strategy).__name__}: its setup does not call the "
                "precision plugin's convert_module. Call super().setup(trainer) in it."
            )
        self._start_run()

    def _set_up_optimizers(self, original: Callable[[Trainer], None], trainer: Trainer) -> None:
        with nullcontext() if self._precision is None else self._precision.pins.plain_classes():
            original(trainer)

    def _start_run(self) -> None:
        trainer, precision, stack = self._trainer, self._precision, self._step_patches
        assert precision is not None
        self.run = run = Run(trainer, self._options, precision, self._journal)
        stack.callback(run.logs.drop)
        stack.enter_context(device_asserts.ordinary_errors(trainer.strategy.root_device))
        plugin = trainer.precision_plugin
        for stage in ("train", "val", "test", "predict"):
            patch(stack, plugin, f"{stage}_step_context", precision.step_context)
        if isinstance(plugin, HalfPrecision) and plugin.precision == "16-true":
            patch(stack, plugin, "convert_input", precision.convert_input)
        patch(stack, plugin, "backward", precision.backward)
        Stepping(run).install(stack, training=self._fitting)
        if run.ranks.size > 1:
            lightning_private.after_empty_evaluations(stack, trainer, run.join_evaluation)
        if not self._fitting:
            return
        support.check_optimizers(trainer, masters=precision.masters is not None)
        if lightning_private.detects_anomalies(trainer):
            rank_zero_warn(
                "detect_anomaly=True no longer raises on NaN gradients: the guard handles them. Turn it off."
            )
        if precision.masters is not None and run.ranks.size > 1:
            run.ranks.broadcast(precision.masters.tensors(self._module))  # DDP has shared only the rounded values
        if precision.held:
            feed_averaged_models(stack, trainer, precision.masters)

    def _stop_run(self, *, device_lost: bool = False) -> None:
        """The tensors of a lost device are left as they are. The record has the scale as of its last change."""
        self._step_patches.close()
        if not device_lost:
            self._note_scale()
            if self._precision is not None:
                self._precision.remove()
        self.run = self._precision = None

    def _note_scale(self) -> None:
        if self._precision is not None and self._precision.scale is not None:
            self._record.loss_scale = self._precision.scale.state_dict()

    # Checkpoints

    def _load_model(self, original: Callable[..., None], loaded: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        checkpoint.read(self._record, loaded, resuming=self._fitting)
        if self.run is not None:  # the Tuner goes back to where it began
            self.run.precision.follow_record()
            self.run.updates.check.take_pending()
        original(loaded, *args, **kwargs)
        if self._options.master_weights:
            widen_averaged_models(self._trainer)  # their state is loaded next
            weights = checkpoint.trained_weights(loaded) if self._fitting else loaded["state_dict"]
            self._record.masters.offer_state(self._module, weights)

    def _load_optimizers(self, original: Callable[[dict[str, Any]], None], loaded: dict[str, Any]) -> None:
        """An optimizer casts the state that it loads to its weights' dtype, so show it the masters."""
        masters = self._precision.masters if self._precision else None
        with ExitStack() as stack:
            for optimizer in self._trainer.optimizers if masters is not None else ():
                half = [p for p in parameters_of([optimizer]) if p.dtype in HALF_DTYPES and p.requires_grad]
                stack.enter_context(self._record.masters.in_optimizer(optimizer, half))
            original(loaded)

    def _model_state(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self.run is not None:
            self.run.updates.check.force()
        state = original()
        if self._options.master_weights:
            self._record.masters.fill_state(self._module, state)
        return state

    def _save_checkpoint(
        self, original: Callable[..., None], saved: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._note_scale()
        saved[checkpoint.KEY] = self._record.state_dict()
        original(saved, filepath, *args, **kwargs)
        if self.run is not None:
            self.run.updates.check.checkpoints.append(str(filepath))
