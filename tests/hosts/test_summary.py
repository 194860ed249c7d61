"""A run that had incidents ends with one summary, which has at most one thing to do."""

import copy
import logging

import pytest

from amp_recipes import keep_in_fp32
from tests.hosts.plain_driver import PlainLoop
from tests.toys import mlp, overflowing_mlp, regression


def summaries(caplog):
    return [message for message in caplog.messages if message.startswith("The run had")]


def test_it_lists_what_happened_and_every_pin(host, caplog):
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        run = host(overflowing_mlp()).train(regression(4, nan_in=[1, 2]))
    (summary,) = summaries(caplog)
    assert "2 training batches skipped: NaN or inf in the batch" in summary
    where = f"{run.prefix}0" if run.prefix else "module '0'"
    assert f"1 training batch cured by a pin: fails only in half precision, in {where}" in summary
    kept, to_do, *report = summary.splitlines()[4:]
    assert len(report) == ("incidents.jsonl" in summary) and all("amp-recipes report /" in line for line in report)
    assert kept.startswith(f'The pins stay on the model: ["{run.prefix}0"]')
    assert ("save_pins(" if host is PlainLoop else "load_pins(") in to_do


def test_a_resumed_run_sums_up_the_incidents_and_pins_that_it_came_with(host, caplog, tmp_path):
    host(overflowing_mlp()).train(regression(4)[:2], save_to=tmp_path / "run.ckpt")
    (first,) = summaries(caplog)
    caplog.clear()
    host(overflowing_mlp()).train(regression(4)[2:], resume_from=tmp_path / "run.ckpt")
    (second,) = summaries(caplog)
    assert second.splitlines() == ["The run had 1 incident, kept in guard.incidents:", *first.splitlines()[1:4]]


def test_a_healthy_run_has_none(caplog):
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        PlainLoop(mlp()).train(regression(2))
    assert summaries(caplog) == []


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_after_the_run_the_guard_gives_the_pins_for_the_net_and_for_a_copy(host, precision):
    net, data = overflowing_mlp(), regression(2)
    guard = host(net, precision=precision).train(data).guard
    served = overflowing_mlp()
    served.load_state_dict(net.state_dict())
    assert list(guard.fp32_modules_in(net)) == list(guard.fp32_modules_in(served)) == ["0"]
    x = data[0][0].half()
    assert not copy.deepcopy(served).half()(x).isfinite().all()
    assert keep_in_fp32(served, guard.fp32_modules_in(served)).half()(x).isfinite().all()
