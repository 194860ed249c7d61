import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from tests.dispatcher import dispatcher_state

MATRICES = [(8, 300), (300, 8)]
BATCHES = [(2, 8, 300), (2, 300, 8)]
PRODUCTS = {
    "mm": (torch.mm, MATRICES),
    "addmm": (lambda *tensors: torch.addmm(*tensors, beta=0.5, alpha=2), [(8,), *MATRICES]),
    "addmm_": (lambda bias, a, b: bias.clone().addmm_(a, b), [(8, 8), *MATRICES]),
    "bmm": (torch.bmm, BATCHES),
    "baddbmm": (torch.baddbmm, [(2, 8, 8), *BATCHES]),
    "addbmm": (torch.addbmm, [(8, 8), *BATCHES]),
}
SINGLE_KERNELS = {
    "conv1d": (F.conv1d, [(2, 16, 20), (4, 16, 3)]),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, stride=2, padding=1), [(2, 16, 9, 9), (4, 16, 3, 3), (4,)]),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=16), [(2, 16, 9, 9), (16, 1, 3, 3)]),
    "conv3d": (F.conv3d, [(1, 4, 5, 5, 5), (4, 4, 3, 3, 3)]),
    "conv_transpose2d": (F.conv_transpose2d, [(2, 16, 9, 9), (16, 4, 3, 3)]),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, 2), [(1, 2, 4, 4, 4)]),
    "bilinear": (lambda x: F.interpolate(x, size=3, mode="bilinear", antialias=True), [(1, 2, 8, 8)]),
    "bicubic": (lambda x: F.interpolate(x, size=3, mode="bicubic", antialias=True), [(1, 2, 8, 8)]),
}
OPS = PRODUCTS | SINGLE_KERNELS


def result_and_gradients(function, shapes, dtype):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).half().to(dtype).requires_grad_() for shape in shapes]
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, torch.randn(result.shape).half().to(dtype))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        parts = result if isinstance(result, tuple) else [result]
        self.seen += [(op.overloadpacket.__name__, part.dtype) for part in parts if part is not None]
        return result


@pytest.mark.parametrize("name", OPS)
def test_results_and_gradients_are_those_of_fp32_rounded_to_fp16(name):
    expected = result_and_gradients(*OPS[name], torch.float32)
    with fast_half_kernels():
        actual = result_and_gradients(*OPS[name], torch.float16)
    torch.testing.assert_close(actual, [tensor.half() for tensor in expected], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["addmm", "addmm_", "conv2d"])
def test_other_dtypes_are_untouched(name, dtype):
    expected = result_and_gradients(*OPS[name], dtype)
    with fast_half_kernels():
        torch.testing.assert_close(result_and_gradients(*OPS[name], dtype), expected, rtol=0, atol=0)


@pytest.mark.parametrize("mask_dtype", [None, torch.float16, torch.bool])
def test_attention_and_its_gradients_follow_fp32(mask_dtype):
    def attend(query, key, value):
        mask = None if mask_dtype is None else torch.ones(16, 16, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(query, key, value, mask.to(query) if mask_dtype == torch.half else mask)

    expected = result_and_gradients(attend, [(2, 2, 16, 8)] * 3, torch.float32)
    with fast_half_kernels():
        actual = result_and_gradients(attend, [(2, 2, 16, 8)] * 3, torch.float16)
    assert torch.equal(actual[0], expected[0].half())
    torch.testing.assert_close(actual, [tensor.half() for tensor in expected], rtol=2e-3, atol=2e-3)


def test_a_result_overflows_but_a_partial_sum_does_not():
    row = torch.full((1, 2), 300.0).half()
    with fast_half_kernels():
        assert torch.mm(row, torch.tensor([[300.0], [300.0]]).half()).item() == float("inf")
        assert torch.mm(row, torch.tensor([[300.0], [-300.0]]).half()).item() == 0


@pytest.mark.parametrize("shape", [(0,), (2, 2)])
def test_out_is_filled_and_returned(shape):
    out = torch.empty(shape).half()
    with fast_half_kernels():
        assert torch.mm(torch.ones(2, 3).half(), torch.ones(3, 2).half(), out=out) is out
    assert out.tolist() == [[3, 3], [3, 3]]


def test_mixed_dtypes_still_raise():
    with fast_half_kernels():
        with pytest.raises(RuntimeError, match="same dtype"):
            torch.mm(torch.ones(2, 2).half(), torch.ones(2, 2))
        with pytest.raises(RuntimeError, match="type"):
            nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2).half())


def test_channels_last_is_kept():
    images = torch.ones(2, 3, 8, 8).half().to(memory_format=torch.channels_last)
    with fast_half_kernels():
        assert nn.Conv2d(3, 4, 3).half()(images).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("inference", [False, True])
def test_a_dispatch_mode_sees_only_fp16_ops(inference):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 2)).half()
    images = torch.ones(2, 3, 3, 3).half()
    with fast_half_kernels(), torch.inference_mode(inference), Recorder() as recorder:
        result = model(images)
        if not inference:
            result.sum().backward()
    names, dtypes = zip(*recorder.seen, strict=True)
    assert set(dtypes) == {torch.float16}
    assert ({"conv2d", "linear"} if inference else {"convolution", "convolution_backward", "addmm", "mm"}) <= set(names)
    assert "_to_copy" not in names


def test_it_is_re_entrant_and_leaves_nothing_after_an_exception():
    before = dispatcher_state()
    with pytest.raises(KeyError), fast_half_kernels():
        inside = dispatcher_state()
        with fast_half_kernels():
            assert dispatcher_state() == inside
        assert dispatcher_state() == inside != before
        raise KeyError
    assert dispatcher_state() == before
