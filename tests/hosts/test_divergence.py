"""In every host a divergence is reported, stops the run, or is undone."""

import re

import pytest

from amp_recipes import NumericsError
from tests.divergence.runs import adam, batches, final_loss, spike
from tests.hosts.driver import assert_same_training
from tests.hosts.plain_driver import PlainLoop
from tests.toys import mlp


def ruined(host, **options):
    return host(mlp(), precision="bf16-mixed", make_optimizer=adam, scheduler=spike(22), **options)


def loss_before_the_spike():
    return final_loss(PlainLoop(mlp(), precision="32-true", make_optimizer=adam, options=None).train(batches(16)).net)


def test_by_default_it_is_reported_once_and_no_number_changes(host):
    run = ruined(host).train(batches(32))
    assert run.incidents == [(28, "divergence", None, "reported")]
    assert "The rise began at step 23" in run.guard.incidents[0].message
    assert_same_training(run, ruined(host, options=None).train(batches(32)))


def test_it_stops_the_run_on_request(host):
    run = ruined(host, options={"on_divergence": "stop"})
    with pytest.raises(NumericsError, match="the run has diverged"):
        run.train(batches(32))
    assert run.incidents == [(28, "divergence", None, "stopped")]


def test_a_rollback_undoes_it_and_the_scheduler_never_sees_the_lower_rate(host):
    run = ruined(host, options={"on_divergence": "roll_back"}).train(batches(32))
    assert run.incidents == [(28, "divergence", None, "rolled_back")]
    assert final_loss(run.net) < loss_before_the_spike()
    assert run.optimizer.param_groups[0]["lr"] == 0.02


def test_a_resumed_run_rolls_back_its_very_first_update(host, tmp_path):
    options, data, saved = {"on_divergence": "roll_back"}, batches(32), tmp_path / "saved"
    ruined(host, options=options).train(data[:22], save_to=saved)
    run = ruined(host, options=options).train(data[22:], resume_from=saved)
    assert [(cause, action) for _, cause, _, action in run.incidents] == [("divergence", "rolled_back")]
    assert final_loss(run.net) < loss_before_the_spike()


def test_with_accumulation_the_message_gives_the_loss_undivided(host):
    def level(accumulate):
        data = [batch for batch in batches(30) for _ in range(accumulate)]
        run = host(mlp(), precision="32-true", make_optimizer=adam, scheduler=spike(22), accumulate=accumulate)
        return float(re.search(r"The loss went from (\S+)", run.train(data).guard.incidents[0].message)[1])

    if host.__name__ in ("PlainLoop", "Fabric"):
        pytest.skip("such a loop divides its loss itself")
    assert level(2) == pytest.approx(level(1), rel=0.05)
