"""An op computed again in pieces gives what it gives whole."""

import pytest
import torch
from torch.nn import functional as F

from amp_recipes.numerics import finite, ops, slicing
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.torch_hooks import private_ops
from amp_recipes.tracing.recomputation import Recomputation

aten = torch.ops.aten


class Calls(private_ops.OpObserver):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(call := ops.Call(op, args, kwargs or {}))
        call.returned = op(*args, **call.kwargs)
        return call.returned


def half(*shape):
    return torch.randn(shape).half().requires_grad_()


def widened(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().float()
    return torch.float32 if value is torch.float16 else value


CONVOLUTION = "convolution convolution_backward"
PROGRAMS = [  # the ops to check, and a program that runs them
    ("addmm mm sum", lambda: F.linear(half(300, 200), half(150, 200), half(150))),
    ("bmm", lambda: half(3, 100, 130) @ half(3, 130, 90)),
    ("baddbmm", lambda: torch.baddbmm(half(90), half(3, 100, 130), half(3, 130, 90), beta=3, alpha=0.5)),
    ("mul", lambda: half(7, 1, 300) * half(40, 1)),
    ("_softmax _softmax_backward_data", lambda: half(30, 50, 20).softmax(1)),
    ("mean", lambda: half(30, 50, 20).mean((0, -1))),
    ("native_layer_norm native_layer_norm_backward", lambda: F.layer_norm(half(2, 200, 64), [64], half(64), half(64))),
    ("native_group_norm native_group_norm_backward", lambda: F.group_norm(half(16, 8, 200), 2, half(8), half(8))),
    (
        "native_batch_norm native_batch_norm_backward",
        lambda: F.batch_norm(half(4, 16, 400), None, None, half(16), half(16), training=True),
    ),
    (CONVOLUTION, lambda: F.conv2d(half(1, 12, 48, 48), half(10, 12, 3, 3), half(10), 2, 1)),
    (CONVOLUTION, lambda: F.conv_transpose2d(half(2, 12, 24, 24), half(12, 9, 2, 2), half(9), 2)),
    (CONVOLUTION, lambda: F.conv2d(half(1, 12, 48, 48), half(12, 1, 3, 3), groups=12)),
    (CONVOLUTION, lambda: F.conv2d(half(16, 8, 16, 16), half(8, 4, 3, 3), groups=2)),
    (
        "_scaled_dot_product_flash_attention_for_cpu",
        lambda: F.scaled_dot_product_attention(
            half(2, 8, 40, 16), half(2, 8, 40, 16), half(2, 8, 40, 16), half(40, 40).detach()
        ),
    ),
]


@pytest.mark.parametrize(("names", "program"), PROGRAMS)
def test_pieces_give_the_peak_of_the_whole(names, program):
    torch.manual_seed(0)
    with fast_half_kernels(), Calls() as seen:
        result = program()
        result.backward(torch.randn_like(result))
    calls = [call for call in seen.calls if call.name in names.split()]
    assert {call.name for call in calls} == set(names.split())
    for call in calls:
        whole = call.run({name: widened(value) for name, value in call.named.items()})
        for result in ops.dense_tensors([call.returned]):
            wider, index = Recomputation(call, result), call.index_of(result)
            assert wider.peak() == pytest.approx(finite.peak(whole[index]), rel=1e-4), (call.name, index)
            assert wider.cheap or index == 2, (call.name, index)


@pytest.mark.parametrize("shape", [(), (0, 3), (100_003,), (3, 70_001), (2, 3, 5, 4_001)])
def test_pieces_hold_each_value_once_and_are_small(shape):
    tensor = torch.zeros(shape).permute(*reversed(range(len(shape)))) if shape else torch.zeros(())
    for piece in slicing.pieces(tensor):
        assert piece.numel() <= slicing.piece_size(tensor.numel())
        piece += 1
    assert (tensor == 1).all()


def test_a_sample_estimates_the_share_that_underflows():
    torch.manual_seed(0)
    gradient = torch.rand(64, 32, 500) * 1e-7
    gradient[48:] = 0  # padding at the end
    call = ops.Call(aten._to_copy.default, (gradient,), {"dtype": torch.float16}, returned=gradient.half())
    kept, true = Recomputation(call, call.returned).nonzero_shares()
    assert 1 - kept / true == pytest.approx(2**-25 / 1e-7, abs=0.02)


def test_a_custom_op_that_draws_is_not_measured_and_leaves_the_generator_alone():
    @torch.library.custom_op("amp_recipes_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x * torch.rand_like(x)

    x = torch.ones(4).half()
    call = ops.Call(torch.ops.amp_recipes_tests.noisy.default, (x,), {}, returned=noisy(x))
    state = torch.get_rng_state()
    assert Recomputation(call, call.returned).peak() is None
    assert torch.get_rng_state().equal(state)
