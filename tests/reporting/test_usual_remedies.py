"""Where the field has a better remedy than a pin, the message names it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from amp_recipes import Guard
from tests.toys import DEVICE


def one_step(net, loss_of=lambda output: output.float().square().mean(), size=1.0):
    def forward_backward(x):
        with guard.autocast():
            loss = loss_of(net(x))
        guard.scaler.scale(loss).backward()

    with Guard(net.to(DEVICE), init_scale=8.0) as guard:
        guard.run(forward_backward, size * torch.randn(8, 4).to(DEVICE))
    return guard


class ForgetsAutocast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, body, x):
        ctx.body = body
        ctx.save_for_backward(x)
        return body(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.body(x).backward(gradient)
        return None, x.grad


class Recomputed(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.body = run, nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4))

    def forward(self, x):
        return self.run(self.body, x)


def test_a_block_that_is_recomputed_without_autocast_is_pinned_whole_and_a_sound_checkpoint_is_not():
    sound = Recomputed(lambda body, x: checkpoint(body, x, use_reentrant=False))
    net = nn.Sequential(nn.Linear(4, 4), sound, Recomputed(ForgetsAutocast.apply))
    guard = one_step(net)
    (incident,) = guard.incidents
    assert (incident.module, incident.op, incident.phase) == ("2.body.0", "addmm", "backward")
    assert incident.source.endswith(f":{ForgetsAutocast.backward.__code__.co_firstlineno + 4}")
    assert guard.fp32_modules == {"2.body.0": "all", "2.body.2": "all"}
    assert guard.status.fp32_share == pytest.approx(2 / 5)
    assert "custom_fwd and custom_bwd" in incident.message


def test_a_loss_that_autocast_refuses_gets_its_form_with_logits():
    net = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    (incident,) = one_step(net, lambda output: F.binary_cross_entropy(output, torch.ones_like(output))).incidents
    assert "To fix it, drop the sigmoid and use binary_cross_entropy_with_logits" in incident.message


def test_an_input_that_is_too_large_is_to_be_normalised():
    (incident,) = one_step(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), size=1e6).incidents
    assert "The input of module '0' reaches" in incident.message
    assert "To fix it, normalise that input." in incident.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_inf_in_an_fp16_batch_may_come_from_the_users_own_cast(dtype):
    net, x = nn.Linear(4, 4).to(DEVICE, dtype), torch.full((8, 4), 1e39, dtype=torch.float64).to(dtype).to(DEVICE)
    with Guard(net, dtype=dtype) as guard:
        guard.run(lambda x: guard.scaler.scale(net(x).sum()).backward(), x)
    (incident,) = guard.incidents
    assert (incident.cause, "leave it in fp32" in incident.message) == ("data", dtype == torch.float16)
