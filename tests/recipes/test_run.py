"""A short form of each recipe: it fails as reported without the guard, and follows fp32 with it."""

import math
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amp_recipes.recipes.summary import summary
from tests.recipes.conftest import logged_incidents

FP32 = ["precision=32-true", "guard=none", "fault=none"]


def verdicts(result):
    return {(incident.cause, incident.module, incident.action) for incident in result.incidents}


def test_vgg_frcnn_names_each_simulated_strike_and_trains_as_if_there_were_none(run_recipe):
    short = ["data.image_size=32", "trainer.max_steps=4", "trainer.limit_val_batches=1", "guard.init_scale=256"]
    short += ["data.batch_size=2"]
    struck = run_recipe("vgg_frcnn", *short, "fault.rate=0.5", checkpoint=True)
    sound = run_recipe("vgg_frcnn", *short, "fault=none", checkpoint=True)

    assert len(struck.fault.strikes) >= 2
    assert [(incident.step, incident.module) for incident in struck.incidents] == struck.fault.strikes
    assert {(incident.cause, incident.action) for incident in struck.incidents} == {("transient", "retried")}
    assert (struck.failed, struck.lost_steps, struck.fp32_modules) == (False, 0, {})
    weights, expected = (torch.load(run.directory / "checkpoints/last.ckpt")["state_dict"] for run in (struck, sound))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)

    assert [line["module"] for line in logged_incidents(struck.directory)] == [m for _, m in struck.fault.strikes]
    scalars = EventAccumulator(str(struck.directory)).Reload().Tags()["scalars"]
    assert {"val/mAP50", "amp/nonfinite_events", "amp/loss_scale"} <= set(scalars)


def test_a_simulated_strike_in_an_audited_step_reaches_the_model(run_recipe):
    short = ["data.image_size=32", "trainer.max_steps=1", "trainer.limit_val_batches=0", "data.batch_size=2"]
    result = run_recipe("vgg_frcnn", *short, "guard.init_scale=256", "fault.rate=1")

    assert len(result.fault.strikes) == 1
    assert [(incident.step, incident.module) for incident in result.incidents] == result.fault.strikes


def test_a_run_without_validation_has_no_score_rather_than_nan(run_recipe):
    short = ["data.image_size=8", "trainer.max_steps=3"]
    unmeasured = summary(run_recipe("pure_half", *short, "trainer.limit_val_batches=0"))
    ruined = summary(run_recipe("pure_half", *short, "guard=none"))

    assert re.search(r"val/mse +not measured", unmeasured) and unmeasured.endswith("No NaN or inf.")
    assert re.search(r"val/mse +nan", ruined)


def test_vgg_frcnn_unguarded_loses_steps_and_its_batchnorm_statistics(run_recipe):
    short = ["data.image_size=32", "trainer.max_steps=4", "trainer.limit_val_batches=1", "fault.rate=0.5"]
    result = run_recipe("vgg_frcnn", *short, "data.batch_size=2", "guard=none")

    assert result.first_bad_loss == result.fault.strikes[0].step
    assert result.lost_steps >= len(result.fault.strikes)
    assert any("buffers" in part for part in result.non_finite)
    assert result.score == 0


def test_pure_half_is_nan_from_the_second_batch_and_follows_fp32_with_the_guard(run_recipe):
    fp32, unguarded, guarded = (
        run_recipe("pure_half", "trainer.max_epochs=1", "data.image_size=8", *variant)
        for variant in (FP32, ["guard=none"], [])
    )

    assert (unguarded.first_bad_loss, unguarded.lost_steps, unguarded.failed) == (1, 36, True)
    assert (guarded.lost_steps, guarded.failed, guarded.incidents) == (0, False, [])
    assert guarded.score == pytest.approx(fp32.score, rel=0.03)


@pytest.mark.hub
def test_resnet_eval_scores_by_chance_unguarded_and_as_fp32_once_the_convolution_is_pinned(run_recipe):
    short = [
        "trainer.max_epochs=1",
        "trainer.limit_val_batches=1",
        "data.batch_size=62",
        "trainer.limit_train_batches=12",
    ]
    fp32 = run_recipe("resnet_eval", *short, *FP32, checkpoint=True)
    fitted = [*short, f"resume='{fp32.directory}'", "fault.shapes=[[62,3,32,32]]"]
    unguarded, guarded = (run_recipe("resnet_eval", *fitted, *variant) for variant in (["guard=none"], []))

    assert (unguarded.lost_steps, unguarded.steps, unguarded.failed) == (1, 1, True)
    assert unguarded.score < 0.2 < 0.4 < fp32.score
    assert verdicts(guarded) == {("kernel", "resnet.conv1", "pinned")}
    assert guarded.score == pytest.approx(fp32.score, abs=0.02)
    assert not guarded.failed


def test_shufflenet_overflows_part_way_and_the_guard_names_the_layer(run_recipe):
    short = ["trainer.max_epochs=2", "trainer.limit_train_batches=2", "trainer.limit_val_batches=1"]
    short += ["data.sixteen_bit_from_epoch=1", "data.image_size=32", "trainer.check_val_every_n_epoch=2"]
    unguarded, guarded = (run_recipe("shufflenet", *short, *variant) for variant in (["guard=none"], []))

    assert (unguarded.fault, unguarded.first_bad_loss, unguarded.failed) == (None, 2, True)
    assert verdicts(guarded) == {("precision", "backbone.conv1.0", "pinned")}
    assert (guarded.incidents[0].step, guarded.lost_steps, guarded.failed) == (2, 0, False)


@pytest.mark.slow
def test_shufflenet_scores_as_fp32_once_the_layer_is_pinned(run_recipe):
    short = ["trainer.max_epochs=3", "trainer.limit_train_batches=20", "trainer.limit_val_batches=3"]
    short += ["data.sixteen_bit_from_epoch=1"]
    fp32, unguarded, guarded = (run_recipe("shufflenet", *short, *variant) for variant in (FP32, ["guard=none"], []))

    assert guarded.score == pytest.approx(fp32.score, abs=0.05)
    assert guarded.score > unguarded.score + 0.2


def test_super_resolution_never_trains_unguarded_and_follows_fp32_once_the_convolution_is_pinned(run_recipe):
    short = ["trainer.max_steps=3", "data.patch_size=16", "data.val_patches=4"]
    bicubic = run_recipe("super_resolution", *short, *FP32, "trainer.limit_train_batches=0")
    fp32, unguarded, guarded = (
        run_recipe("super_resolution", *short, *variant) for variant in (FP32, ["guard=none"], [])
    )

    assert (unguarded.first_bad_loss, unguarded.lost_steps) == (0, 3)
    assert math.isnan(unguarded.score)
    assert verdicts(guarded) == {("kernel", "body.2", "pinned")}
    assert guarded.score - bicubic.score == pytest.approx(fp32.score - bicubic.score, rel=0.1)
    assert fp32.score > bicubic.score


def test_a_step_is_a_whole_accumulation_window(run_recipe):
    short = [
        "trainer.max_epochs=1",
        "trainer.limit_train_batches=7",
        "trainer.limit_val_batches=1",
        "data.image_size=8",
    ]
    result = run_recipe("pure_half", *FP32, *short, "trainer.accumulate_grad_batches=3")
    assert (result.steps, result.lost_steps) == (3, 0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["vgg_frcnn", "pure_half", "shufflenet", "super_resolution"])
def test_the_recipes_end_finite_on_a_gpu(run_recipe, name):
    result = run_recipe(name, "trainer.accelerator=auto")
    assert (result.failed, result.lost_steps) == (False, 0)
