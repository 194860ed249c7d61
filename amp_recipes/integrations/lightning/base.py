"""What the public callbacks share: they bring their options to one session, and show its record."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from typing_extensions import override

from amp_recipes.integrations.lightning import checkpoint, spawn
from amp_recipes.integrations.lightning.attachment import Attachment
from amp_recipes.integrations.lightning.package import EitherCallback
from amp_recipes.run import options
from amp_recipes.run.run_state import RunState
from amp_recipes.run.shows_record import ShowsRecord
from amp_recipes.run.support import UnsupportedSetup


class GuardCallback(ShowsRecord, EitherCallback):
    """The first of these among a Trainer's callbacks attaches the session for all of them."""

    _attachment: Attachment | None = None

    def __init__(self, given: Mapping[str, Any], unknown: Iterable[str], **abilities: bool) -> None:
        self._options = {**options.checked(type(self).__name__, given, unknown), **abilities}
        self._record = RunState()
        self._token = spawn.register(self)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        guards = _guards_of(trainer)
        if guards[0] is not self:
            return
        self._close()
        if self._record.model is not None and self._record.model() is not pl_module:
            self._record = RunState()  # another model starts afresh
        for guard in guards:
            guard._record = self._record
        chosen = options.merged(guard._options for guard in guards)
        self._attachment = Attachment(trainer, chosen, self._record, list(guards))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close(exception)

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_if_added_late(trainer)

    on_test_start = on_predict_start = on_train_start

    @override
    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._attachment is not None and self._attachment.session.running:
            self._attachment.session.begin_sanity_check()

    @override
    def on_sanity_check_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._attachment is not None and self._attachment.session.running:
            self._attachment.session.end_sanity_check()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_if_added_late(trainer)
        if self._attachment is not None:
            self._attachment.session.check_weights()  # a collective, which a rank without batches would miss

    @override
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._attachment is not None:
            self._attachment.follow_model()
            self._attachment.check_logged()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._attachment is not None:
            self._attachment.session.check_weights()
            self._attachment.check_logged()
            self._attachment.session.journal.status(max(trainer.global_step - 1, 0))

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._attachment is not None and self._attachment.session.running:
            self._attachment.session.pool_evaluation()

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The epoch's own hooks have run by now, which they have not in ``on_validation_epoch_end``."""
        if self._attachment is not None:
            self._attachment.check_logged()

    on_test_end = on_validation_end

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, saved: dict[str, Any]) -> None:
        if (self._attachment is None or self._attachment.session.closed) and _guards_of(trainer)[0] is self:
            checkpoint.write_after_run(self._record, pl_module, saved)

    def on_after_setup(self, **_: Any) -> None:
        """A hook of Fabric's."""
        self._refuse("Fabric", "guard = attach(fabric, model), before fabric.setup")

    on_after_optimizer_step = on_after_setup  # Fabric's setup_module calls no hook

    def on_init_end(self, *_: Any, **__: Any) -> None:
        """A hook of transformers' Trainer."""
        self._refuse("transformers.Trainer", "attach(trainer)")

    def _refuse_if_added_late(self, trainer: Trainer) -> None:
        if not any(guard._attachment for guard in _guards_of(trainer)):
            raise UnsupportedSetup(
                f"{type(self).__name__} was added after the Trainer was set up, and would guard nothing. "
                "Pass it in Trainer(callbacks=...), or return it from the model's configure_callbacks."
            )

    def _refuse(self, host: str, line: str) -> None:
        raise UnsupportedSetup(
            f"{type(self).__name__} is a callback for Lightning's Trainer, and would guard nothing under {host}. "
            f"Take it out of the callbacks, and write: from amp_recipes import attach; {line}."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_attachment": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._token = spawn.register(self, state.get("_token"))  # a copy must not get its original's results

    def _close(self, error: BaseException | None = None) -> None:
        attachment = self._attachment
        self._attachment = None
        if attachment is not None:
            attachment.close(error)


def _guards_of(trainer: Trainer) -> list[GuardCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, GuardCallback)]  # type: ignore[attr-defined]
