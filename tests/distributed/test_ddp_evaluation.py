"""Evaluation on two ranks, which may have unequal numbers of batches."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, Fp32Fallback, NonFiniteCheck, NumericsError, keep_in_fp32
from tests.distributed.two_ranks import Gathers, Logs, agreed, ddp_trainer, train
from tests.integrations.lightning.models import PIN, Net, assert_same, loader, make_batches


def unequal(faults):
    return [make_batches(count=2, seed=2), make_batches(faults, count=4, seed=3)]


class AllowsNoBatches(Net):
    def __init__(self):
        super().__init__()
        self.allow_zero_length_dataloader_with_multiple_devices = True


def evaluate(rank, make_guard, batches, *, stage="test", model=Logs, pins=()):
    guard = make_guard and make_guard()
    trainer = ddp_trainer(*filter(None, [guard]))
    options = {} if stage == "predict" else {"verbose": False}
    try:
        result = getattr(trainer, stage)(keep_in_fp32(model(), pins), loader(batches[rank]), **options)
    except NumericsError as error:
        result = error
    return result, guard and guard.fp32_modules, guard and [(i.rank, i.cause, i.action) for i in guard.incidents]


@pytest.mark.parametrize(("stage", "fault"), [("validate", "overflow"), ("test", "raises"), ("predict", "overflow")])
def test_a_rank_cures_a_batch_that_the_other_does_not_have_and_both_end_with_the_pin(pair, tmp_path, stage, fault):
    batches = unequal({3: fault})
    guarded, pinned = (
        pair.run(evaluate, Fp32Fallback, batches, stage=stage),
        pair.run(evaluate, None, batches, stage=stage, pins=PIN),
    )
    for (result, pins, story), (expected, _, _) in zip(guarded, pinned, strict=True):
        assert (pins, story) == (PIN, [(1, "precision", "pinned")])
        if stage == "predict":
            assert_same(result[3:], expected[3:])
        else:
            assert result[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-3)
    assert json.loads((tmp_path / "incidents.jsonl").read_text())["rank"] == 1


@pytest.mark.parametrize(("precision", "fault"), [("16-mixed", "overflow"), ("16-true", "raises")])
@pytest.mark.parametrize("at", [0, 3])  # DDP shares its buffers in the first batch
def test_training_goes_on_with_a_pin_that_one_rank_found_in_validation(pair, precision, fault, at):
    options = {"model": partial(Net, norm=nn.BatchNorm1d), "precision": precision, "val_check_interval": 3}
    guarded = agreed(pair.run(train, AmpGuard, validation=unequal({at: fault}), accumulate_grad_batches=2, **options))
    assert guarded.story == [(1, 1, "precision", "pinned")]
    assert guarded.after_each_batch[3][1][0] == PIN


def test_a_rank_without_validation_batches_holds_no_one_up(pair):
    validation = [make_batches({1: "overflow"}), []]
    guarded = agreed(pair.run(train, AmpGuard, model=AllowsNoBatches, validation=validation, max_epochs=2))
    assert guarded.story == [(0, 6, "precision", "pinned")]


def test_a_pin_from_the_sanity_check_ends_with_it_on_both_ranks(pair):
    options = {"precision": "16-true", "validation": unequal({1: "overflow"})}
    guarded = agreed(pair.run(train, AmpGuard, num_sanity_val_steps=2, **options))
    assert_same(guarded.state, pair.run(train, AmpGuard, **options)[0].state)


def test_a_step_with_a_collective_is_replayed_by_both_ranks(pair):
    batches = [make_batches(seed=2), make_batches({0: "overflow"}, seed=3)]
    pinned = pair.run(evaluate, None, batches, model=Gathers, pins=PIN)
    expected = [(result, PIN, [(1, "precision", "pinned")]) for result, _, _ in pinned]
    assert pair.run(evaluate, AmpGuard, batches, model=Gathers) == expected


def test_a_retry_uses_the_batch_norm_statistics_that_ddp_has_shared(pair):
    run = partial(pair.run, train, model=partial(Net, norm=nn.BatchNorm1d))
    guarded, unguarded = run(AmpGuard, validation=unequal({0: "glitch"})), run(validation=unequal({}))
    assert [result.logged for result in guarded] == [result.logged for result in unguarded]


@pytest.mark.parametrize("fault", ["nan", "overflow"])
def test_a_stop_on_one_rank_raises_on_both(pair, fault):
    for error, _, _ in pair.run(evaluate, partial(NonFiniteCheck, stop_on_incident=True), unequal({2: fault})):
        assert (error.incident.rank, error.incident.action) == (1, "stopped")


class NeedsInferenceMode(Net):
    def features(self, batch):
        assert self.training or torch.is_inference_mode_enabled()
        return super().features(batch)


def as_with_nccl(rank, scenario, *args, **options):
    """Simulated: Lightning evaluates under `no_grad` with gloo, and under `inference_mode` with any other back end."""
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", return_value=False):
        return scenario(rank, *args, **options)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_is_cured_under_inference_mode(pair, stage):
    batches = unequal({3: "overflow"})
    options = {"stage": stage, "model": NeedsInferenceMode}
    guarded = pair.run(as_with_nccl, evaluate, AmpGuard, batches, **options)
    pinned = pair.run(as_with_nccl, evaluate, None, batches, pins=PIN, **options)
    for (result, pins, story), (expected, _, _) in zip(guarded, pinned, strict=True):
        assert (pins, story) == (PIN, [(1, "precision", "pinned")])
        if stage == "predict":
            assert_same(result[3:], expected[3:])
        else:
            assert result[0] == pytest.approx(expected[0], rel=1e-3) and expected[0]


def validate_then_train(rank):
    model, trainer = NeedsInferenceMode(norm=nn.BatchNorm1d), ddp_trainer(guard := AmpGuard(), precision="16-true")
    trainer.validate(model, loader(unequal({3: "overflow"})[rank]), verbose=False)
    before = model.wide.weight.detach().clone()
    trainer.fit(model, loader(make_batches(seed=rank)))
    return guard.fp32_modules, before, model.wide.weight.detach()


def test_weights_that_were_pinned_under_inference_mode_still_train(pair):
    (pins, before, after), (other_pins, _, other_after) = pair.run(as_with_nccl, validate_then_train)
    assert pins == other_pins == PIN
    assert torch.equal(after, other_after) and not torch.equal(after, before)
