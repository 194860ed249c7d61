"""A slice of the fault campaign, whose faults are all simulated, and proof that its judge can fail a run."""

import math
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from benchmarks.campaign.draw import CAUSES, TWO_RANKS_EVERY
from benchmarks.campaign.hardships import KINDS, Hardship, draw_hardship, make_data
from benchmarks.campaign.judge import Campaign, differences
from benchmarks.campaign.plan import Fault, Job, Setup
from benchmarks.campaign.training import train
from benchmarks.campaign.twins import Ending, findings_of, run_twin
from benchmarks.campaign.workers import Crash, Hang, Workers

ON_ONE_RANK = range(1, 2 * len(CAUSES) + 1)
ON_TWO_RANKS = range(0, len(CAUSES) * TWO_RANKS_EVERY, TWO_RANKS_EVERY)  # one of each cause
BAD_BATCH = Job(Setup("convolutional", "16-mixed", accumulation=2), Fault("data", "forward", "net.0", "inputs", (1,)))


@pytest.fixture(scope="module")
def campaign():
    with closing(Campaign(seed=1, timeout=60)) as campaign:
        yield campaign


def test_every_drawn_run_ends_as_its_reference_does_and_is_named_rightly(campaign):
    runs = [run for number in sorted({*ON_ONE_RANK, *ON_TWO_RANKS}) for run in campaign.judge(number)]
    assert not (failed := [str(run) for run in runs if run.failed]), "\n".join(failed)
    drawn = {(run.fault.cause, run.setup.ranks) for run in runs if run.fault}
    assert drawn == {(cause, ranks) for cause in CAUSES for ranks in (1, 2)}


def test_a_skipping_rank_whose_earlier_gradients_overflow_gets_a_lower_scale(campaign, monkeypatch):
    monkeypatch.setattr(campaign, "_seed", 1618)  # its draw 10: two ranks, 16-true, and a bad last micro-batch
    assert [str(run) for run in campaign.judge(10) if run.failed] == []


def test_a_simulated_faulty_kernel_that_torch_avoids_under_the_tracer_is_called_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fault = Fault("kernel", "forward", "net.layer.self_attn", "add_.Tensor", (1,), dtype=torch.bfloat16)
    (incident,) = train(Job(Setup("transformer", "bf16-true"), fault, guarded=True, strikes=True), 0).incidents
    assert (incident.cause, incident.module, incident.action) == ("kernel", fault.module, "pinned")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_cause_under_fsdp(ranks):
    with closing(Campaign(seed=1, timeout=60, fsdp=ranks)) as campaign:
        runs = [run for number in range(len(CAUSES)) for run in campaign.judge(number)]
    assert not (failed := [str(run) for run in runs if run.failed]), "\n".join(failed)


def test_the_judge_fails_a_run_without_the_guard():
    unguarded, reference = train(replace(BAD_BATCH, strikes=True), 0), train(replace(BAD_BATCH, dropped=(1,)), 0)
    assert differences([unguarded], [reference]).keys() == {"non-finite state", "wrong state"}


@pytest.mark.parametrize(("dropped", "findings"), [((1,), set()), ((), {"wrong state"}), ((0, 1), {"wrong state"})])
def test_a_skip_matches_only_the_run_without_that_very_batch(dropped, findings):
    guarded = train(replace(BAD_BATCH, guarded=True, strikes=True), 0)
    assert differences([guarded], [train(replace(BAD_BATCH, dropped=dropped), 0)]).keys() == findings


@pytest.mark.parametrize(
    ("guarded", "unguarded", "findings"),
    [
        (Ending(0.04), Ending(0.03), set()),
        (Ending(0.3), Ending(0.03), {"worse"}),
        (Ending(math.nan), Ending(0.9), {"worse"}),
        (Ending(0.3, stop="out of patience"), Ending(0.03), {"worse"}),
        (Ending(1e9), Ending(2.0), set()),
        (Ending(math.nan, went_on=True), Ending(math.nan), {"non-finite weight"}),
    ],
)
def test_a_guarded_twin_fails_if_it_is_clearly_worse_than_a_sound_one(guarded, unguarded, findings):
    assert findings_of(guarded, unguarded).keys() == findings


def test_a_burst_of_nan_ruins_only_the_unguarded_twin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup, burst = (
        Setup("perceptron", "32-true", batches=50),
        Hardship("short burst", "inputs", range(20, 23), math.nan),
    )
    guarded, unguarded = run_twin(setup, burst, guarded=True), run_twin(setup, burst, guarded=False)
    assert (guarded.error < 0.2, guarded.went_on, guarded.incidents) == (True, False, {"data, skipped": 3})
    assert findings_of(unguarded, guarded).keys() == {"worse", "non-finite weight"}


@pytest.mark.parametrize("number", range(len(KINDS)), ids=KINDS)
def test_a_hardship_changes_just_the_batches_and_the_field_that_it_names(number):
    setup, hardship = draw_hardship(1, number)
    spoilt, clean = make_data(setup, hardship)[0], make_data(setup, replace(hardship, batches=range(0)))[0]
    changed = [(i, name) for i, batch in enumerate(spoilt) for name in batch if not batch[name].equal(clean[i][name])]
    assert changed == [(index, hardship.field) for index in hardship.batches] != []


def test_a_hang_and_a_crash_are_told_apart_and_the_workers_go_on():
    with Workers(2, timeout=60) as workers:
        with pytest.raises(Crash, match="ZeroDivisionError"):
            workers.call(divmod, 1)  # by the rank
        assert workers.call(max, -1) == [0, 1]
    with Workers(2, timeout=0.5) as workers, pytest.raises(Hang):
        workers.call(wait_on_rank_one)


def wait_on_rank_one(rank):
    time.sleep(600 * rank)
