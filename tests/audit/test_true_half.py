"""What true half precision rounds before any step runs: the batch, buffers, and whatever accumulates."""

import copy
import re

import pytest
import torch
import torchmetrics
from torch import nn

from amp_recipes import AmpGuard
from tests.audit import models
from tests.toys import Apply, Toy, assert_same_state, fit, loader, mlp, regression, summary, trainer


def timed(count=4):
    return [{"x": x, "y": y, "t": 990 + x[:, :1]} for x, y in regression(count)]


class Diffusion(Toy):
    def __init__(self):
        super().__init__(mlp(), timed())
        self.clock, self.seen = Apply(lambda t: t.float().sin()), []

    def loss(self, batch):
        self.seen.append({name: field.dtype for name, field in batch.items()})
        return (self.net(batch["x"] + self.clock(batch["t"]).to(batch["x"].dtype)) - batch["y"]).square().mean()

    def validation_step(self, batch, index):
        self.loss(batch)


def test_a_field_that_the_cast_corrupts_stays_in_fp32_and_a_checkpoint_remembers_it(tmp_path):
    guard, model = AmpGuard(), Diffusion()
    fit(model, guard, precision="bf16-true").save_checkpoint(tmp_path / "saved.ckpt")
    assert (summary(guard), guard.fp32_modules) == ([(0, "rounding", "clock", "pinned")], {})
    assert "The cast of the batch rounds batch['t'] to bf16" in guard.incidents[0].message
    spared = {"x": torch.bfloat16, "y": torch.bfloat16, "t": torch.float32}
    assert model.seen == [spared] * 4
    loaded = Diffusion()
    later = trainer(AmpGuard(audit_every=0), precision="bf16-true")
    later.validate(loaded, loader(timed(1)), ckpt_path=tmp_path / "saved.ckpt", verbose=False)
    assert loaded.seen == [spared]


def test_a_buffer_that_the_cast_corrupts_gets_its_exact_values_back():
    guard, rates = AmpGuard(), []
    model = Toy(mlp(models.WavesFromBuffer()), regression(2))
    model.net[2].register_forward_hook(lambda *_: rates.append(model.net[1].rates.to("cpu", copy=True)))
    fit(model, guard, precision="bf16-true")
    assert summary(guard) == [(0, "rounding", "net.1", "pinned")]
    assert "the cast of rates rounds to bf16" in guard.incidents[0].message
    assert torch.equal(rates[-1], models.Waves().rates)


@pytest.mark.parametrize(("precision", "target", "batches"), [("16-true", 40.0, 3), ("bf16-true", 1.0, 300)])
def test_metrics_accumulate_in_fp32(precision, target, batches):
    class Scored(Toy):
        def validation_step(self, y, index):
            self.mse.update(y * 0, y)
            self.mean.update(y)

    model = Scored(mlp(), [])
    model.mse, model.mean = torchmetrics.MeanSquaredError(), torchmetrics.MeanMetric()
    data = loader([torch.full((32,), target)] * batches)
    trainer(AmpGuard(), precision=precision).validate(model, data, verbose=False)
    assert (float(model.mse.compute()), float(model.mean.compute())) == (target**2, target)


def through_data(average, weight, rate):
    average.data.lerp_(weight.data, rate)


def by_assignment(average, weight, rate):
    average.data = average.data.lerp(weight.data, rate)


@torch.no_grad()
def in_place(average, weight, rate):
    average.lerp_(weight, rate)


class Averaged(Toy):
    def __init__(self, update, rate):
        super().__init__(mlp(), regression(33))
        self.ema, self._update = copy.deepcopy(self.net).requires_grad_(False), lambda *pair: update(*pair, rate)

    def on_train_batch_end(self, *_):
        for pair in zip(self.ema.parameters(), self.net.parameters(), strict=True):
            self._update(*pair)


@pytest.mark.parametrize("update", [through_data, by_assignment, in_place])
def test_an_average_that_never_moves_is_named_once_and_cured(update):
    guard, model, exact, unwatched = AmpGuard(), *(Averaged(update, 0.001) for _ in range(3))
    fit(model, guard, precision="bf16-true")
    assert [(cause, action) for _, cause, _, action in summary(guard)] == [("rounding", "pinned")]
    assert re.search(r"updates of ema\.\S+ are rounded away in bf16", guard.incidents[0].message)
    assert {(type(weight), weight.dtype) for weight in model.ema.parameters()} == {(nn.Parameter, torch.bfloat16)}
    fit(unwatched, AmpGuard(audit_every=0), precision="bf16-true")
    assert_same_state(model.net, unwatched.net)
    fit(exact.bfloat16().float(), precision="32-true")
    cured, stalled = ((each.ema[2].weight - exact.ema[2].weight).norm() for each in (model, unwatched))
    assert cured < stalled / 3


@pytest.mark.parametrize(("update", "rate"), [(through_data, 0.3), (lambda *_: None, None)], ids=["moves", "teacher"])
def test_a_copy_that_moves_or_that_nobody_writes_to_is_no_incident(update, rate):
    guard = AmpGuard()
    fit(Averaged(update, rate), guard, precision="bf16-true")
    assert guard.incidents == []
