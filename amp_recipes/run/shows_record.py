"""The record, as a user reads it from a guard of any host."""

from torch import nn

from amp_recipes.incident import Incident, Status
from amp_recipes.numerics.module_tree import Scope, merge_pins
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.precision.pins.serving import is_part_of, pins_of_copy, pins_within
from amp_recipes.run.run_state import RunState


class ShowsRecord:
    """The attributes of every guard."""

    _record: RunState

    @property
    def incidents(self) -> list[Incident]:
        """Every incident so far, those of all ranks and of the run that was resumed included."""
        return self._record.incidents

    @property
    def fp32_modules(self) -> dict[str, Scope]:
        """The pinned modules: from path to scope, such as ``"all"``. ``keep_in_fp32`` takes it as it is."""
        return dict(self._record.fp32_modules)

    def fp32_modules_in(self, module: nn.Module) -> dict[str, Scope]:
        """Return the pins as paths in ``module``: a part or a copy of the model, a companion, or a merged model."""
        record = self._record
        model = None if record.model is None else record.model()
        for companion in record.companions.values():
            if model is not None and is_part_of(module, companion) and not is_part_of(module, model):
                as_copy = pins_of_copy(companion, model, record.fp32_modules)
                return pins_within(module, companion, merge_pins(pins_of(companion), as_copy))
        return pins_within(module, model, record.fp32_modules)

    @property
    def replaying(self) -> bool:
        """True while a batch runs for a second or later time. It is False exactly once for each batch."""
        return self._record.replaying

    @property
    def loss_is_high(self) -> bool:
        """Whether the loss is far above its usual level. Keep old checkpoints meanwhile."""
        return self._record.course.rise is not None

    def objective_changed(self) -> None:
        """Say that the losses so far are no guide to those to come, as when a curriculum returns to an earlier task.

        The guard forgets them, and never rolls back beyond this point. Call it on every rank.
        """
        self._record.forget_losses()

    @property
    def status(self) -> Status:
        """The loss scale and the totals."""
        return self._record.status()

    @property
    def scale_history(self) -> list[tuple[int, float]]:
        """The step and the new value of each change of the loss scale."""
        return list(self._record.scale_history)
