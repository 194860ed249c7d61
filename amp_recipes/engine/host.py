"""What the engine asks of the loop that it guards: a `Host` for the run, and a `Work` for each batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.checkpoints.checkpoints import Checkpoints
from amp_recipes.incident import Position

if TYPE_CHECKING:
    from amp_recipes.engine.step import Step


class Host(Protocol):
    """A training loop, as it is at this moment."""

    @property
    def step(self) -> int:
        """The number under which incidents and scalars are filed."""

    @property
    def position(self) -> Position: ...

    @property
    def optimizers(self) -> Collection[Optimizer]: ...

    @property
    def schedulers(self) -> Sequence[Any]: ...

    @property
    def log_every(self) -> int:
        """The steps between two rows of the totals; 0 for none."""

    @property
    def tuning(self) -> bool:
        """Whether this run will be undone, as a search for a learning rate is. It reports nothing and never stops."""

    @property
    def planned_steps(self) -> int | None:
        """The length of the run, if it is known."""

    @property
    def averages(self) -> Sequence[nn.Module]:
        """The averages of the model's weights that the host keeps."""

    @property
    def checkpoints(self) -> Checkpoints: ...


class PlainHost:
    """A loop of the user's own, of which the guard knows only what it is shown.

    Attributes:
        epoch_start: How many training batches came before this epoch, if a framework tells of epochs.
        evaluated: The batches of this evaluation so far. A training batch ends it.
        stage: That of an evaluation.
        loss_factor: By which a framework divides the loss of the next batch, for accumulation.
    """

    schedulers = ()
    averages = ()
    tuning = False

    def __init__(self) -> None:
        self.step = 0
        self.position = Position()
        self.epoch: int | None = None
        self.epoch_start = 0
        self.evaluated = 0
        self.stage = "validate"
        self.planned_steps: int | None = None
        self.loss_factor = 1
        self.log_every = 50
        self.checkpoints = Checkpoints()
        self.optimizers: Collection[Optimizer] = ()

    def begin_training_batch(self, batches_so_far: int) -> None:
        self.position = Position(self.epoch, batches_so_far - self.epoch_start)
        self.evaluated = 0

    def begin_evaluation_batch(self) -> None:
        self.position = Position(self.epoch, self.evaluated)
        self.evaluated = self.evaluated + 1


class Work(ABC):
    """One batch's forward and backward passes, which the engine may run several times.

    Attributes:
        inputs: The batch, by the names that messages use. It is restored before each replay.
        stage: As in :class:`Incident`. In any but ``"train"``, a batch is never skipped.
        kind: Batches of one kind run the same code, and share their audits.
        weights: Those whose gradients are checked and restored.
        spared: Objects whose changes are never undone.
        syncs_gradients: False while gradients are accumulated without averaging them over the ranks.
        loss_factor: By which the host has divided the loss, for accumulation.
        unscales_gradients: Whether the gradients are unscaled after each backward pass, not at the update.
    """

    inputs: Mapping[str, Any]
    stage = "train"
    kind: Hashable = None
    weights: Sequence[Tensor] = ()
    spared: Sequence[Any] = ()
    syncs_gradients = True
    loss_factor = 1
    unscales_gradients = False

    @property
    def batch(self) -> Any:
        """What is saved of a failed step."""
        return next(iter(self.inputs.values())) if len(self.inputs) == 1 else dict(self.inputs)

    @abstractmethod
    def run(self, step: Step) -> None:
        """Run the batch once, and show it to ``step`` as it goes.

        Training calls ``step.mark_gradients()`` once it has zeroed them. For each loss it then calls
        ``step.check_loss``, multiplies it by ``step.scale``, and differentiates it inside ``step.backward_pass``.
        Evaluation calls ``step.check_results``. If ``step.trial`` is set this run will not count, so it may leave out
        the user's hooks.
        """

    def restore(self, step: Step) -> None:  # noqa: B027
        """Undo what the last run did to the host's own state."""

    def salvage(self, step: Step) -> bool:
        """The batch is skipped on all ranks. Return True if it ran once more all the same, and that run must stay."""
        return False
