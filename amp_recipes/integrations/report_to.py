"""Show the incidents, the pins and the map of layers under transformers' ``report_to="tensorboard"``."""

from typing import Any

from typing_extensions import override

from amp_recipes.integrations.hosted import class_names
from amp_recipes.reporting.outputs import Dashboard, Output
from amp_recipes.reporting.redaction import redacted


class TrainersTensorBoard(Output):
    """The counters go through ``Trainer.log``. ``push_to_hub`` uploads these files, so messages are redacted."""

    name = "the Trainer's TensorBoard"

    def __init__(self, trainer: Any) -> None:
        # Not the Trainer itself, which holds the guard whose finalizer holds this.
        self._arguments = trainer.args, trainer.state, trainer.control
        callbacks = trainer.callback_handler.callbacks
        self._callback = next((c for c in callbacks if "transformers.TensorBoardCallback" in class_names(c)), None)

    @override
    def open(self) -> None:
        if self._callback is not None:
            self.dashboard = Dashboard(self._open_writer, wording=redacted)

    @override
    def log(self, step: int, scalars: dict[str, float]) -> None:
        pass

    @override
    def flush(self) -> None:
        if self._callback is not None and self._callback.tb_writer is not None:
            self._callback.tb_writer.flush()

    def _open_writer(self) -> Any:
        """The callback closes its writer when training ends, and opens another when it is given a row."""
        callback: Any = self._callback
        if callback.tb_writer is None:
            callback.on_log(*self._arguments, logs={})
        return callback.tb_writer
