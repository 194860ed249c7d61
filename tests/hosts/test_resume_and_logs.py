"""In every host: checkpoints, `incidents.jsonl` and the dashboard."""

import json
from functools import partial

import pytest
import torch

from amp_recipes.reporting.page.folder import read_folder
from tests.hosts.driver import assert_same_training
from tests.reporting.scripted import Board
from tests.toys import mlp, overflowing_mlp, regression


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-true", "32-true"])
def test_stop_and_resume_equals_an_unbroken_run(host, precision, tmp_path):
    def make():
        scheduler = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9)
        return host(overflowing_mlp(), precision=precision, scheduler=scheduler, growth_interval=3)

    batches, path = regression(10, nan_in=[1, 7]), tmp_path / "run.ckpt"
    unbroken = make().train(batches)
    make().train(batches[:5], save_to=path)
    resumed = make().train(batches[5:], resume_from=path)
    assert_same_training(resumed, unbroken)
    assert (resumed.incidents, resumed.guard.status) == (unbroken.incidents, unbroken.guard.status)
    assert resumed.guard.scale_history == unbroken.guard.scale_history
    assert resumed.pins == ({"0": "all"} if precision.startswith("16") else {})


def test_a_guarded_run_goes_on_from_an_unguarded_one_and_the_other_way(host, tmp_path):
    batches, path = regression(9), tmp_path / "run.ckpt"
    host(mlp(), options=None, scale=256.0).train(batches[:3], save_to=path)
    host(mlp()).train(batches[3:6], resume_from=path, save_to=path)
    last = host(mlp(), options=None).train(batches[6:], resume_from=path)
    assert_same_training(last, host(mlp(), options=None, scale=256.0).train(batches))


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scale_that_collapsed_without_the_guard_starts_afresh(host, tmp_path):
    path = tmp_path / "run.ckpt"
    assert host(mlp(), options=None).train(regression(40, nan_in=range(40)), save_to=path).final_scale < 1e-9
    with pytest.warns(UserWarning, match="had collapsed"):
        resumed = host(mlp()).train(regression(), resume_from=path)
    assert_same_training(resumed, host(mlp()).train(regression()))


def test_incidents_and_totals_reach_the_log_and_the_dashboard(host, tmp_path):
    run = host(overflowing_mlp(), log_dir=tmp_path, options={"save_batches": 2}).train(regression(nan_in=[2, 3]))
    lines = [json.loads(line) for line in (tmp_path / "incidents.jsonl").read_text().splitlines()]
    assert [(line["step"], line["cause"]) for line in lines] == [(0, "precision"), (2, "data"), (3, "data")]
    assert [line["message"] for line in lines] == [incident.message for incident in run.guard.incidents]
    assert len(list(tmp_path.rglob("*.pt"))) == 2
    board = Board(tmp_path)
    skipped = dict(board.curve("amp/skipped_batches"))
    assert [skipped[step] for step in (1, 2, 3)] == [0, 1, 2]
    last = {name: board.curve(f"amp/{name}")[-1] for name in ("cause/data", "cause/precision", "loss_scale")}
    assert last == {"cause/data": (5, 2), "cause/precision": (5, 1), "loss_scale": (5, 1024)}
    pinned = 80 if type(mlp()[0]) is torch.nn.Linear else 80 + 64  # an adapter, and the 4-bit weights below it
    assert board.curve("amp/fp32_share")[-1][1] == pytest.approx(pinned / (pinned + 66))
    assert board.curve("amp/min_headroom") and board.events.Images("amp/headroom_by_layer")
    (recorded,), problems = read_folder(str(tmp_path))
    (history,) = recorded.parts
    assert (len(recorded.incidents), problems, history.ended, history.dtypes) == (3, [], True, ["fp16"])
    assert [point[0] for point in history.losses][:3] == [0, 1, 4]
    assert history.pins == {"model": run.guard.fp32_modules} and history.spreads[0].module == f"{run.prefix}0"
