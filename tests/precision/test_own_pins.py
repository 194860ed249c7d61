"""An "own" pin beside the user's autocast and activation checkpointing."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_recipes import AmpGuard, keep_in_fp32
from tests.toys import DEVICE, Apply, Toy, fit, mlp, regression


class Checkpointing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, x):
        return checkpoint(lambda x: self.inner(x).tanh(), x, use_reentrant=False)


class Manual(Toy):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


@pytest.mark.parametrize("audit_every", [0, 1])  # an audit runs backward on the calling thread
@pytest.mark.parametrize("pins", [{"net.1": "own"}, {"": "own", "net.1": "own"}])
def test_a_manual_backward_pass_recomputes_the_child_of_an_own_pin_as_it_ran(pins, audit_every):
    model = Manual(mlp(Checkpointing()), regression(3))
    model.automatic_optimization = False
    fit(model, guard := AmpGuard(fp32_modules=pins, audit_every=audit_every))
    assert (guard.incidents, guard.fp32_modules) == ([], pins)


def product_dtype(x):
    return (x @ x).dtype


class Parent(nn.Module):
    def __init__(self, function, child=product_dtype):
        super().__init__()
        self.function, self.child = function, Apply(child)

    def forward(self, x):
        return self.function(x), product_dtype(x), self.child(x)


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_bare_autocast_inside_an_own_pin_has_the_runs_dtype(monkeypatch, dtype):
    # Simulated CUDA, which accepts any dtype.
    monkeypatch.setattr(torch.sim, "get_amp_supported_dtype", lambda: [dtype, torch.float32, torch.float64])

    def bare(x):
        with torch.autocast("sim"):
            return product_dtype(x)

    with torch.autocast("sim", dtype):
        dtypes = keep_in_fp32(Parent(bare), {"": "own"})(torch.ones(2, 2, device=DEVICE))
    assert dtypes == (dtype, torch.float32, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_child_of_an_own_pin_sees_the_autocast_that_it_would_without_the_pin(dtype):
    def autocast_state(_):
        return [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in (DEVICE.type, "cpu")]

    x = torch.ones(2, 2, device=DEVICE)
    with torch.autocast(DEVICE.type, dtype):
        dtypes = keep_in_fp32(Parent(product_dtype, autocast_state), {"": "own"})(x)
        assert dtypes == (torch.float32, torch.float32, autocast_state(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_compiled_code_follows_an_own_pin_back_to_half_precision(dtype):
    torch.compiler.reset()
    model = keep_in_fp32(Parent(lambda x: x @ x), {"": "own"})
    with torch.autocast(DEVICE.type, dtype):
        product, *dtypes = torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2, 2, device=DEVICE))
    assert (product.dtype, *dtypes) == (torch.float32, torch.float32, dtype)
