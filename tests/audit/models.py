"""Small real layers whose results stay finite and go wrong in half precision, and healthy ones that look alike."""

import torch
from torch import nn
from torch.nn import functional as F


class Waves(nn.Module):
    """Rotary angles from a product, which autocast rounds, at positions from ``start`` on."""

    def __init__(self, start=3000):
        super().__init__()
        self.start = start
        self.register_buffer("rates", torch.logspace(0, -1, 16)[None])

    def positions(self, x):
        return torch.arange(self.start, self.start + len(x), device=x.device)

    def forward(self, x):
        angles = self.positions(x).float()[:, None] @ self.rates
        return x * angles.cos()


class WavesInOwnDtype(Waves):
    def forward(self, x):
        return x * (self.positions(x).to(torch.bfloat16).float()[:, None] * self.rates).cos()


class WavesFromBuffer(Waves):
    """All in fp32, but true half precision has rounded the rates."""

    def forward(self, x):
        return x * (self.positions(x).float()[:, None] * self.rates.float()).cos().to(x.dtype)


class WavesInPlace(Waves):
    def forward(self, x):
        table = x.new_zeros(len(x), 16)
        table[:, :8] = self.positions(x)[:, None]
        table[:, :8].cos_()
        return x * table


class WavesFromChild(Waves):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(1, 16, bias=False).requires_grad_(False)

    def forward(self, x):
        return x * self.project(self.positions(x).float()[:, None]).cos()


class Variance(nn.Module):
    def forward(self, x):
        bright = x + 30
        mean = torch.full((16, 1), 1 / 16, device=x.device)
        return x * ((bright * bright) @ mean - (bright @ mean) * (bright @ mean)).clamp(0.1, 10)


class NearestCode(nn.Module):
    """The scores differ by less than their rounding, so that the winner is arbitrary."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(64, 16, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        scores = F.linear(x.detach(), self.codes, torch.full((64,), 4000.0, device=x.device))
        return x + self.codes[scores.argmax(-1)]


class CausalMean(Waves):
    def forward(self, x):
        positions = self.positions(x).to(x.dtype)
        visible = (positions[:, None] >= positions).to(x.dtype)
        return visible / visible.sum(-1, keepdim=True) @ x


class Lookup(Waves):
    def forward(self, x):
        return x + self.rates[0, self.positions(x).to(x.dtype).long() % 16][:, None] * 4


class Router(nn.Module):
    """Healthy: some of its choices flip on near ties."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 32), nn.Embedding(32, 16)

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(4)
        return x + (weights[..., None] * self.experts(chosen)).sum(1) + (x > 0.1) * x.argsort(-1).eq(0)


class _Recomputed(torch.autograd.Function):
    """The sine of a large angle, exact on the way forward. Its backward pass rounds the angle."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x.float() + 3000).sin().to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        angles = ctx.saved_tensors[0] + 3000
        return gradient * angles.cos()


class RoundsInBackward(nn.Module):
    def forward(self, x):
        return _Recomputed.apply(x)


class Saturated(nn.Module):
    """Its tanh is so near 1 that bf16 gives it no slope, or a wrong one."""

    def forward(self, x):
        return 300 * (0.3 * x + 3.3).tanh()


class Scan(nn.Module):
    def forward(self, x):
        total = (0.1 * x - 30 * (torch.arange(16, device=x.device) % 4 == 0)).cumsum(1)
        gaps = total[:, :, None] - total[:, None]
        later = torch.ones(16, 16, dtype=torch.bool, device=x.device).triu(1)
        return gaps.masked_fill(later, -torch.inf).exp().sum(-1)
