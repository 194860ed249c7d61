"""Run one script on bad data with the guard and without it. The guarded run must not end worse."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from amp_recipes import AmpGuard, NumericsError
from benchmarks.campaign.hardships import Hardship, draw_hardship, make_data
from benchmarks.campaign.models import ARCHITECTURES, Batch, make_optimizer
from benchmarks.campaign.plan import Setup
from benchmarks.campaign.training import make_trainer
from benchmarks.campaign.workers import Crash, Hang, Workers

# Two sound runs that differ in one update end within these of each other.
_TOLERATED_FACTOR = 2.0
_TOLERATED_GAP = 0.05


@dataclass
class Ending:
    """How one run ended.

    Attributes:
        error: The held-out squared error of its last weights, over that of predicting zero. NaN if they give NaN.
        went_on: Whether a whole batch ran on a non-finite weight, or the run returned one without an exception.
        stop: The first line of the guard's stop, if there was one.
        incidents: How many of each cause and action.
    """

    error: float
    went_on: bool = False
    stop: str | None = None
    incidents: dict[str, int] = field(default_factory=dict)

    @property
    def is_ruined(self) -> bool:
        """Whether the model is no better than none."""
        return not self.error < 1

    def is_clearly_worse_than(self, other: "Ending") -> bool:
        if other.is_ruined:
            return False
        return not self.error <= _TOLERATED_FACTOR * other.error + _TOLERATED_GAP


@dataclass
class Comparison:
    """``findings`` maps each thing that went wrong to its details. After a hang or a crash there are no endings."""

    number: int
    setup: Setup
    hardship: Hardship
    guarded: Ending | None = None
    unguarded: Ending | None = None
    findings: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return bool(self.findings)

    def __str__(self) -> str:
        lines = [f"twins {self.number}", self.setup, self.hardship, f"guarded: {self.guarded}"]
        lines += [f"{name}: {details}" for name, details in self.findings.items()]
        return "\n    ".join(map(str, lines))


class _Regression(LightningModule):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        torch.manual_seed(setup.seed)
        self.net = ARCHITECTURES[setup.architecture][0]()
        self._setup = setup

    def training_step(self, batch: Batch) -> Tensor:
        return F.mse_loss(self.net(batch["inputs"]).float(), batch["targets"].float())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return make_optimizer(self._setup, self)


class WeightWatch(Callback):
    """``went_on`` is set once a weight is non-finite at the end of two batches in a row."""

    def __init__(self) -> None:
        self.is_corrupt = False
        self.went_on = False

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        was_corrupt = self.is_corrupt
        weights = torch.cat([weight.detach().flatten() for weight in pl_module.parameters()])
        self.is_corrupt = not weights.isfinite().all()
        self.went_on |= was_corrupt and self.is_corrupt


def _held_out_error(setup: Setup, trained: nn.Module, held_out: Batch) -> float:
    """In fp32, so that it judges the weights and not the precision in which they are served."""
    net = ARCHITECTURES[setup.architecture][0]().eval()
    net.load_state_dict(trained.state_dict())
    with torch.no_grad():
        return float(F.mse_loss(net(held_out["inputs"]), held_out["targets"]) / held_out["targets"].square().mean())


def run_twin(setup: Setup, hardship: Hardship, guarded: bool, rank: int = 0) -> Ending:
    """The two runs differ in nothing but ``AmpGuard()`` among the callbacks."""
    batches, held_out = make_data(setup, hardship)
    loader: DataLoader[Batch] = DataLoader(batches, batch_size=None)
    task = _Regression(setup)
    watch = WeightWatch()
    guard = AmpGuard()
    stop = None
    try:
        make_trainer(setup, callbacks=[watch, guard] if guarded else [watch]).fit(task, loader)
    except NumericsError as error:
        stop = str(error).partition("\n")[0]
    return Ending(
        error=_held_out_error(setup, task.net, held_out),
        went_on=watch.went_on or (watch.is_corrupt and stop is None),
        stop=stop,
        incidents=dict(Counter(f"{incident.cause}, {incident.action}" for incident in guard.incidents)),
    )


def findings_of(guarded: Ending, unguarded: Ending) -> dict[str, str]:
    findings = {}
    if guarded.is_clearly_worse_than(unguarded):
        findings["worse"] = f"a held-out error of {guarded.error:.3g}, against {unguarded.error:.3g} without the guard"
    if guarded.went_on:
        findings["non-finite weight"] = "the guarded run went on with one"
    return findings


def compare(seed: int, number: int, workers: Workers) -> Comparison:
    comparison = Comparison(number, *draw_hardship(seed, number))
    try:
        (unguarded,) = workers.call(run_twin, comparison.setup, comparison.hardship, False)
        (guarded,) = workers.call(run_twin, comparison.setup, comparison.hardship, True)
    except Hang as hang:
        comparison.findings["hang"] = str(hang)
    except Crash as crash:
        comparison.findings["crash"] = str(crash)
    else:
        comparison.guarded = guarded
        comparison.unguarded = unguarded
        comparison.findings = findings_of(guarded, unguarded)
    return comparison
