"""Batches of every shape, steps that fetch their own, and several validation loaders."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from amp_recipes import AmpGuard, keep_in_fp32
from tests.integrations.lightning.models import (
    PIN,
    Net,
    PinAt,
    TwoOptimizers,
    assert_same,
    each_guard,
    fit,
    loader,
    make_batch,
    make_batches,
    make_trainer,
    story,
)

NAMES = tuple(make_batch(0))
Named = namedtuple("Named", NAMES)


@dataclass
class Data:
    x: torch.Tensor
    rest: dict


class Own:
    def __init__(self, x, rest):
        self.x, self.rest = x, rest


class Slotted:
    __slots__ = ("rest", "x")
    __init__ = Own.__init__


def record(kind):
    return lambda batch: kind(batch.pop("x"), batch), lambda batch: {"x": batch.x, **batch.rest}, "batch.x"


FORMS = {
    "dict": (dict, lambda batch: {name: batch.pop(name) for name in NAMES}, "batch['x']"),
    "list": (lambda batch: list(batch.values()), lambda batch: {name: batch.pop(0) for name in NAMES}, "batch[0]"),
    "namedtuple": (lambda batch: Named(**batch), Named._asdict, "batch.x"),
    "rows": (
        lambda batch: {**batch, "x": list(batch["x"])},
        lambda batch: {**batch, "x": torch.stack(batch["x"])},
        "batch['x'][3]",
    ),
    "dataclass": record(Data),
    "object": record(Own),
    "slots": record(Slotted),
}


class Unpacks(Net):
    """It also changes the batch in place, which a replay must not see."""

    def __init__(self, unpack):
        super().__init__()
        self.unpack = unpack

    def training_step(self, batch, batch_idx):
        batch = self.on_device(self.unpack(batch))
        batch["x"].mul_(0.5)
        return self.loss(batch)


@pytest.mark.parametrize(("pack", "unpack", "field"), FORMS.values(), ids=FORMS)
def test_a_batch_of_any_form_is_replayed_unchanged_and_its_bad_field_is_named(pack, unpack, field):
    faults = {1: "overflow", 3: "nan"}
    state = fit(Unpacks(unpack), list(map(pack, make_batches(faults))), guard := AmpGuard())
    assert story(guard) == [(1, "precision", "pinned"), (3, "data", "skipped")]
    assert field in guard.incidents[1].message
    assert_same(state, fit(Unpacks(unpack), list(map(pack, make_batches(faults, without=[3]))), PinAt(1)))


class Fetches(Net):
    """Each step takes two batches."""

    def training_step(self, dataloader_iter):
        first = self.loss(self.on_device(next(dataloader_iter)[0]))
        return first + self.loss(self.on_device(next(dataloader_iter)[0]))

    def validation_step(self, dataloader_iter):
        self.log("loss", self.training_step(dataloader_iter), batch_size=8)


class FetchesByHand(TwoOptimizers):
    def training_step(self, dataloader_iter):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(self.on_device(next(dataloader_iter)[0])))
            optimizer.step()


@each_guard
@pytest.mark.parametrize("model", [Fetches, FetchesByHand])
def test_a_step_that_fetches_its_batches_gets_the_same_ones_again(make_guard, model):
    state = fit(model(dropout=0.2), make_batches({1: "glitch", 2: "nan"}, count=8), guard := make_guard())
    assert [(incident.cause, incident.action) for incident in guard.incidents] == [
        ("transient", "retried"),
        ("data", "skipped"),
    ]
    assert_same(state, fit(model(dropout=0.2), make_batches(count=8, without=[2, 3])))


@pytest.mark.parametrize("model", [Fetches, FetchesByHand])
def test_a_step_that_runs_out_of_batches_ends_the_epoch_as_without_the_guard(model):
    assert_same(fit(model(), make_batches(), AmpGuard(), max_epochs=2), fit(model(), make_batches(), max_epochs=2))


@pytest.mark.parametrize("fault", ["overflow", "raises"])
def test_a_step_that_fetches_its_batches_is_cured_in_training_and_validation(fault):
    batches = make_batches({0: fault}, count=4)
    assert_same(fit(Fetches(), batches, AmpGuard()), fit(keep_in_fp32(Fetches(), PIN), batches))
    logged = make_trainer(AmpGuard()).validate(Fetches(), loader(batches), verbose=False)
    assert logged == make_trainer().validate(keep_in_fp32(Fetches(), PIN), loader(batches), verbose=False)


@each_guard
def test_several_validation_loaders_keep_their_own_results(make_guard):
    loaders = [
        loader(make_batches({1: "glitch"})),
        loader(make_batches({2: "nan"}, seed=1)),
        loader(make_batches(seed=2)),
    ]
    logged = make_trainer(guard := make_guard()).validate(Net(), loaders, verbose=False)
    assert [(i.cause, i.action) for i in guard.incidents] == [("transient", "retried"), ("data", "reported")]
    unguarded = make_trainer().validate(Net(), [loader(make_batches()), *loaders[1:]], verbose=False)
    torch.testing.assert_close(logged, unguarded, rtol=0, atol=0, equal_nan=True)


def test_an_overflow_in_the_second_validation_loader_is_cured():
    loaders = [loader(make_batches()), loader(make_batches({0: "overflow"}, seed=1))]
    logged = make_trainer(AmpGuard()).validate(Net(), loaders, verbose=False)
    assert logged[0] == make_trainer().validate(Net(), loaders, verbose=False)[0]
    assert logged[1] == make_trainer().validate(keep_in_fp32(Net(), PIN), loaders, verbose=False)[1]
