"""Attach a session to a Trainer for one run. Every method that is replaced meanwhile is listed here.

Only objects of this Trainer are patched, never classes. Callback hooks would not do: none can run a step again, and
the Tuner suspends them. Three more are replaced for a moment in each step: the closure's ``closure`` and the results'
``log`` (`private.py`), and the scaler's ``step`` (`optimizer.py`). Manual optimization adds the scaler's methods and
the optimizers' ``step`` (`by_hand.py`). After a run, only the Trainer's ``save_checkpoint`` may stay replaced
(`checkpoint.py`). A DeepSpeed engine's are in `deepspeed.py`.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from amp_recipes.distributed.zero import Zero
from amp_recipes.engine.session import Session
from amp_recipes.incident import NumericsError
from amp_recipes.integrations.hosted import dtype_named, lightning_names, writes_one_file
from amp_recipes.integrations.lightning import checkpoint, private, spawn
from amp_recipes.integrations.lightning.averaging import feed_averaged_models, widen_averaged_models
from amp_recipes.integrations.lightning.ddp import TrainerDdp
from amp_recipes.integrations.lightning.deepspeed import follow_engine, zero_engine_of
from amp_recipes.integrations.lightning.host import TrainerHost
from amp_recipes.integrations.lightning.loggers import TrainerReporter
from amp_recipes.integrations.lightning.package import class_of
from amp_recipes.integrations.lightning.plugin_contexts import PluginContexts
from amp_recipes.integrations.lightning.stepping import Stepping
from amp_recipes.integrations.lightning.support import check_trainer, refuse_fp16_gradients
from amp_recipes.precision.masters.optimizer_state import loading_whole
from amp_recipes.run.options import Options
from amp_recipes.run.precision import half_weight_dtypes
from amp_recipes.run.remainder_files import read_remainders
from amp_recipes.run.run_state import RunState
from amp_recipes.run.support import UnsupportedSetup
from amp_recipes.torch_hooks.patching import patch


class Attachment:
    """Made in a callback's ``setup``, when the model may not exist yet, and closed in ``teardown``.

    Args:
        callbacks: The guard's, which share ``record``.
    """

    def __init__(self, trainer: Trainer, options: Options, record: RunState, callbacks: list[Callback]) -> None:
        check_trainer(trainer)
        self._trainer = trainer
        self._options = options
        self._record = record
        self._module = trainer.lightning_module
        self._fitting = trainer.state.fn == "fit"
        self._has_deepspeed = "DeepSpeedStrategy" in lightning_names(trainer.strategy)
        self._stopped_alone = False
        record.begin_run(self._module)
        self._host = TrainerHost(trainer, callbacks[0])
        self.session = Session(self._host, options, record, TrainerReporter(trainer, save_batches=options.save_batches))
        self.session.journal.note_usage(host_writes_pins=True)
        self._patches = ExitStack()
        self._step_patches = ExitStack()
        checkpoint.SavesAfterRun.remove(trainer)
        self._callback = callbacks[0]
        self._patch_set_up(self._patches)
        private.send_to_main_process(
            trainer, checkpoint.KEY, spawn.Parcel(callbacks, record), record.masters.fill_state
        )

    def _patch_set_up(self, stack: ExitStack) -> None:
        strategy = self._trainer.strategy
        patch(stack, strategy.precision_plugin, "convert_module", self._convert_module)
        patch(stack, strategy, "on_exception", self._on_exception)
        patch(stack, strategy, "setup", self._set_up_strategy)
        patch(stack, strategy, "setup_optimizers", self._set_up_optimizers)
        patch(stack, strategy, "load_model_state_dict", self._load_model)
        patch(stack, strategy, "load_optimizer_state_dict", self._load_optimizers)
        patch(stack, strategy, "lightning_module_state_dict", self._model_state)
        patch(stack, strategy, "save_checkpoint", self._save_checkpoint)

    def _patch_steps(self, stack: ExitStack) -> None:
        trainer = self._trainer
        strategy = self._trainer.strategy
        plugin = self._trainer.precision_plugin
        precision = self.session.precision
        contexts = PluginContexts(precision, strategy.root_device)
        steps = Stepping(trainer, self.session, host=self._host, patches=stack)
        self._logs = steps.logs
        stack.callback(steps.logs.drop)
        for stage in ("train", "val", "test", "predict"):
            patch(stack, plugin, f"{stage}_step_context", contexts.step_context)
        if class_of(plugin, "plugins.HalfPrecision"):
            patch(stack, plugin, "convert_input", contexts.convert_input)
        patch(stack, plugin, "backward", contexts.backward)
        for name in ("validation_step", "test_step", "predict_step"):
            patch(stack, strategy, name, steps.evaluation_step)
        if trainer.world_size > 1:
            patch(stack, strategy, "validation_step", self._validate_alone)
            private.after_empty_evaluations(stack, trainer, self._join_evaluation)  # the loops' `run`
        if not self._fitting:
            return
        private.guard_closures(stack, trainer, steps.automatic_step)  # the automatic loop's `_make_closure`
        private.guard_manual_steps(stack, trainer, steps.manual_step)  # the manual loop's `run`
        private.guard_schedulers(stack, trainer, steps.update_schedulers)  # the epoch loop's `update_lr_schedulers`
        patch(stack, strategy, "training_step", steps.training_step)
        patch(stack, strategy, "backward", steps.backward)
        patch(stack, plugin, "backward", steps.differentiate)
        if isinstance(self.session.parallel, Zero):
            return follow_engine(self.session, self.session.parallel)
        patch(stack, plugin, "optimizer_step", steps.optimizer_step)
        if precision.half_weight_dtypes:
            feed_averaged_models(stack, trainer, precision.masters)  # the averaging callbacks' transfers

    def close(self, error: BaseException | None = None) -> None:
        """End the run, which ``error`` may have done."""
        if self.session.closed:
            return
        with ExitStack() as stack:
            stack.callback(checkpoint.SavesAfterRun.install, self._trainer, self._callback, self._record)
            stack.callback(self.session.close, error)
            stack.callback(self._step_patches.close)
            stack.callback(self._patches.close)
            if isinstance(error, NumericsError):
                self._save_before_stop(error)

    def follow_model(self) -> None:
        """A hook may have added modules, or halved the model, since it was set up."""
        session = self.session
        session.state.refresh()
        if not session.precision.half_weight_dtypes and half_weight_dtypes(session.state.tree):
            self._step_patches.close()
            session.stop()
            self._prepare()
            self._start()

    def check_logged(self) -> None:
        """A collective. The two batches of a sanity check may well lack a class."""
        stage = self._trainer.state.stage
        if self.session.running and stage is not None and stage.value not in ("sanity_check", "predict"):
            self.session.check_logged(stage.value, self._logs.not_from_steps(self._trainer.callback_metrics))

    def _join_evaluation(self) -> None:
        """A rank that had no batches still joins the collectives that end an evaluation."""
        if self.session.running and not self._host.tuning:
            self.session.check_weights()
            self.session.pool_evaluation()
            self.check_logged()

    def _on_exception(self, original: Callable[[BaseException], None], exception: BaseException) -> None:
        self.close(exception)  # the callback is not told while the Tuner has put it aside
        original(exception)

    # Set-up

    def _convert_module(self, original: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        """The model is now complete and restored, and neither DDP nor an optimizer has seen it."""
        narrows = self._options.master_weights and class_of(self._trainer.precision_plugin, "plugins.HalfPrecision")
        with self._record.masters.narrowing(self._module) if narrows else nullcontext():
            module = original(module)
        if not self._has_deepspeed:  # which casts the weights once more, and then takes them
            self._prepare()
        return module

    def _set_up_strategy(self, original: Callable[[Trainer], None], trainer: Trainer) -> None:
        original(trainer)
        if self._has_deepspeed:
            self._prepare()
        if not self.session.prepared:
            raise UnsupportedSetup(
                f"amp-recipes does not support {type(trainer.strategy).__name__}: its setup does not call the "
                "precision plugin's convert_module. Call super().setup(trainer) in it."
            )
        self._start()

    def _set_up_optimizers(self, original: Callable[[Trainer], None], trainer: Trainer) -> None:
        with self.session.precision.pins.plain_classes() if self.session.prepared else nullcontext():
            original(trainer)

    def _prepare(self) -> None:
        dtype = dtype_named(str(self._trainer.precision))
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        model = zero_engine_of(self._trainer) or self._module
        self.session.prepare(model, dtype, scaler=scaler, trains=self._fitting, wrap_root=False)

    def _start(self) -> None:
        trainer = self._trainer
        session = self.session
        masters = session.precision.masters
        model = trainer.strategy.model
        ddp = TrainerDdp(trainer, model, session.precision.pins) if isinstance(model, DistributedDataParallel) else None
        device = trainer.strategy.root_device
        zero = Zero(model, device) if zero_engine_of(trainer) else None
        together = trainer.world_size > 1
        session.start(device, together=together, ddp=zero or ddp, constants=private.MODULE_CONSTANTS)
        self._patch_steps(self._step_patches)
        if not self._fitting:
            return
        if masters is None:
            refuse_fp16_gradients(trainer)
        session.check_optimizers()
        if private.detects_anomalies(trainer):
            rank_zero_warn(
                "detect_anomaly=True no longer raises on NaN gradients: the guard handles them. Turn it off."
            )
        if masters is not None and together and not session.parallel.is_sharded:
            session.parallel.ranks.broadcast(masters.tensors(self._module))  # DDP has shared only the rounded values

    # Checkpoints

    def _validate_alone(self, original: Callable[..., Any], *args: Any) -> Any:
        """The other ranks do not know of a stop that is raised here, and would never join a save."""
        try:
            return original(*args)
        except NumericsError:
            self._stopped_alone = True
            raise

    def _save_before_stop(self, error: NumericsError) -> None:
        trainer: Any = self._trainer
        if self._fitting and not (self._stopped_alone or trainer.fast_dev_run):
            self.session.save_before_stop(error, partial(checkpoint.save_at_stop, trainer))

    def _load_model(self, original: Callable[..., None], loaded: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        checkpoint.read(self._record, loaded, resuming=self._fitting)
        if self._fitting:
            self.session.journal.resume()
        self.session.follow_record()  # the Tuner goes back to where it began
        original(loaded, *args, **kwargs)
        if self._fitting and self._trainer.ckpt_path:
            self.session.resumed_from(self._trainer.ckpt_path, self._module, step=loaded.get("global_step", 0))
            read_remainders(self._record, self._module, self._trainer.ckpt_path)
        if self._options.master_weights and "state_dict" in loaded:  # a sharded one has gone straight to the model
            widen_averaged_models(self._trainer)  # their state is loaded next
            weights = checkpoint.trained_weights(loaded) if self._fitting else loaded["state_dict"]
            self._record.masters.offer_state(self._module, weights)

    def _load_optimizers(self, original: Callable[[dict[str, Any]], None], loaded: dict[str, Any]) -> None:
        has_masters = self.session.prepared and self.session.precision.masters is not None
        with ExitStack() as stack:
            for optimizer in self._trainer.optimizers if has_masters else ():
                stack.enter_context(loading_whole(optimizer))
            original(loaded)

    def _model_state(self, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        self.session.check_weights()
        state = original()
        if self._options.master_weights:
            self._record.masters.fill_state(self._module, state)
        return state

    def _save_checkpoint(
        self, original: Callable[..., None], saved: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        session = self.session
        one_file = writes_one_file(self._trainer.strategy)
        with session.saving(filepath, one_file=one_file) if session.running else nullcontext(filepath) as path:
            saved[checkpoint.KEY] = session.state_dict()
            original(saved, path, *args, **kwargs)
            checkpoint.write_remainders(self._record, self._trainer, path)
        checkpoint.write_pins(self._trainer, self._record, filepath)
