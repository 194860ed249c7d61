"""What a run keeps for its report."""

import math
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
import torch

from amp_recipes import AmpGuard
from amp_recipes.incident import AuditReport
from amp_recipes.reporting import read_incidents
from amp_recipes.reporting.history import MODEL, MOST_COLUMNS, MOST_POINTS, History
from amp_recipes.reporting.page.folder import read_folder
from tests.reporting.page.folders import train
from tests.toys import Toy, fit, mlp, regression


@pytest.mark.cpu_only("its loop is on the CPU")
def test_an_overflow_is_recorded_with_its_time_its_run_and_its_true_magnitudes(tmp_path):
    model = mlp(torch.nn.LayerNorm(16))
    (first, (x, y)) = regression(2)
    with torch.no_grad():
        model[0].weight.mul_(256).round_()
        model[0].bias.zero_()
    model[0].requires_grad_(False)
    x = (x * 300).round()
    true = model[0](x).abs()
    train(model, [first, (x, y)], tmp_path)

    (incident,) = read_incidents(tmp_path)
    assert incident.figures == {"peak": true.max().item(), "limit": 65504}
    assert abs(datetime.fromisoformat(incident.time) - datetime.now(UTC)) < timedelta(hours=1)
    assert (tmp_path / f"run-{incident.run}.json").exists() and incident.advice in incident.message
    (history,) = read_folder(str(tmp_path))[0][0].parts
    (spread,) = history.spreads
    assert dict(spread.counts) == Counter(true[true > 0].log2().floor().int().tolist())
    audit, failure = history.columns
    first_peak = max(model[0](first[0]).abs().max(), model[0].weight.abs().max())
    assert (history.modules[0], audit.at_fault, failure.at_fault) == ("0", [], [0])
    assert audit.headroom[0] == pytest.approx(math.log2(65504 / first_peak), abs=0.01)
    assert audit.footroom[0] == pytest.approx(math.log2(first_peak * 2**14), abs=0.01)
    assert failure.headroom[0] == pytest.approx(math.log2(65504 / true.max()), abs=0.01)


def test_a_lower_loss_scale_brings_the_gradients_nearer_to_underflow(tmp_path):
    for scale in (1, 8):
        fit(Toy(mlp(), regression(1)), AmpGuard(init_scale=scale), default_root_dir=tmp_path / str(scale))
    low, high = (run.parts[0].columns[0].footroom[0] for run in read_folder(str(tmp_path))[0])
    assert high - low == pytest.approx(3, abs=0.05)


def test_a_long_run_stays_small_and_keeps_its_one_spike_and_its_one_near_miss():
    history = History()
    for step in range(20_000):
        history.note_loss(step, 50.0 if step == 777 else 1.0)
        if step % 100 == 0:
            history.note_range(step, MODEL, AuditReport({"a": 2.0 if step == 700 else 1024.0}))
    assert MOST_POINTS / 2 <= len(history.losses) < MOST_POINTS and len(history.columns) == MOST_COLUMNS
    ((first, lowest, mean, highest),) = [point for point in history.losses if point[3] > 1]
    assert (first, lowest, mean, highest) == (768, 1, 1 + 49 / 32, 50)
    (near,) = [column for column in history.columns if column.headroom == [1]]
    assert near.step <= 700 <= near.last_step < 1600


def test_the_largest_finite_losses_have_a_mean():
    history = History()
    for step in range(4 * MOST_POINTS):
        history.note_loss(step, 2.0**1023)
    assert {mean for _, _, mean, _ in history.losses} == {2.0**1023}


def test_a_healthy_trainer_without_a_logger_leaves_the_working_directory_alone(tmp_path):
    fit(Toy(mlp(), regression(2)), AmpGuard(), default_root_dir=None)
    assert not list(tmp_path.iterdir())
