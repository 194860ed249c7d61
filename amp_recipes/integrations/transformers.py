"""A guard for transformers' Trainer and its subclasses. Their updates and checkpoints go through accelerate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from amp_recipes.engine.saves import finish_checkpoints
from amp_recipes.integrations.accelerate import AccelerateGuard
from amp_recipes.integrations.report_to import TrainersTensorBoard
from amp_recipes.run.support import check_framework, refuse, wrapper_of
from amp_recipes.torch_hooks.patching import assigned

if TYPE_CHECKING:
    from transformers import Trainer

_OWN_FILE = "amp_recipes.pt"  # outside fp16, where an unguarded Trainer could not resume beside a scaler.pt
_OWN_FOLDER = "_amp_recipes"  # push_to_hub uploads all of output_dir but "_*" and "checkpoint-*"


class TrainerGuard(AccelerateGuard):
    """A ``TrainerCallback`` would not do: it sees neither the batch nor the loss."""

    def __init__(self, trainer: Trainer, options: Mapping[str, Any]) -> None:
        self._trainer: Any = trainer
        if trainer.args.n_gpu > 1:
            ways_out = "Use DDP, by starting the script with torchrun, or one device, as with CUDA_VISIBLE_DEVICES=0."
            check_framework(["nn.DataParallel"], ways_out)
        if (name := getattr(trainer.args.optim, "value", trainer.args.optim)).endswith(("_layerwise", "lomo")):
            reason = "it updates the weights inside the backward pass, before any check"
            refuse(f"optim={name!r}", "Use an optimizer that steps after that pass.", reason)
        model: Any = trainer.model
        log_dir = self._out_of_uploads(options.get("log_dir"))
        super().__init__(trainer.accelerator, model, {**options, "log_dir": log_dir})
        if log_dir != options.get("log_dir"):
            self._session.journal.say(0, f"push_to_hub would upload log_dir, so the guard writes to {log_dir} instead.")
        arguments = trainer.args  # the host outlives the guard, and must not hold the Trainer
        self._host.checkpoints.stays = lambda _: not arguments.save_total_limit
        self.scaler.sees_direct_steps = False  # outside `train`, the model may be in another loop
        self._session.journal.reporter.add_output(TrainersTensorBoard(trainer))
        self._cast_for_evaluation = False
        self._latest_loss: Tensor | float = math.nan
        self._patch(trainer, "train", self._train)
        self._patch(trainer.callback_handler, "on_epoch_begin", self._begin_epoch)
        self._patch(trainer.callback_handler, "on_train_end", self._end_training)
        self._patch(trainer, "training_step", self._training_step)
        self._patch(trainer, "prediction_step", self._prediction_step)
        self._patch(trainer, "evaluation_loop", self._evaluation_loop)
        self._patch(trainer, "save_model", self._save_trainers_model)
        self._patch(trainer, "_save_checkpoint", self._save_checkpoint)
        self._patch(trainer, "_save_scaler", self._save_scaler)
        self._patch(trainer, "_load_scaler", self._load_scaler)
        self._patch(trainer, "log", self._log)

    @override
    def _output_directory(self) -> str | None:
        return str(Path(self._trainer.args.output_dir, _OWN_FOLDER))

    def _out_of_uploads(self, log_dir: Any) -> Any:
        """Return ``log_dir``, or another if ``push_to_hub`` would upload it."""
        output_dir = Path(self._trainer.args.output_dir)
        if log_dir is None or "://" in str(log_dir) or not Path(log_dir).resolve().is_relative_to(output_dir.resolve()):
            return log_dir
        inner = Path(log_dir).resolve().relative_to(output_dir.resolve())
        return log_dir if str(inner).startswith("_") else output_dir / _OWN_FOLDER / inner

    @override
    def _loss_factor(self) -> int:
        """The Trainer divides by the batches of this update, or by their tokens, which comes to about the same."""
        by_accelerate = 1 if self._trainer.is_deepspeed_enabled else super()._loss_factor()
        return by_accelerate * getattr(self._trainer, "current_gradient_accumulation_steps", 1)

    @override
    def _save_at_stop(self) -> str | None:
        trainer = self._trainer
        if trainer.args.save_strategy == "no" or not trainer.is_in_train:
            return None
        if not self._host.checkpoints.has_step(trainer.state.global_step):
            trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)
        return self._host.checkpoints.newest_path

    @override
    def _is_prepared(self, model: nn.Module) -> bool:
        return False  # an evaluation prepares it, and does no harm

    @override
    def _prepare(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._follow_model_init(args)
        return super()._prepare(original, *args, **kwargs)

    @override
    def _prepare_model(self, original: Callable[..., nn.Module], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._follow_model_init([model])
        return super()._prepare_model(original, model, *args, **kwargs)

    def _follow_model_init(self, prepared: Iterable[Any]) -> None:
        """Start afresh if it has made another model."""
        model = self._trainer.model
        if any(each is model for each in prepared) and not self._is_whole(model):
            self._stop()
            self._record.start_afresh()
            self._start(model, None, self._dtype)

    def _train(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A script that only calls ``attach`` never closes its guard, so the run ends here."""
        try:
            with assigned(self.scaler, sees_direct_steps=True):
                output = original(*args, **kwargs)
            self._session.precision.keep_pins()
            return output
        except BaseException as error:
            self._session.journal.reporter.ended_by(error)
            raise
        finally:
            finish_checkpoints(self._host, self._session.journal)
            self._session.journal.summarise()

    def _end_training(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Check the last update before the callbacks, which may save or upload the model."""
        self._session.check_weights()
        self._session.journal.reporter.draw()  # while the Trainer's TensorBoard is open
        return original(*args, **kwargs)

    def _begin_epoch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A resumed epoch begins where it was left, which the Trainer tells only as a fraction."""
        trainer = self._trainer
        done = 0
        with suppress(TypeError):  # a stream has no length
            done = round((trainer.state.epoch or 0) % 1 * len(trainer.callback_handler.train_dataloader))
        self._host.epoch_start = self._record.batches - (0 if trainer.args.ignore_data_skip else done)
        return original(*args, **kwargs)

    def _training_step(
        self, original: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._host.step = self._trainer.state.global_step
        self._host.epoch = int(self._trainer.state.epoch or 0)
        self._host.planned_steps = self._trainer.state.max_steps

        def training_step(inputs: Any) -> Tensor:
            return original(model, inputs, *args, **kwargs)

        loss = self.run(training_step, inputs)
        if loss is None:
            loss = torch.tensor(math.nan, device=self._trainer.args.device)
        if self._trainer.args.logging_nan_inf_filter:  # which would log a skipped batch as a loss of about zero
            loss = loss.where(loss.isfinite(), self._latest_loss)
            self._latest_loss = loss
        return loss

    def _prediction_step(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._cast_for_evaluation:
            self._cast_for_evaluation = False
            self._start(model, wrapper_of(self._trainer.model_wrapped), self._dtype)
        labels = None

        def prediction_step(inputs: Any) -> Any:
            nonlocal labels  # they are no result, and may hold NaN by design
            loss, logits, labels = original(model, inputs, *args, **kwargs)
            return loss, logits

        return *self.evaluate(prediction_step, inputs), labels

    def _evaluation_loop(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        casts = trainer.args.fp16_full_eval or trainer.args.bf16_full_eval
        if casts and not (trainer.is_in_train or self._shards_in_prepare()):
            self._stop()
            self._cast_for_evaluation = True
        stage = "predict" if kwargs.get("description") == "Prediction" else "validate"
        self._host.stage = stage
        self._host.evaluated = 0
        output = original(*args, **kwargs)
        with self._saving_if_stopped():
            self._session.pool_evaluation()
            self._session.check_logged(stage, output.metrics or {})
        if not trainer.is_in_train:
            self._session.precision.keep_pins()
        return output

    def _save_trainers_model(
        self, original: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """The pins come first, since the Trainer may upload the folder before it returns."""
        self._session.refuse_ruined_weights()
        self._save_pins(self._model, output_dir or self._trainer.args.output_dir)
        original(output_dir, *args, **kwargs)

    def _save_checkpoint(
        self, original: Callable[..., None], model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._host.step = self._trainer.state.global_step
        path = Path(self._trainer._get_output_dir(trial=trial), f"checkpoint-{self._host.step}")
        with self._saving(path, folder=self._output_directory()):
            original(model, trial, *args, **kwargs)

    def _save_scaler(self, original: Callable[[str], None], folder: str) -> None:
        with self._without_incidents_if_pushed(), self._state.without_optimizer_state():
            if self._given_scaler is not None:
                original(folder)
            elif self._trainer.args.should_save:
                torch.save(self.state_dict(), Path(folder, _OWN_FILE))
        self._save_remainders(folder)

    @contextmanager
    def _without_incidents_if_pushed(self) -> Iterator[None]:
        """Two hub strategies upload a checkpoint whole, and an incident names local files and tells of the data."""
        arguments = self._trainer.args
        incidents = self._record.incidents
        if arguments.push_to_hub and arguments.hub_strategy in ("checkpoint", "all_checkpoints"):
            self._record.incidents = []
        try:
            yield
        finally:
            self._record.incidents = incidents

    def _load_scaler(self, original: Callable[..., None], folder: str | None) -> None:
        if folder is not None and Path(folder, _OWN_FILE).exists():
            self.load_state_dict(torch.load(Path(folder, _OWN_FILE), weights_only=True))
        else:
            original(folder)
        if folder is not None:
            self._resumed_from(folder, folder=self._output_directory())

    def _log(self, original: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" not in logs and "train_loss" not in logs:
            return original(logs, *args, **kwargs)
        original(row := self._with_counters(logs), *args, **kwargs)
        # The Trainer adds to the row, and returns it from train().
        logs.update({name: value for name, value in row.items() if not name.startswith("amp/")})
