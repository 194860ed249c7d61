"""The two recipes that fail with no NaN, and the transformer and sequences that they share."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from amp_recipes.recipes.data.sequences import SequenceData
from amp_recipes.recipes.models.transformer import NextTokenTransformer, Rotary
from amp_recipes.recipes.run import compare
from tests.recipes.conftest import QUIET_CPU, composed


def test_a_token_repeats_the_one_a_period_before_unless_it_drifts():
    data = SequenceData(length=4000, vocabulary=4, period=5, drift=0.2)
    tokens, following = data.train_set[0]
    assert torch.equal(tokens[1:], following[:-1])
    assert (tokens[5:] != tokens[:-5]).float().mean() == pytest.approx(0.2 * 3 / 4, abs=0.02)
    assert not torch.equal(tokens, data.val_set[0][0])


def test_a_prediction_sees_no_later_token():
    logits = NextTokenTransformer(vocabulary=4)(torch.tensor([[0, 1, 2, 3], [0, 1, 3, 3]]))
    assert torch.isclose(logits[0], logits[1], atol=1e-5).all(dim=1).tolist() == [True, True, False, False]


@pytest.mark.parametrize(("in_bf16", "distinct"), [(False, 1024), (True, 256 + 128 + 128 + 1)])
def test_in_bf16_half_of_the_positions_get_a_neighbours_angles(in_bf16, distinct):
    with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        rotation = torch.cat(Rotary(16)(torch.arange(1024)), dim=1)
    assert len(rotation.float().unique(dim=0)) == distinct


@pytest.mark.parametrize(
    ("name", "rows"),
    [("long_context", "fp32 unguarded guarded"), ("loss_spike", "fp32 unguarded guarded clipped qk_norm")],
)
def test_each_row_of_the_comparison_trains(name, rows, tmp_path):
    short = ["trainer.max_steps=1", "data.length=8", "data.val_sequences=1", "callbacks.checkpoint=null"]
    results = compare(composed(f"+recipe={name}", *short, *QUIET_CPU), tmp_path)
    outcomes = {row: (run.steps, run.lost_steps, run.failed) for row, (run,) in results.items()}
    assert outcomes == dict.fromkeys(rows.split(), (1, 0, False))


@pytest.mark.slow
def test_loss_spike_diverges_with_its_attention_logits_and_a_rollback_undoes_it(run_recipe):
    unguarded, guarded = (run_recipe("loss_spike", "precision=32-true", *variant) for variant in (["guard=none"], []))
    curves = EventAccumulator(str(unguarded.directory)).Reload()
    losses, logits = ([point.value for point in curves.Scalars(tag)] for tag in ("val/loss", "val/attention_logit"))

    assert min(losses) < 1.0 < losses[-1] and losses[-1] > 1.5 * min(losses)  # how high depends on the CPU's kernels
    assert logits[-1] > 10 * logits[0]
    assert {(each.cause, each.action) for each in guarded.incidents} == {("divergence", "rolled_back")}
    assert guarded.score < 1.0


@pytest.mark.slow
def test_long_context_learns_badly_unguarded_and_well_once_the_guard_pins_the_rotary_module(run_recipe):
    unguarded, guarded = (run_recipe("long_context", *variant) for variant in (["guard=none"], []))
    assert [(each.cause, each.module, each.action) for each in guarded.incidents] == [("rounding", "rotary", "pinned")]
    assert guarded.score < 0.8 < 1.0 < unguarded.score
    assert not unguarded.failed
