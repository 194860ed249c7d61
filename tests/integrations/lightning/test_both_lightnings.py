"""`import pytorch_lightning` gets what `import lightning` does. Most tests run a script in each, and compare."""

import csv
import json
from functools import partial
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional as F

from amp_recipes import AmpGuard, CpuFp16, Fp32Fallback, LossScaling, MasterWeights, NonFiniteCheck, attach
from amp_recipes.run.support import UnsupportedSetup
from tests.reporting.scripted import Board
from tests.toys import loader, mlp, overflowing_mlp, regression, summary, trainer

pytestmark = pytest.mark.cpu_only("the packages differ in their classes alone")

CURED_AND_SKIPPED = [(0, "precision", "net.0", "pinned"), (2, "data", "net.0", "skipped")]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Automatic:
    def __init__(self, make_net=overflowing_mlp):
        super().__init__()
        self.net, self.lr = make_net(), 1e-2

    def loss(self, batch):
        self.log("loss", loss := F.mse_loss(self.net(batch[0]), batch[1]), on_epoch=True, batch_size=8)
        return loss

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Manual(Automatic):
    automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer.step()


class Fetching(Automatic):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


def module(package, steps=Automatic, *args):
    return type(steps.__name__, (steps, package.LightningModule), {})(*args)


def fitted(package, model, *callbacks, batches=None, ckpt_path=None, precision="16-mixed", **options):
    if precision == "16-mixed":
        options["plugins"] = [CpuFp16(scaler=torch.amp.GradScaler("cpu", 1024.0))]
    fitting = trainer(*callbacks, package=package, precision=precision, **options)
    fitting.fit(model, loader(batches or regression(nan_in=[2])), ckpt_path=ckpt_path)
    return fitting


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def alike_in_both(script):
    """`script(package)` returns a model and its guard. This returns the guard that pytorch_lightning's had."""
    (first, first_guard), (second, guard) = script(lightning.pytorch), script(pl)
    assert_equal(first.state_dict(), second.state_dict())
    assert (first_guard.incidents, first_guard.status) == (guard.incidents, guard.status)
    return guard


@pytest.mark.parametrize("steps", [Automatic, Manual])
@pytest.mark.parametrize(
    ("make_guard", "precision", "make_net"),
    [
        (AmpGuard, "16-mixed", overflowing_mlp),
        (AmpGuard, "16-true", overflowing_mlp),
        (Fp32Fallback, "16-mixed", overflowing_mlp),
        (partial(LossScaling, init_scale=2.0**30), "16-mixed", mlp),
        (MasterWeights, "bf16-true", mlp),
        (NonFiniteCheck, "32-true", mlp),
    ],
    ids=["AmpGuard", "AmpGuard on half weights", "Fp32Fallback", "LossScaling", "MasterWeights", "NonFiniteCheck"],
)
def test_each_callback_does_the_same(make_guard, precision, make_net, steps):
    def script(package):
        fitted(package, model := module(package, steps, make_net), guard := make_guard(), precision=precision)
        return model, guard

    assert summary(alike_in_both(script)) == CURED_AND_SKIPPED[make_net is mlp :]


@pytest.mark.parametrize("package", [lightning.pytorch, pl], ids=lambda package: package.__name__)
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_cpu_fp16_clips_the_gradients_once(package, algorithm):
    class Counting(Automatic):
        def configure_gradient_clipping(self, *args, **kwargs):
            super().configure_gradient_clipping(*args, **kwargs)
            peaks.append(max(weight.grad.abs().max().item() for weight in self.parameters()))

    peaks, clipping = [], {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": algorithm}
    fitted(package, module(package, Counting, mlp), batches=regression(2), **clipping)
    assert len(peaks) == 2 and 0 < max(peaks) < 1.001e-3


def test_a_step_that_fetches_its_batches_gets_them_again():
    fitted(pl, fetching := module(pl, Fetching), guard := AmpGuard())
    fitted(pl, given := module(pl), AmpGuard())
    assert summary(guard) == CURED_AND_SKIPPED
    assert_equal(fetching.state_dict(), given.state_dict())


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("name", ["WeightAveraging", "StochasticWeightAveraging"])
def test_weight_averaging_does_the_same(name, precision):
    def script(package):
        average = getattr(package.callbacks, name)(*(0.01, 2, 1) * name.startswith("Stochastic"), device=None)
        fitted(package, model := module(package), guard := AmpGuard(), average, precision=precision, max_epochs=3)
        return model, guard

    assert alike_in_both(script).fp32_modules == {"net.0": "all"}


def test_counters_reach_its_loggers_and_a_skipped_loss_stays_out_of_the_mean():
    table, board = pl.loggers.CSVLogger("table"), pl.loggers.TensorBoardLogger("board")
    fitting = fitted(pl, module(pl), AmpGuard(), logger=[table, board], log_every_n_steps=1)
    rows = list(csv.DictReader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))
    assert [row["amp/skipped_batches"] for row in rows if row["amp/skipped_batches"]][-1] == "1"
    assert Board(board.log_dir).curve("amp/skipped_batches")[-1] == (5, 1)
    lines = Path(table.log_dir, "incidents.jsonl").read_text().splitlines()
    assert [json.loads(line)["cause"] for line in lines] == ["precision", "data"]
    assert fitting.callback_metrics["loss_epoch"].isfinite()


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("writer", [lightning.pytorch, pl], ids=lambda package: package.__name__)
def test_it_resumes_from_a_checkpoint_of_either_package(writer, precision):
    fitted(pl, whole := module(pl), unbroken := AmpGuard(), precision=precision, max_epochs=2)
    saving = writer.callbacks.ModelCheckpoint(".", "first")
    fitted(writer, module(writer), AmpGuard(), saving, precision=precision, enable_checkpointing=True)
    fitted(pl, model := module(pl), guard := AmpGuard(), precision=precision, max_epochs=2, ckpt_path="first.ckpt")
    assert_equal(model.state_dict(), whole.state_dict())
    assert (summary(guard), guard.status) == (summary(unbroken), unbroken.status)


def test_its_tuner_leaves_no_trace():
    model, guard = module(pl), AmpGuard()
    tuned = trainer(guard, package=pl)
    pl.tuner.Tuner(tuned).lr_find(model, loader(regression()), num_training=5, update_attr=False)
    assert guard.incidents == []
    tuned.fit(model, loader(regression(nan_in=[2])))
    trainer(AmpGuard(), package=pl).fit(untuned := module(pl), loader(regression(nan_in=[2])))
    assert summary(guard) == CURED_AND_SKIPPED
    assert_equal(model.state_dict(), untuned.state_dict())


def on_two_ranks(rank, manual, precision):
    batches = regression(nan_in=[3] * rank, seed=rank)
    if rank == 0:
        batches[1][0][0, 0] = 1e6
    model = module(pl, Manual if manual else Automatic, partial(mlp, torch.nn.LayerNorm(16)))
    ddp = {"strategy": pl.strategies.DDPStrategy(), "devices": 2, "use_distributed_sampler": False}
    fitted(pl, model, guard := AmpGuard(), batches=batches, precision=precision, **ddp)
    return model.state_dict(), guard.fp32_modules, [(incident.cause, incident.rank) for incident in guard.incidents]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("manual", [False, True])
def test_an_overflow_on_one_rank_and_nan_on_the_other_leave_them_equal(pair, manual, precision):
    first, second = pair.run(on_two_ranks, manual, precision)
    assert_equal(first[0], second[0])
    assert first[1:] == second[1:] == ({"net.0": "all"}, [("precision", 0), ("data", 1)])


def test_its_fsdp1_strategy_is_refused_by_name():
    refusing = trainer(guard := AmpGuard(), package=pl)
    refusing._accelerator_connector.strategy = object.__new__(pl.strategies.FSDPStrategy)  # it cannot run here
    with pytest.raises(UnsupportedSetup, match="does not support FSDPStrategy"):
        guard.setup(refusing, module(pl), "fit")


def test_attach_names_the_callback():
    with pytest.raises(TypeError, match=r"Trainer\(callbacks=\[AmpGuard\(\)\]\)"):
        attach(trainer(package=pl))
