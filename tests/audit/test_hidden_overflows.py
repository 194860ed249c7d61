"""Overflows that stay hidden, and how close a healthy step comes to the limits."""

import csv
import logging

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from amp_recipes import AmpGuard, NonFiniteCheck
from tests.hosts.plain_driver import PlainLoop
from tests.toys import DEVICE, Apply, Toy, assert_same_state, fit, mlp, regression, summary


def rms_norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)


def loud(batches, since=0):
    return [[x * (1000 if index >= since else 1), y] for index, (x, y) in enumerate(batches)]


def logged(tmp_path, model, guard, name, **options):
    logger = CSVLogger(tmp_path)
    fit(model, guard, logger=logger, **options)
    with open(logger.experiment.metrics_file_path) as file:
        return {int(row["step"]): float(row[name]) for row in csv.DictReader(file) if row.get(name)}


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_an_overflow_that_a_norm_hides_is_pinned(precision):
    guard = AmpGuard()
    fit(Toy(mlp(Apply(rms_norm)), loud(regression())), guard, precision=precision)
    assert summary(guard) == [(0, "precision", "net.1", "pinned")]
    assert "A later op hid it" in guard.incidents[0].message


@pytest.mark.parametrize(("every", "found_at"), [(4, [4]), (0, [])])
def test_a_later_audit_finds_what_began_in_between(every, found_at):
    guard = AmpGuard(audit_every=every)
    fit(Toy(mlp(Apply(rms_norm)), loud(regression(), since=2)), guard)
    assert [incident.step for incident in guard.incidents] == found_at


def test_without_pins_a_hidden_overflow_is_reported_and_the_step_counts():
    guard = NonFiniteCheck()
    guarded, unguarded = (Toy(mlp(Apply(rms_norm)), loud(regression())) for _ in range(2))
    fit(guarded, guard)
    fit(unguarded)
    assert summary(guard) == [(0, "precision", "net.1", "reported")]
    assert_same_state(guarded, unguarded)


def test_a_harmless_overflow_is_left_alone():
    def make():
        return Toy(mlp(Apply(lambda x: x * (x.detach() * 1e6).tanh()), nn.Dropout(0.2)), regression())

    guard, guarded, unguarded = AmpGuard(audit_every=2), make(), make()
    fit(guarded, guard)
    fit(unguarded)
    assert (guard.incidents, guard.fp32_modules) == ([], {})
    assert_same_state(guarded, unguarded)


def test_headroom_is_logged_and_warned_of_once(tmp_path, caplog):
    net = mlp(Apply(lambda x: x + (x.detach() * 0 + 40_000) * 0))
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        headroom = logged(tmp_path, Toy(net, regression()), AmpGuard(audit_every=3), "amp/min_headroom")
    assert headroom == pytest.approx({0: 65504 / 40_000, 3: 65504 / 40_000})
    assert sum("net.1" in message for message in caplog.messages) == 1


def test_gradients_that_underflow_are_measured(tmp_path):
    def underflow(scale):
        return logged(tmp_path, Toy(mlp(), regression()), AmpGuard(), "amp/grad_underflow", scale=scale)[0]

    assert underflow(1024.0) == 0
    assert underflow(2.0**-21) > 0.3


@pytest.mark.parametrize(("every", "found"), [(None, []), (100, ["net.1"])])
def test_a_compiled_model_is_audited_only_on_request(every, found):
    torch.compiler.reset()
    guard = AmpGuard(audit_every=every)
    fit(Toy(torch.compile(mlp(Apply(rms_norm)), backend="aot_eager"), loud(regression(2))), guard)
    assert list(guard.fp32_modules) == found


@pytest.mark.parametrize(("hidden", "is_replayed"), [(3, False), (8, True)], ids=["part of a row", "a whole row"])
def test_a_mask_that_autocast_makes_infinite_costs_replays_only_if_it_hides_a_whole_row(hidden, is_replayed):
    mask = torch.zeros(8, 8, device=DEVICE)
    mask[0, :hidden] = torch.finfo(torch.float32).min
    runs = []

    def attend(x):
        runs.append(1)
        return torch.nn.functional.scaled_dot_product_attention(*3 * [x[None, None]], mask)[0, 0]

    PlainLoop(mlp(Apply(attend))).train(regression(1))
    assert (len(runs) > 1) == is_replayed
