import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision.ops as vision
from torch import nn
from torch._subclasses import FakeTensorMode

from amp_recipes.numerics.cpu import cuda_policy
from amp_recipes.numerics.cpu.cuda_policy import cpu_fp16, cuda_autocast_policy
from tests.dispatcher import dispatcher_state, registered_ops

CUDA_KERNELS_ONLY = {
    f"aten::{name}"
    for name in (
        "_cudnn_rnn",
        "_thnn_fused_gru_cell",
        "_thnn_fused_lstm_cell",
        "cudnn_convolution",
        "cudnn_convolution_transpose",
    )
}


def unnamed(ops):
    """Drop the overloads for named tensors, which only older releases of torch have, and which the policy omits."""
    return {op for op in ops if "name" not in op.lower()}


def header_list(macro):
    """The ops of one of CUDA's lists, from the header that torch compiles them from."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    body = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)[1]
    names = re.findall(r'"([\w.]+)"', body) or re.findall(r"_\(([\w, ]+)\)", body)
    assert names
    return unnamed(f"aten::{name.replace(', ', '.')}" for name in names)


@pytest.mark.parametrize(
    ("macro", "table"),
    [
        ("LOWER_PRECISION_FP", cuda_policy.TO_HALF),
        ("FP32", cuda_policy.TO_FP32),
        ("FP32_SET_OPT_DTYPE", cuda_policy.FP32_UNLESS_DTYPE_GIVEN),
        ("DIFFERENT_REDISPATCH_SIGNATURE", cuda_policy.FP32_NORMS),
        ("PROMOTE", cuda_policy.TO_WIDEST),
    ],
)
def test_each_table_is_torchs_cuda_list(macro, table):
    listed = header_list(macro) - CUDA_KERNELS_ONLY
    # Only for these two rules does CPU autocast have kernels that already do as CUDA's.
    shared = registered_ops("AutocastCPU") if macro in ("LOWER_PRECISION_FP", "FP32") else set()
    assert set(table) & registered_ops("AutocastCUDA") == listed - shared


def test_the_cpu_casts_exactly_the_ops_that_cuda_casts():
    cuda = registered_ops("AutocastCUDA")
    with cuda_autocast_policy():
        cpu = registered_ops("AutocastCPU") - (set(cuda_policy.LEFT_ALONE) - cuda) - set(cuda_policy.RECURRENT)
    assert unnamed(cpu) == unnamed(cuda) - CUDA_KERNELS_ONLY


def cube(x):
    return x.view(1, 1, 4, 2, 2)


def image(x):
    return x.view(1, 4, 2, 2)


def labels(x):
    return x.new_zeros(4, dtype=torch.long)


def boxes(x):
    return x.new_zeros(1, 5)


def unary(*names, module=torch):
    return {name: getattr(module, name) for name in names}


def binary(*names, module=torch):
    return {name: lambda x, name=name: getattr(module, name)(x, x) for name in names}


# Each takes a 4x4 tensor.
CALLS = {
    **unary("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log1p", "log2", "reciprocal", "rsqrt"),
    **unary("sinh", "tan", "sum", "prod", "norm", "square", "pdist"),
    **unary("sqrt", "sigmoid", "tanh", "mean", "var", "relu", "trace"),
    **unary("softplus", "gelu", "normalize", module=F),
    **unary("vector_norm", "matrix_norm", module=torch.linalg),
    **binary("mm", "matmul", "pow", "atan2", "dist", "cdist", "tensordot", "add", "mul"),
    **binary("linear", "cosine_similarity", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", module=F),
    **binary("soft_margin_loss", "poisson_nll_loss", "hinge_embedding_loss", module=F),
    **binary("binary_cross_entropy_with_logits", module=F),
    "x ** 2": lambda x: x**2,
    "2 ** x": lambda x: 2**x,
    "1 / x": lambda x: 1 / x,
    "softmax": lambda x: x.softmax(0),
    "softmax to fp16": lambda x: x.softmax(0, torch.float16),
    "log_softmax": lambda x: F.log_softmax(x, dim=0),
    "logsumexp": lambda x: x.logsumexp(0),
    "cumsum": lambda x: x.cumsum(0),
    "cumprod": lambda x: x.cumprod(0),
    "sum over a dim": lambda x: x.sum(0, keepdim=True),
    "sum to fp16": lambda x: x.sum(dtype=torch.float16),
    "sum of integers": lambda x: labels(x).sum(),
    "norm op": lambda x: torch.ops.aten.norm.ScalarOpt_dim(x, 2, [0]),
    "renorm": lambda x: x.renorm(2, 0, 1.0),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "rms_norm": lambda x: F.rms_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(image(x), 2),
    "cross_entropy": lambda x: F.cross_entropy(x, labels(x)),
    "cross_entropy of probabilities": lambda x: F.cross_entropy(x, x),
    "nll_loss": lambda x: F.nll_loss(x, labels(x)),
    "nearest": lambda x: F.interpolate(image(x), scale_factor=2),
    "bilinear": lambda x: F.interpolate(image(x), scale_factor=2, mode="bilinear"),
    "conv2d": lambda x: F.conv2d(image(x), image(x)),
    "conv2d, same": lambda x: F.conv2d(image(x), x.view(4, 4, 1, 1), padding="same"),
    "conv_transpose2d": lambda x: F.conv_transpose2d(image(x), x.view(4, 4, 1, 1)),
    "prelu": lambda x: F.prelu(x, x.select(0, 0)),
    "mv": lambda x: x.mv(x.select(0, 0)),
    "addr": lambda x: x.addr(x.select(0, 0), x.select(0, 0)),
    "einsum": lambda x: torch.einsum("ij,ij->i", x, x),
    "multi_dot": lambda x: torch.linalg.multi_dot([x, x, x]),
    "attention": lambda x: F.scaled_dot_product_attention(image(x), image(x), image(x)),
    "dot": lambda x: x.view(-1).dot(x.view(-1)),
    "dot with fp16": lambda x: x.view(-1).dot(x.view(-1).half()),
    "addcmul with fp16": lambda x: x.half().addcmul(x, x, value=2),
    "index_put with fp16": lambda x: x.half().index_put((labels(x),), x),
    "scatter_add with fp16": lambda x: x.half().scatter_add(0, labels(x).view(1, 4), x),
    "grid_sample": lambda x: F.grid_sample(image(x), image(x), align_corners=False),
    "cat with fp16": lambda x: torch.cat([x, x.half()]),
    "stack": lambda x: torch.stack([x, x]),
    "reflect": lambda x: F.pad(image(x), (1, 1, 1, 1), mode="reflect"),
    "replicate": lambda x: F.pad(image(x), (1, 1, 1, 1), mode="replicate"),
    "max_pool3d": lambda x: F.max_pool3d(cube(x), 2),
    "avg_pool3d": lambda x: F.avg_pool3d(cube(x), 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(cube(x), 2),
    "roi_align": lambda x: vision.roi_align(image(x), boxes(x), 2),
    "roi_pool": lambda x: vision.roi_pool(image(x), boxes(x), 2),
    "ps_roi_align": lambda x: vision.ps_roi_align(image(x), boxes(x), 2),
    "ps_roi_pool": lambda x: vision.ps_roi_pool(image(x), boxes(x), 2),
    "deform_conv2d": lambda x: vision.deform_conv2d(image(x), x.new_zeros(1, 2, 2, 2), x.view(4, 4, 1, 1)),
}


@contextmanager
def fake_cuda_autocast():
    """Torch's own CUDA autocast kernels, on tensors that have a device and a dtype but no memory."""
    torch.set_autocast_enabled("cuda", True)  # torch.autocast would refuse without a GPU
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("gpu", ["fake", pytest.param("real", marks=pytest.mark.cuda)])
def test_each_op_gives_the_dtype_that_cuda_autocast_gives(gpu, dtype):
    calls = {name: call for name, call in CALLS.items() if dtype != torch.float64 or "with fp16" not in name}

    def result_dtypes(device):
        return {name: call(torch.full((4, 4), 0.5, dtype=dtype, device=device)).dtype for name, call in calls.items()}

    with fake_cuda_autocast() if gpu == "fake" else torch.autocast("cuda"):
        expected = result_dtypes("cuda")
    with cpu_fp16():
        assert result_dtypes("cpu") == expected


def test_exp_and_sum_overflow_under_cpu_autocast_but_not_under_cudas_policy():
    def finite():
        return [bool(x.isfinite()) for x in (torch.tensor(12.0).half().exp(), torch.full((2,), 6e4).half().sum())]

    with torch.autocast("cpu", torch.float16):
        assert finite() == [False, False]
    with cpu_fp16():
        assert finite() == [True, True]


def test_binary_cross_entropy_is_refused_as_on_cuda():
    with fake_cuda_autocast(), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(torch.ones(2, device="cuda"), torch.ones(2, device="cuda"))
    with cpu_fp16():
        with pytest.raises(RuntimeError, match=r"unsafe to autocast.*BCEWithLogitsLoss"):
            F.binary_cross_entropy(torch.ones(2), torch.ones(2))
        assert torch.is_autocast_enabled("cpu")


def test_disabling_autocast_switches_the_whole_policy_off():
    x = torch.full((4, 4), 0.5)
    with cpu_fp16(), torch.autocast("cpu", enabled=False):
        assert x.half().exp().dtype == x.half().sum().dtype == torch.float16
        assert torch.einsum("ij,jk", x, x).dtype == nn.GRU(4, 4)(x)[0].dtype == torch.float32
        assert F.binary_cross_entropy(x, x).item() == pytest.approx(0.6931, abs=1e-4)


def test_an_inner_bf16_region_casts_to_bf16():
    with cpu_fp16(), torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, 2).mv(torch.ones(2)).dtype == torch.bfloat16


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_in_fp16_and_follow_fp32(kind, packed):
    torch.manual_seed(0)
    layer, steps = kind(4, 6, num_layers=2, bidirectional=True), torch.randn(5, 2, 4)

    def output_and_gradient():
        output = layer(nn.utils.rnn.pack_padded_sequence(steps, [5, 3]))[0].data if packed else layer(steps)[0]
        return output, torch.autograd.grad(output.sum(), layer.weight_ih_l0)[0]

    expected = output_and_gradient()
    with cpu_fp16():
        output, gradient = output_and_gradient()
    assert output.dtype == torch.float16
    torch.testing.assert_close((output.float(), gradient), expected, rtol=0.01, atol=0.01)


def test_a_transformer_layer_gives_the_same_result_in_evaluation_as_in_training():
    torch.manual_seed(0)
    layer, tokens = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), torch.randn(2, 5, 8)
    with cpu_fp16(), torch.no_grad():
        torch.testing.assert_close(layer.eval()(tokens), layer.train()(tokens), rtol=0, atol=0)


def test_a_graph_cached_under_cpu_autocast_is_not_reused():
    def compiled_dtype():
        torch.compiler.reset()  # as in a new process, where only the cache on disk remains
        return torch.compile(lambda x: x.exp())(torch.ones(2).half()).dtype

    if not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    with torch.autocast("cpu", torch.float16, cache_enabled=False):
        assert compiled_dtype() == torch.float16
    with cpu_fp16():
        assert compiled_dtype() == torch.float32


def test_a_weight_changed_inside_the_context_is_cast_again():
    layer = nn.Linear(1, 1, bias=False)
    with cpu_fp16():
        layer(torch.ones(1))
        nn.init.constant_(layer.weight, 3)
        assert layer(torch.ones(1)).item() == 3


def test_nothing_is_left_after_an_exception():
    before = dispatcher_state()
    with pytest.raises(KeyError), cpu_fp16():
        assert dispatcher_state() != before
        raise KeyError
    assert dispatcher_state() == before
    assert not torch.is_autocast_enabled("cpu")
