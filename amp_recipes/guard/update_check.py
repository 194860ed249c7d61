"""Check the weights after each update, without a read of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.guard.journal import Journal
from amp_recipes.guard.precision import RunPrecision
from amp_recipes.numerics import finite
from amp_recipes.numerics.diagnosis.messages import write_incident
from amp_recipes.numerics.diagnosis.outcome import Outcome
from amp_recipes.numerics.diagnosis.verdict import Verdict
from amp_recipes.numerics.gradients import parameters_of
from amp_recipes.numerics.incident import Action, Cause
from amp_recipes.numerics.ranks import Ranks
from amp_recipes.numerics.tracing.origin import Birth, Origin, Site

# The optimizer's state is larger than the weights, and overflows only when a gradient's square does.
_HUGE_GRADIENT = 1e15
_STATE_EVERY = 100


class UpdateCheck:
    """The check's result rides on the next step's first read, and is forced before a checkpoint or an evaluation.

    Attributes:
        gradient_size: A rough size of the latest gradients.
        checkpoints: The paths that were saved, in order.
    """

    def __init__(self, trainer: Trainer, precision: RunPrecision, journal: Journal) -> None:
        self._trainer, self._precision, self._journal = trainer, precision, journal
        self.gradient_size = 0.0
        self.checkpoints: list[str] = [str(trainer.ckpt_path)] if trainer.ckpt_path else []
        self._ranks = Ranks(trainer.strategy.root_device, together=trainer.world_size > 1)
        self._pending: list[Tensor] = []
        self._updates = self._step = 0
        self._state_checked = True
        self._bad_before: set[int] = set()

    def before_training(self) -> None:
        """Weights that are non-finite already are not the optimizer's doing, and may be so by design."""
        weights = list(self._precision.pins.tree.root.parameters())
        (total,) = Ranks(self._trainer.strategy.root_device).poll(finite.witnesses(weights))
        self._bad_before = set() if math.isfinite(total) else {id(w) for w in weights if not finite.is_finite(w)}

    def after_update(self, optimizer: Optimizer) -> None:
        weights = [w for w in parameters_of([optimizer]) if w.grad is not None and id(w) not in self._bad_before]
        half_state = bool(self._precision.held) and self._precision.masters is None
        self._state_checked = half_state or self._updates % _STATE_EVERY == 0 or self.gradient_size > _HUGE_GRADIENT
        if self._state_checked:
            weights += [tensor for _, _, tensor in self._state_of(optimizer)]
        self._pending += finite.witnesses(weights)
        self._updates, self._step = self._updates + 1, self._trainer.global_step

    def take_pending(self) -> list[Tensor]:
        """Scalars to be summed with the next read, and handed to :meth:`confirm`."""
        pending, self._pending = self._pending, []
        return pending

    def force(self) -> None:
        """Check now. A collective, if an update has come since the last check."""
        if not self._pending and self._state_checked:
            return
        pending = self.take_pending()
        if not self._state_checked:
            state = (tensor for optimizer in self._trainer.optimizers for _, _, tensor in self._state_of(optimizer))
            pending, self._state_checked = pending + finite.witnesses(state), True
        self.confirm(*self._ranks.poll(pending))

    def confirm(self, total: float) -> None:
        """Stop the run if an update has spoilt anything. ``total`` is the sum over all ranks, which all stop."""
        if math.isfinite(total) or self._journal.tuning:
            return
        for rank, found in enumerate(self._ranks.gather(self._first_spoilt())):
            if found is not None:
                self._stop(found, rank)

    def _first_spoilt(self) -> Origin | None:
        names = {id(tensor): (path, name) for path, name, tensor in self._precision.pins.tree.named_state()}
        for optimizer in self._trainer.optimizers:
            weights = [(w, "", w) for w in parameters_of([optimizer]) if id(w) not in self._bad_before]
            for weight, key, tensor in (*weights, *self._state_of(optimizer)):
                if not finite.is_finite(tensor):
                    path, name = names.get(id(weight), ("", "a weight"))
                    site = Site(path, f"{type(optimizer).__name__}.step")
                    name = f"the {key!r} of {name}" if key else name
                    return Origin(Birth.COMPUTED, site, dtype=finite.dtype_name(weight.dtype), name=name)
        return None

    def _state_of(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, str, Tensor]]:
        for weight, state in optimizer.state.items():
            if isinstance(state, dict) and id(weight) not in self._bad_before:
                yield from ((weight, key, value) for key, value in state.items() if isinstance(value, Tensor))

    def _stop(self, origin: Origin, rank: int) -> None:
        record = self._journal.record
        good = next((path for path in reversed(self.checkpoints) if get_filesystem(path).exists(path)), None)
        way_back = f"The last good checkpoint is {good}." if good else "There is no earlier checkpoint."
        advice = record.trend.advice() if record.trend.rising else None
        if origin.dtype == "fp16" and self._precision.masters is None:
            advice = "The update ran in fp16, where an epsilon such as Adam's 1e-8 is zero. Add MasterWeights()."
        record.ruined_by = write_incident(
            Verdict(Outcome(), Cause.OPTIMIZER, origin, (rank,)),
            Action.STOPPED,
            self._precision.pins.tree,
            step=self._step,
            stage="train",
            done=f"The run was stopped, and no further checkpoint is written. {way_back}",
            several_ranks=self._ranks.size > 1,
            advice=advice,
        )
        self._journal.publish(record.ruined_by)
