"""A guard for accelerate. The Accelerator takes the guard's scaler, and so scales, steps and saves through it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from typing_extensions import override

from amp_recipes.distributed.zero import Zero
from amp_recipes.incident import UsageError
from amp_recipes.integrations.hosted import HostedGuard, dtype_named, refuse_second_guard
from amp_recipes.precision.masters.optimizer_state import loading_whole
from amp_recipes.run.support import UnsupportedSetup, check_framework, refuse, wrapper_of
from amp_recipes.torch_hooks.patching import patch
from amp_recipes.torch_hooks.private_compile import never_compiled
from amp_recipes.torch_hooks.private_deepspeed import is_engine

if TYPE_CHECKING:
    from accelerate import Accelerator

_NAMES = {"FSDP": "FSDP1", "MEGATRON_LM": "Megatron-LM"}


class AccelerateGuard(HostedGuard):
    """What it uses that accelerate does not document is tested in `tests/integrations/test_undocumented.py`.

    Attributes:
        on_refusal: If it is set, a refusal that comes only in ``prepare`` goes to it, and the guard closes.
    """

    on_refusal: Callable[[UnsupportedSetup], None] | None = None

    def __init__(self, accelerator: Accelerator, model: nn.Module, options: Mapping[str, Any]) -> None:
        self._accelerator = accelerator
        self._refuse_unsupported(model)
        self._set_up(
            model,
            self._computes_in(),
            options,
            scaler=accelerator.scaler,
            directory=self._output_directory(),
            together=True,
        )
        self._replace(accelerator, "scaler", self.scaler)
        self._hooks.callback(self._give_scaler_back)
        self._patch(accelerator, "prepare_model", self._prepare_model)
        self._patch(accelerator, "prepare_optimizer", self._prepare_optimizer)
        self._patch(accelerator, "prepare", self._prepare)
        self._patch(accelerator, "unscale_gradients", self._unscale_gradients)
        self._patch(accelerator, "autocast", self._autocast)
        self._patch(accelerator, "accumulate", self._accumulate)
        self._patch(accelerator, "save_model", self._save_model)
        self._patch(accelerator, "load_state", self._load_state)
        self._patch(
            accelerator, "log", lambda log, values, *args, **kwargs: log(self._with_counters(values), *args, **kwargs)
        )
        self._patch(accelerator, "save_state", self._save_state)

    def _output_directory(self) -> str | None:
        return self._accelerator.project_dir

    @override
    def _loss_factor(self) -> int:
        return int(self._accelerator.gradient_accumulation_steps)

    @override
    @never_compiled
    def _train_batch(self, *call: Any) -> Any:
        """Under DeepSpeed ``accelerator.backward`` makes the update too, which must wait until the batch is over."""
        zero = self._session.parallel
        if not isinstance(zero, Zero) or self._session.current is not None:
            return super()._train_batch(*call)
        ends_window = self._accelerator.sync_gradients
        zero.engine.set_gradient_accumulation_boundary(ends_window)
        result = super()._train_batch(*call)
        if ends_window and (zero.has_latest or self.skipped):
            zero.engine.step()
        return result

    @override
    def _save_at_stop(self) -> str | None:
        """It stays out of the numbered checkpoints, from whose numbers a script may tell its epoch."""
        accelerator = self._accelerator
        project = accelerator.project_configuration
        if project.automatic_checkpoint_naming:
            path = self._name_at_stop(project.project_dir)
        else:
            path = self._path_at_stop(accelerator.project_dir)
        if path is None:
            return None
        accelerator.project_configuration = replace(project, automatic_checkpoint_naming=False)
        try:
            accelerator.save_state(path)
        finally:
            accelerator.project_configuration = project
        return path

    def _computes_in(self) -> torch.dtype:
        """accelerate ignores fp16 on a CPU."""
        return dtype_named(self._accelerator.mixed_precision) if self._accelerator.native_amp else torch.float32

    def _refuse_unsupported(self, model: nn.Module) -> None:
        accelerator = self._accelerator
        kind = "" if self._shards_in_prepare() else accelerator.distributed_type.name
        ways_out = "Use one device, DDP, FSDP2 or DeepSpeed's ZeRO, in fp16, bf16 or fp32."
        check_framework([_NAMES.get(kind, kind), accelerator.mixed_precision], ways_out)
        refuse_second_guard(accelerator, "prepare_model")
        if accelerator._optimizers or self._is_prepared(model):
            raise UsageError(
                "attach came too late: the model or an optimizer is prepared already, and would step without the "
                "guard. Call it before accelerator.prepare(...), or before trainer.train()."
            )

    def _is_prepared(self, model: nn.Module) -> bool:
        return isinstance(model, nn.Module) and any(
            vars(part).get("_is_accelerate_prepared") for part in model.modules()
        )

    def _shards_in_prepare(self) -> bool:
        """FSDP2 and DeepSpeed take the model there, and ``prepare_model`` is not called."""
        return self._accelerator.is_fsdp2 or self._accelerator.distributed_type.name == "DEEPSPEED"

    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._shards_in_prepare() and any(isinstance(arg, nn.Module) and self._holds(arg) for arg in args)):
            return original(*args, **kwargs)
        self._stop()
        prepared = original(*args, **kwargs)
        engine = next(filter(is_engine, prepared if len(args) > 1 else [prepared]), None)
        try:
            if engine is None:
                self._start(self._model, None, self._computes_in())
            else:
                self._start_engine(engine)
        except UnsupportedSetup as refusal:
            if self.on_refusal is None:
                raise
            self.on_refusal(refusal)
            self.close()
        return prepared

    def _start_engine(self, engine: Any) -> None:
        def backward(original: Callable[..., None], loss: Any, sync_gradients: bool = True, **kwargs: Any) -> None:
            if self._session.current is None:
                original(loss, sync_gradients, **kwargs)
            else:
                engine.backward(loss, **kwargs)

        if not self._is_whole(engine):
            refuse("DeepSpeed around a part of the model", "Give attach and prepare the same model.")
        self._start(engine, None, self._dtype)
        zero = self._session.parallel
        assert isinstance(zero, Zero)
        patch(zero.hooks, self._accelerator.deepspeed_engine_wrapped, "backward", backward)

    def _prepare_model(self, original: Callable[..., nn.Module], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._holds(model):
            return original(model, *args, **kwargs)
        self._stop()
        prepared = original(model, *args, **kwargs)
        # The Trainer prepares the bare model again to evaluate it, and goes on training through the old wrapper.
        whole = prepared if self._is_whole(model) and prepared is not model else self._model
        self._start(whole, wrapper_of(whole), self._computes_in())
        return prepared

    def _prepare_optimizer(self, original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(optimizer, *args, **kwargs)
        if self._session.options.master_weights and prepared is not optimizer:
            self._hooks.enter_context(loading_whole(optimizer))
        return prepared

    def _unscale_gradients(self, _: Callable[..., None], optimizer: Any = None) -> None:
        """accelerate's own does nothing outside fp16 autocast, where fp16 weights have a scale all the same."""
        if not self.scaler.is_enabled():
            return
        given = self._accelerator._optimizers if optimizer is None else optimizer
        for each in given if isinstance(given, list | tuple) else [given]:
            while hasattr(each, "step_was_skipped"):
                each = each.optimizer
            self.scaler.unscale_(each)

    @contextmanager
    def _autocast(
        self, original: Callable[..., AbstractContextManager[None]], *args: Any, **kwargs: Any
    ) -> Iterator[None]:
        with original(*args, **kwargs), self._loop.region():
            yield

    def _accumulate(self, original: Callable[..., Any], *models: nn.Module) -> Any:
        if self._session.current is not None:
            raise UsageError(
                "accelerator.accumulate was called inside a protected function, and would count each replay as a "
                "batch. Put `with accelerator.accumulate(model):` around the call of that function."
            )
        return original(*models)

    def _give_scaler_back(self) -> None:
        for optimizer in self._accelerator._optimizers:
            optimizer.scaler = self._given_scaler

    def _save_model(
        self, original: Callable[..., None], model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._session.refuse_ruined_weights()
        original(model, save_directory, *args, **kwargs)
        self._save_pins(model, save_directory)

    def _save_state(
        self, original: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        accelerator = self._accelerator
        path = output_dir
        folder = None
        if accelerator.project_configuration.automatic_checkpoint_naming:  # which counts all that is in its folder
            folder = accelerator.project_dir
            path = f"{folder}/checkpoints/checkpoint_{accelerator.save_iteration}"
        with self._saving(path, folder=folder), self._state.without_optimizer_state():
            location = original(output_dir, *args, **kwargs)
            self._save_pins(self._model, location)
            self._save_remainders(location)
        return location

    def _load_state(self, original: Callable[..., Any], input_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        result = self._load_with_any_scaler(original, input_dir, *args, **kwargs)
        project = self._accelerator.project_configuration
        folder = project.project_dir if project.automatic_checkpoint_naming else None
        if input_dir is None:  # accelerate has taken the highest number
            numbered = Path(project.project_dir, "checkpoints").glob("checkpoint_*")
            input_dir = max(map(str, numbered), key=lambda path: (len(path), path), default=None)
        self._resumed_from(input_dir, folder=folder)
        return result

    def _load_with_any_scaler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except FileNotFoundError as error:
            if not str(error.filename).endswith("scaler.pt"):
                raise
        self._accelerator.scaler = None  # an unguarded run that had no scaler wrote this state
        try:
            return original(*args, **kwargs)
        finally:
            self._accelerator.scaler = self.scaler
