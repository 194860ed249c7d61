"""What the public callbacks share: they bring their options to one engine, and show its record."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from amp_recipes.guard import options
from amp_recipes.guard.record import Record
from amp_recipes.integrations.lightning import checkpoint
from amp_recipes.integrations.lightning.attachment import Engine
from amp_recipes.integrations.lightning.private import send_to_main_process
from amp_recipes.integrations.lightning.support import UnsupportedSetup
from amp_recipes.numerics.incident import Incident, Status
from amp_recipes.numerics.module_tree import Scope

_by_token: weakref.WeakValueDictionary[str, GuardCallback] = weakref.WeakValueDictionary()


class GuardCallback(Callback):
    """The first of these among a Trainer's callbacks runs the engine for all of them."""

    def __init__(self, given: Mapping[str, Any], unknown: Iterable[str], **abilities: bool) -> None:
        self._options = {**options.checked(type(self).__name__, given, unknown), **abilities}
        self._record = Record()
        self._engine: Engine | None = None
        self._token = uuid.uuid4().hex
        _by_token[self._token] = self

    @property
    def incidents(self) -> list[Incident]:
        """Every incident so far, those of all ranks and of the run that was resumed included."""
        return self._record.incidents

    @property
    def fp32_modules(self) -> dict[str, Scope]:
        """The pinned modules: from path to scope, ``"own"`` or ``"all"``. ``keep_in_fp32`` takes it as it is."""
        return dict(self._record.fp32_modules)

    @property
    def replaying(self) -> bool:
        """True while a batch runs for a second or later time. It is False exactly once for each batch."""
        return self._record.replaying

    @property
    def status(self) -> Status:
        """The loss scale and the totals."""
        return self._record.status()

    @property
    def scale_history(self) -> list[tuple[int, float]]:
        """The step and the new value of each change of the loss scale."""
        return list(self._record.scale_history)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        guards = _guards_of(trainer)
        if guards[0] is not self:
            return
        self._close()
        if self._record.model is not None and self._record.model() is not pl_module:
            self._record = Record()  # another model starts afresh
        for guard in guards:
            guard._record = self._record
        self._engine = Engine(trainer, options.merged(guard._options for guard in guards), self._record, self)
        record, tokens = self._record, [guard._token for guard in guards]
        send_to_main_process(trainer, checkpoint.KEY, _Parcel(tokens, record), record.masters.fill_state)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(exception)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not any(guard._engine for guard in _guards_of(trainer)):
            raise UnsupportedSetup(
                f"{type(self).__name__} was added after the Trainer was set up, and would guard nothing. "
                "Pass it in Trainer(callbacks=...), or return it from the model's configure_callbacks."
            )

    on_test_start = on_predict_start = on_train_start

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)
        if self._engine is not None and self._engine.run is not None:
            self._engine.run.updates.check.force()  # a collective, which a rank without batches would miss

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is not None:
            self._engine.follow_model()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is not None and self._engine.run is not None:
            self._engine.run.updates.check.force()
            self._engine.run.journal.status(max(trainer.global_step - 1, 0))

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._engine is not None and self._engine.run is not None:
            self._engine.run.share_evaluation()

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, saved: dict[str, Any]) -> None:
        if (self._engine is None or self._engine.closed) and _guards_of(trainer)[0] is self:
            checkpoint.write_after_run(self._record, pl_module, saved)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": None}

    def _close(self, error: BaseException | None = None) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close(error)


def _guards_of(trainer: Trainer) -> list[GuardCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, GuardCallback)]  # type: ignore[attr-defined]


class _Parcel:
    """Carries a spawned worker's record home. The main process calls no hook, so being unpickled there delivers it."""

    def __init__(self, tokens: list[str], record: Record) -> None:
        self._contents = (tokens, record)

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


def _deliver(tokens: list[str], record: Record) -> None:
    for token in tokens:
        if (guard := _by_token.get(token)) is not None:
            guard._record = record
