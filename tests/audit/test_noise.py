"""What differs between precisions, and yet is no worse in either, gets no pin."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import diagnose
from tests.hosts.plain_driver import PlainLoop
from tests.toys import DEVICE, Apply, mlp


def replays_and_incidents(layer):
    calls = []
    net = mlp(Apply(lambda x: calls.append(None) or layer(x)))
    batches = [[x, x[:, :2]] for x in torch.randn(2, 256, 4, generator=torch.Generator().manual_seed(0))]
    run = PlainLoop(net, precision="bf16-mixed", options={"audit_every": 1}).train(batches)
    return len(calls) - len(batches), run.incidents


@pytest.mark.parametrize(
    "jump",
    [torch.round, torch.floor, torch.sign, torch.frac, lambda x: x % 1.5, lambda x: x.div(0.7, rounding_mode="floor")],
    ids=["round", "floor", "sign", "frac", "remainder", "floor division"],
)
def test_values_next_to_a_jump_may_fall_on_either_side(jump):
    assert replays_and_incidents(lambda x: x + (jump(3 * x + 0.1) - x).detach()) == (0, [])


def test_a_jump_that_rounding_has_moved_for_most_values_is_pinned():
    _, incidents = replays_and_incidents(lambda x: x + (x.detach() + 300).frac())
    assert incidents == [(0, "rounding", "1", "pinned")]


def test_a_hash_has_no_right_precision():
    replays, incidents = replays_and_incidents(lambda x: x + (40000 * (13 * (1.1 * x.detach()).float()).sin()).frac())
    assert (replays > 0, incidents) == (True, [])


@pytest.mark.parametrize(("level", "cause"), [(0.0, None), (50.0, "rounding")])
def test_a_close_fit_is_pinned_only_if_a_large_constant_takes_its_digits(level, cause):
    torch.manual_seed(0)
    net = nn.ModuleDict({"head": nn.Linear(8, 8), "unused": nn.Linear(32, 32)}).to(DEVICE)
    x = torch.randn(64, 8).to(DEVICE)
    with torch.no_grad():
        net.head.bias += level
        y = net.head(x) + 1e-3

    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return F.mse_loss(net.head(x).float(), y)

    incident = diagnose(net, step)
    assert (incident and incident.cause) == cause
