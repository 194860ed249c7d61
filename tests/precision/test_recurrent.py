"""Recurrent layers. There is no cuDNN here: what it does is simulated, after torch's source."""

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, keep_in_fp32
from amp_recipes.snapshot.random_state import RandomState
from tests.toys import DEVICE, Apply, Toy, fit, mlp, regression, summary


class Recurrent(nn.Module):
    def __init__(self, kind=nn.RNN, **options):
        super().__init__()
        self.rnn = kind(16, 16, **options)

    def forward(self, x):
        return self.rnn(x)[0]


class FlatRNN(nn.RNN):
    """Simulated cuDNN: it lays its weights out in one block."""

    def flatten_parameters(self):
        weights = list(self.parameters())
        block = torch.cat([weight.data.flatten() for weight in weights])
        for weight, part in zip(weights, block.split([weight.numel() for weight in weights]), strict=True):
            weight.data = part.view_as(weight)


def test_the_weights_stay_in_one_simulated_block_through_a_trial_in_fp32():
    model, seen = Toy(mlp(Recurrent(FlatRNN)), regression(4, nan_in=[2])), set()

    def look(rnn, _):
        seen.add((rnn.weight_ih_l0.dtype, len({weight.untyped_storage().data_ptr() for weight in rnn.parameters()})))

    model.net[1].rnn.register_forward_pre_hook(look)
    fit(model, AmpGuard(init_scale=8.0), precision="16-true")
    assert seen == {(torch.float16, 1), (torch.float32, 1)}


class AutocastToFp16(nn.RNN):
    """Simulated cuDNN: under any autocast it computes in fp16."""

    def forward(self, x):
        if torch.is_autocast_enabled(x.device.type):
            x = x.half().to(x.dtype)
        return super().forward(x)


@pytest.mark.simulated
def test_masters_do_not_take_a_bf16_rnn_to_simulated_fp16():
    def make():
        recurrent = Recurrent(AutocastToFp16)
        recurrent.rnn.weight_ih_l0.data /= 1e6
        return Toy(mlp(Apply(lambda x: 1e6 * x), recurrent), regression(3))

    fit(model := make(), guard := AmpGuard(), precision="bf16-true")
    assert (guard.incidents, type(model.net[2].rnn)) == ([], AutocastToFp16)


@pytest.mark.simulated
@pytest.mark.parametrize("pins", [["0"], {"": "own", "0": "all"}])
def test_a_bf16_rnn_takes_the_fp32_output_of_a_pin(pins):
    model = nn.Sequential(nn.Linear(4, 16), Apply(lambda x: 1e6 * x), Recurrent(AutocastToFp16)).to(DEVICE).bfloat16()
    assert keep_in_fp32(model, pins)(torch.ones(3, 4, device=DEVICE).bfloat16()).isfinite().all()


@pytest.mark.simulated
def test_an_audit_does_not_set_the_devices_generator(monkeypatch):
    """On CUDA that would reseed the RNNs' dropout, and so change a healthy run."""
    calls = []
    monkeypatch.setattr(torch.sim, "set_rng_state", lambda *_: calls.append(1))
    fit(Toy(mlp(nn.Dropout(0.5), Recurrent()), regression(2)), guard := AmpGuard(audit_every=1))
    assert (calls, guard.incidents) == ([], [])


def test_draws_are_undone_on_the_device_too():
    state = RandomState(DEVICE)
    drawn = torch.rand(4, device=DEVICE)
    state.undo_draws()
    assert torch.equal(torch.rand(4, device=DEVICE), drawn)


@pytest.mark.simulated
@pytest.mark.parametrize(("dropout", "causes"), [(0.1, []), (0.0, ["transient"])])
def test_a_gradient_overflow_that_a_replay_misses_is_the_scales_if_an_rnn_has_dropout(dropout, causes):
    """Simulated cuDNN: only the first attempt's masks let a gradient overflow."""
    calls = []

    def overflows_once(x):
        if len(calls) == 1 and not guard.replaying:
            x.register_hook(lambda gradient: gradient * 6e4 * 6e4)
        calls.append(1)
        return x

    net = mlp(Recurrent(num_layers=2, dropout=dropout), Apply(overflows_once))
    fit(Toy(net, regression(3)), guard := AmpGuard(audit_every=0), scale=1024.0)
    assert [cause for _, cause, _, _ in summary(guard)] == causes
    assert guard.status.loss_scale == (1024 if causes else 512)
