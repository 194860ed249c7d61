"""Gradients that are wrong while the forward pass is right, and attention kernels that no fp32 kernel vouches for."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import diagnose, keep_in_fp32
from amp_recipes.audit import attention
from amp_recipes.numerics.ops import Call
from tests.audit import models
from tests.hosts.driver import assert_same_training
from tests.hosts.lightning_driver import Lightning
from tests.hosts.plain_driver import PlainLoop
from tests.toys import Apply, mlp, regression


@pytest.mark.parametrize(("host", "precision"), [(PlainLoop, "bf16-mixed"), (Lightning, "bf16-mixed")])
def test_a_custom_backward_that_rounds_is_pinned_and_the_run_equals_one_pinned_by_hand(host, precision):
    guarded = host(mlp(models.RoundsInBackward()), precision=precision).train(regression(2))
    assert (guarded.incidents, guarded.pins) == ([(0, "rounding", "1", "pinned")], {"1": "all"})
    (incident,) = guarded.guard.incidents
    assert (incident.phase, incident.op) == ("backward", "add")
    assert "a wrong gradient from" in incident.message
    by_hand = host(keep_in_fp32(mlp(models.RoundsInBackward()), ["1"]), precision=precision, options=None)
    assert_same_training(guarded, by_hand.train(regression(2)))


def test_one_of_torchs_own_formulas_that_rounds_is_pinned():
    net = nn.Sequential(nn.Linear(4, 2), models.Saturated())
    guarded = PlainLoop(net, precision="bf16-mixed").train(regression(1))
    assert guarded.incidents == [(0, "rounding", "1", "pinned")]
    assert "so that the gradient of tanh at models.py" in guarded.guard.incidents[0].message


def test_a_wrong_gradient_that_is_a_small_part_of_the_whole_is_left_alone():
    def make():
        wrong = models.RoundsInBackward()
        net = mlp(Apply(lambda x: x + 0.01 * wrong(x)))
        net[1].wrong = wrong
        return net

    guarded = PlainLoop(make(), precision="bf16-mixed").train(regression(2))
    assert guarded.incidents == []
    assert_same_training(guarded, PlainLoop(make(), precision="bf16-mixed", options=None).train(regression(2)))


class Attention(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key + self.offset, value, is_causal=True)


@pytest.mark.cpu_only("the simulated device has no fused attention")
@pytest.mark.parametrize(("offset", "cause"), [(0.0, None), (300.0, "rounding")])
def test_keys_that_share_a_large_part_spoil_a_fused_attention(offset, cause):
    torch.manual_seed(0)
    net = nn.ModuleDict({"project": nn.Linear(4, 48), "attention": Attention(offset)})
    x = torch.randn(2, 2, 1024, 4)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            return net.attention(*(3 * net.project(x)).chunk(3, -1))

    incident = diagnose(net, torch.no_grad()(step))
    assert (incident and incident.cause) == cause


@pytest.mark.parametrize("most", [2**20, 64], ids=["whole", "last rows"])
@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.arange(24.0).sin()[None], "scale": 0.1}])
def test_the_formula_gives_what_the_kernel_gives_in_fp32(most, options):
    torch.manual_seed(0)
    query, gradient = torch.randn(2, 2, 4, 24, 8)
    key, value = torch.randn(2, 2, 2, 24, 8)
    output = F.scaled_dot_product_attention(query.requires_grad_(), key, value, enable_gqa=True, **options)
    output.backward(gradient)
    for further, expected in (({}, output), ({"grad_out": gradient}, query.grad)):
        call = Call(torch.ops.aten.scaled_dot_product_attention.default, (query, key, value), options | further)
        rows = attention.last_rows(call, most)
        assert (rows.named["query"].shape == query.shape) == (most > 64)
        torch.testing.assert_close(attention.by_formula(rows.named), expected[rows.block])
