"""What the engine asks of the training loop that it guards."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn
from torch.optim import Optimizer

from amp_recipes.checkpoints.checkpoints import Checkpoints
from amp_recipes.incident import Position
from amp_recipes.snapshot.saved_objects import SavedObjects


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

    @property
    def saves_on_one_rank(self) -> bool:
        """Whether one rank may save while the others go on, so that no collective can check their weights then."""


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
    saves_on_one_rank = True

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
        self.evaluated += 1


class Moment(NamedTuple):
    """Where in the run something happened."""

    step: int
    position: Position


def now(host: Host) -> Moment:
    return Moment(host.step, host.position)


def save_settings(host: Host) -> SavedObjects:
    """Save the optimizers' settings and the schedulers, which a step may change."""
    saved = SavedObjects()
    for scheduler in host.schedulers:
        saved.keep(vars(scheduler), library_objects=False)
    for optimizer in host.optimizers:
        for group in optimizer.param_groups:
            saved.keep_entries(group)
            saved.keep(group.get("lr"))
    saved.seal()
    return saved
