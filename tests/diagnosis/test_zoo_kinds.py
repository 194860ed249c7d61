"""What pretrained models do by design, each kind in a small model."""

import logging

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, NonFiniteCheck
from tests.toys import Apply, Toy, assert_same_state, fit, mlp, regression, summary

HIDDEN = torch.arange(16) >= 12
FP16_MAX = torch.finfo(torch.float16).max


@pytest.fixture
def headroom_warnings(caplog):
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        yield lambda: [message for message in caplog.messages if "near the largest number" in message]


def attending(mask):
    return Toy(mlp(Apply(lambda scores: mask(scores).softmax(-1))), regression(2))


MASKS = {
    "-inf": lambda x: x.masked_fill(HIDDEN, -torch.inf),
    "the lowest number, added": lambda x: x + HIDDEN.to(x.dtype) * -FP16_MAX,
    "half the lowest number, added": lambda x: (x - 100) + HIDDEN.to(x.dtype) * (-FP16_MAX / 2),
    "fp32's lowest number, cast": lambda x: x + (HIDDEN.float() * torch.finfo(torch.float32).min).to(x.dtype),
    "-5e4, filled in": lambda x: x.masked_fill(HIDDEN, -5e4),
    "-5e4, chosen": lambda x: torch.where(HIDDEN, -5e4, x),
    "-5e4, added": lambda x: x + HIDDEN.to(x.dtype) * -5e4,
    "5e4, subtracted": lambda x: x - HIDDEN.to(x.dtype) * 5e4,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_raises_no_alarm(mask, headroom_warnings):
    guard, guarded, unguarded = AmpGuard(), attending(MASKS[mask]), attending(MASKS[mask])
    fit(guarded, guard)
    fit(unguarded)
    assert (guard.incidents, headroom_warnings()) == ([], [])
    assert_same_state(guarded, unguarded)


@pytest.mark.parametrize("factor", [4e4, -4e4, -5e4])
def test_large_values_beside_a_mask_are_still_warned_of(factor, headroom_warnings):
    large = Apply(lambda x: x + (x.detach().abs() / x.detach().abs().max() * factor) * 0)
    fit(Toy(mlp(Apply(lambda x: MASKS["-5e4, added"](x).softmax(-1).half()), large), regression(2)), AmpGuard())
    (warning,) = headroom_warnings()
    assert "net.2" in warning
    assert "net.1" not in warning


def clamp_as_t5_does(x):
    bound = torch.where(x.isinf().any(), FP16_MAX - 1000, FP16_MAX)
    return x.clamp(-bound, bound)


def test_the_bound_of_a_clamp_that_nothing_reaches_raises_no_alarm(headroom_warnings):
    guard = NonFiniteCheck()  # without masters, "16-true" makes the bound an fp16 tensor
    model = Toy(mlp(Apply(clamp_as_t5_does)), regression(2), optimizer=lambda m: torch.optim.SGD(m.parameters(), 1e-2))
    fit(model, guard, precision="16-true")
    assert (guard.incidents, headroom_warnings()) == ([], [])


def test_an_overflow_that_a_clamp_hides_is_pinned_where_it_is_made():
    net = mlp(Apply(lambda x: clamp_as_t5_does(x) if x.dtype == torch.float16 else x), nn.LayerNorm(16))
    with torch.no_grad():
        net[0].weight.mul_(1.2e5)
    guard = AmpGuard()
    fit(Toy(net, regression(2)), guard, precision="16-true")
    assert summary(guard) == [(0, "precision", "net.0", "pinned")]
    assert list(guard.fp32_modules) == ["net.0"]


def test_an_op_that_half_precision_lacks_works_among_master_weights():
    def make():
        batches = [[x.half(), y.half()] for x, y in regression(2)]
        return Toy(mlp(), batches, loss=lambda m, b: torch.cdist(m.net(b[0]), b[1], p=1).mean()).half()

    with pytest.raises(NotImplementedError, match="cdist"):
        fit(make(), precision="32-true")
    model, before = make(), make()
    fit(model, AmpGuard(), precision="32-true")
    assert model.net[0].weight.isfinite().all()
    assert not torch.equal(model.net[0].weight, before.net[0].weight)
