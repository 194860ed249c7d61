"""Kernels that the tracer must not misjudge. NumPy stands in for Triton, and the faults of kernels are simulated."""

import gc
import re
import weakref
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, Guard, diagnose
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.torch_hooks.kernel_overrides import wrap_kernel
from amp_recipes.tracing.meter import Meter
from amp_recipes.tracing.tracer import Tracer
from tests import simulated
from tests.toys import DEVICE, Apply, Toy, fit, mlp, overflowing_mlp, regression, summary


def diagnosed(net, x):
    net, x = net.to(DEVICE), x.to(DEVICE)

    def step():
        with torch.autocast(DEVICE.type, torch.float16):
            return net(x)

    return diagnose(net, step)


def tracer_of(net, meter=None):
    return Tracer(ModuleTree(net), {}, meter or Meter(underflow=True))


def linear(inputs, outputs, weight):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.constant_(layer.weight, weight)
    return layer


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_traced_tensors_are_freed_as_early_as_untraced_ones(no_collector):
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Apply(lambda x: seen.extend(reference() is None for reference in dropped))

        def forward(self, x):
            x = x * 1e3
            dropped.append(weakref.ref(x))
            with suppress(RuntimeError):
                x @ x
            x = x.mul_(1e3) * 2  # an overflow, so that it is computed again
            self.child(x)

    dropped, seen, net = [], [], Parent()
    with tracer_of(net):
        net(torch.ones(2, 3).half())
    assert seen == [True]


def test_code_that_holds_its_locals_keeps_them():
    class Reflective(nn.Module):
        def forward(self, x):
            given = locals()
            return x * 2 + given["x"]

    with tracer_of(net := Reflective()):
        assert net(torch.ones(())) == 3


@pytest.mark.parametrize(
    ("layer", "wording"),
    [
        (lambda: linear(300, 200, 2.0), "mm at .* reaches 1.2e5"),
        (lambda: Apply(lambda x: x.half().mul_(500)), "mul_ at .* reaches 1e5"),
        (lambda: Apply(lambda x: x.half().cummax(0)[0].index_add(0, torch.zeros(400).long(), x.half())), "reaches"),
    ],
)
def test_a_large_overflow_gets_its_true_peak(layer, wording):
    incident = diagnosed(nn.Sequential(layer()), torch.full((400, 300), 200.0))
    assert incident.cause == "precision"
    assert re.search(wording, incident.message)


@pytest.mark.parametrize(
    ("op", "layer"), [("mm", linear(300, 200, 0.1)), ("mul_.Tensor", Apply(lambda x: x.half().mul_(x.half())))]
)
def test_a_faulty_kernel_is_told_from_an_overflow_on_a_large_tensor(op, layer):
    def faulty(kernel, *args):
        result = kernel(*args)
        if result.dtype == torch.float16:
            result[-1, -1] = torch.inf
        return result

    with wrap_kernel(f"aten::{op}", "CPU", faulty):
        assert diagnosed(nn.Sequential(layer), torch.ones(400, 300)).cause == "kernel"


@pytest.mark.parametrize(("allowed", "cause"), [(True, "precision"), (False, "kernel")])
def test_a_product_whose_partial_sums_overflow_names_the_switch_that_allows_it(allowed, cause, request):
    def in_two_halves(kernel, a, b):
        return kernel(a[:, :2], b[:2]) + kernel(a[:, 2:], b[2:])

    allow = partial(setattr, torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction")
    request.addfinalizer(partial(allow, True))
    allow(allowed)
    with wrap_kernel("aten::mm", "CPU", in_two_halves):
        incident = diagnosed(nn.Sequential(linear(4, 2, 1.0)), torch.tensor([[4e4, 4e4, -3e4, -3e4]]))
    assert incident.cause == cause
    assert ("matmul.allow_fp16_reduced_precision_reduction = False" in incident.message) == allowed


@pytest.mark.parametrize(
    "noisy",
    [lambda x: torch.native_dropout(x, 0.3, True)[0], lambda x: torch.ones_like(x).exponential_(2e-5)],
    ids=["dropout", "exponential"],
)
def test_a_random_op_that_overflows_is_not_called_faulty(noisy):
    incidents = []
    for seed in range(16):
        torch.manual_seed(seed)
        incidents.append(diagnosed(nn.Sequential(Apply(noisy)), torch.tensor([6e4, 1.0]).half()))
    assert {incident.cause for incident in incidents if incident} == {"precision"}


def test_underflow_inside_the_backward_op_of_softmax_is_counted():
    scores, meter = torch.zeros(4, 256, dtype=torch.float16, requires_grad=True), Meter(underflow=True)
    gradient = torch.linspace(-1e-6, 1e-6, 256).half().expand(4, -1)
    with tracer_of(nn.Identity(), meter):
        scores.softmax(-1).backward(gradient)
    assert not scores.grad.any()
    assert meter.report().grad_underflow == 1


@pytest.mark.parametrize("cache_enabled", [False, True])
def test_an_error_in_a_custom_backward_is_blamed_on_the_module_of_its_function(cache_enabled):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient  # outside autocast, so fp16 meets fp32

    class Fused(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight)

    net = nn.Sequential(nn.Linear(4, 4), nn.GELU(), Fused(4, 4, bias=False), nn.Linear(4, 1)).to(DEVICE)

    def forward_backward(x):
        with torch.autocast(DEVICE.type, torch.float16, cache_enabled=cache_enabled):
            loss = net(x).float().mean()
        guard.scaler.scale(loss).backward()

    with Guard(net, init_scale=8.0) as guard:
        guard.run(forward_backward, torch.ones(2, 4, device=DEVICE))
    assert summary(guard) == [(0, "precision", "2", "pinned")]


def unseen(function, into):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = into(x)
            ctx.mark_dirty(*[x] * (result is x))
            with np.errstate(all="ignore"), torch.utils._python_dispatch._disable_current_modes():
                result.detach().numpy()[:] = function(x.detach().numpy())
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return Apply(Kernel.apply)


OUTPUTS = pytest.mark.parametrize("into", [torch.empty_like, torch.zeros_like, lambda x: x])


@OUTPUTS
def test_an_overflow_in_an_unseen_kernel_is_blamed_on_its_module(into):
    net = mlp(unseen(lambda x: x * 1e3 * 1e3, into), nn.LayerNorm(16))
    fit(Toy(net, regression(2)), guard := AmpGuard())
    assert summary(guard) == [(0, "precision", "net.1", "pinned")]
    assert "a custom kernel" in guard.incidents[0].message


@OUTPUTS
def test_nan_from_an_unseen_kernel_is_not_called_bad_data(into):
    net = mlp(unseen(lambda x: np.log(-abs(x)), into), nn.LayerNorm(16))
    fit(Toy(net, regression(1)), guard := AmpGuard())
    assert summary(guard) == [(0, "math", "net.1", "skipped")]


def test_an_unseen_kernel_that_corrupts_a_finite_batch_is_not_called_bad_data():
    net = nn.Sequential(unseen(lambda x: np.log(-abs(x)), lambda x: x), mlp())
    fit(Toy(net, regression(1)), guard := AmpGuard())
    assert summary(guard) == [(0, "math", "net.0", "skipped")]


@pytest.mark.parametrize("first", [True, False])
def test_an_unseen_kernel_that_passes_bad_data_on_is_not_blamed(first):
    kernel = unseen(np.negative, torch.empty_like)
    fit(Toy(nn.Sequential(kernel, mlp()) if first else mlp(kernel), regression(2, nan_in=[1])), guard := AmpGuard())
    assert [incident.cause for incident in guard.incidents] == ["data"]


def test_an_unseen_kernel_that_passes_an_overflow_on_is_not_blamed():
    net = overflowing_mlp()
    net.insert(1, unseen(np.negative, torch.empty_like))
    fit(Toy(net, regression(1)), guard := AmpGuard())
    assert summary(guard) == [(0, "precision", "net.0", "pinned")]


def self_attention(x):
    return x + 0.01 * F.scaled_dot_product_attention(x, x, x)


@pytest.mark.simulated
def test_the_padding_of_attention_is_no_origin():
    with tracer_of(nn.Identity()) as tracer:
        self_attention(torch.randn(1, 1, 33, 8).half().to(DEVICE).requires_grad_()).sum().backward()
    assert tracer.taints.origins == []


@pytest.mark.simulated
def test_a_gradient_overflow_in_padded_attention_gets_its_true_peak():
    key = torch.zeros(1, 1, 33, 8, device=DEVICE)
    key[0, 0, 0] = 10  # every query attends to it, so its value's gradient is a sum over all of them
    attend = Apply(lambda value: F.scaled_dot_product_attention(torch.ones_like(value), key.to(value), value))
    net = nn.Sequential(nn.Linear(8, 8), attend, Apply(lambda x: (x.float() * 4000).sum()))
    incident = diagnosed(net, torch.randn(1, 1, 33, 8))
    assert incident.module == "1"
    assert "reaches 1.32e5" in incident.message


@pytest.mark.simulated
def test_a_transient_fault_is_found_behind_many_padded_attentions():
    glitch = Apply(lambda x: x * torch.full_like(x, 1.0 if guard.replaying else torch.nan))
    layers = [nn.Linear(8, 8), *(Apply(self_attention) for _ in range(36)), glitch, nn.Linear(8, 8)]
    fit(Toy(nn.Sequential(*layers), [[torch.randn(1, 1, 33, 8)] * 2]), guard := AmpGuard(audit_every=0))
    assert summary(guard) == [(0, "transient", "net.37", "retried")]


@pytest.mark.simulated
def test_fp32_is_computed_again_without_float64_on_the_device():
    masked = Apply(lambda x: (x.float() + torch.arange(16.0, device=x.device).float().log()).softmax(-1))
    with simulated.no_float64():
        fit(Toy(mlp(masked), regression(1)), guard := AmpGuard(init_scale=8.0), precision="16-true")
        with tracer_of(nn.Identity()) as tracer:
            torch.full((2,), 1e30, device=DEVICE).square()
    assert guard.incidents == []
    assert tracer.taints.origins[0].true_peak == pytest.approx(1e60)


@pytest.mark.simulated
@pytest.mark.parametrize("spare", [0, 64, 4096])
def test_without_memory_for_its_own_work_the_tracer_still_follows_an_overflow(spare):
    x = torch.full((400, 300), 200.0).half().to(DEVICE)
    with tracer_of(nn.Identity()) as tracer, simulated.capacity(x.nbytes + spare):
        result = (x * 500).add_(1)
    (origin,) = tracer.taints.origins_of(result)
    assert (origin.site.op, origin.true_peak, origin.miscomputed) == ("mul", None, False)


def test_an_ordinary_bug_keeps_its_variables_for_a_debugger():
    with pytest.raises(RuntimeError, match="shape") as raised:
        fit(Toy(mlp(Apply(lambda hidden: hidden.view(7, 7))), regression(1)), AmpGuard())
    assert any("hidden" in entry.locals for entry in raised.traceback)


@pytest.mark.cpu_only("it names the CPU's attention kernel")
def test_a_masks_inf_does_not_excuse_a_simulated_faulty_attention_kernel():
    def faulty(kernel, *args, **kwargs):
        result = kernel(*args, **kwargs)
        if result[0].dtype == torch.float16:
            result[0][0, 0, 0, 0] = torch.inf
        return result

    def attend(x):
        mask = torch.full((4, 4), -torch.inf).triu(1)
        return nn.functional.scaled_dot_product_attention(x, x, x, mask)

    with wrap_kernel("aten::_scaled_dot_product_flash_attention_for_cpu", "CPU", faulty):
        assert diagnosed(nn.Sequential(Apply(attend)), torch.ones(2, 2, 4, 8)).cause == "kernel"
