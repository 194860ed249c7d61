"""An audit follows only some rounds of a long loop, and says so if it takes long all the same."""

import logging

import pytest
import torch
from torch import nn

from amp_recipes.audit import schedule
from tests.hosts.driver import assert_same_training
from tests.hosts.plain_driver import PlainLoop
from tests.toys import Apply, is_traced, mlp, regression


class Unrolled(nn.Module):
    def __init__(self, traced, fails_in=None):
        super().__init__()
        self.cell = nn.Sequential(*(nn.Tanh() for _ in range(31)), Apply(lambda x: traced.append(is_traced()) or x))
        self.fails_in = fails_in

    def forward(self, x):
        for index in range(100):
            x = x + 0.01 * self.cell(x[:, :5] if index == self.fails_in else x)
        return x


def test_few_rounds_of_a_long_loop_are_traced_late_ones_among_them_and_no_number_changes():
    traced = []
    guarded = PlainLoop(mlp(Unrolled(traced)), precision="bf16-mixed").train(regression(1))
    assert sum(traced[:100]) < 40
    assert any(traced[50:100])
    assert_same_training(
        guarded, PlainLoop(mlp(Unrolled([])), precision="bf16-mixed", options=None).train(regression(1))
    )


def test_what_follows_a_long_loop_is_audited():
    traced = []
    net = mlp(Unrolled([]), Apply(lambda x: traced.append(is_traced()) or x))
    PlainLoop(net, precision="bf16-mixed").train(regression(1))
    assert traced == [True]


def test_an_exception_in_a_round_that_is_left_out_leaves_no_hook_behind():
    net = mlp(Unrolled([]))
    net[1].cell[0] = Apply(lambda x: x @ torch.eye(16, device=x.device))
    net[1].fails_in = 80
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        PlainLoop(net, precision="bf16-mixed", options={"replay": False}).train(regression(1))
    assert not (nn.modules.module._global_forward_pre_hooks or is_traced())


def test_the_first_long_audit_is_explained(monkeypatch, caplog):
    monkeypatch.setattr(schedule, "_LONG", 0)
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        PlainLoop(mlp(), precision="bf16-mixed", options={"audit_every": 1}).train(regression(3))
    assert caplog.text.count("this batch was audited") == 1
