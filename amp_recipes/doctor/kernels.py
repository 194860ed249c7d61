"""Compare the device's half-precision kernels with fp32 on the CPU. No fault is simulated here."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from amp_recipes.doctor.finding import Finding, Grade, first_line
from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels
from amp_recipes.numerics.finite import HALF_DTYPES, dtype_name

LIMIT = 8.0  # in the dtype's epsilons. Rounding an exact result costs about 0.2
Shape = tuple[int, ...]


class Op(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    shapes: Sequence[Shape]
    large: bool = False  # run forward alone, and on a CPU not in bf16, where torch's own kernels may take minutes


def convolution(where: str, images: Shape, channels: int, size: int, stride: int = 1) -> Op:
    name = f"{where}, {size}x{size} convolution of {'x'.join(map(str, images))} to {channels}"
    function = partial(F.conv2d, stride=stride, padding=size // 2)
    return Op(name, function, [images, (channels, images[1], size, size)], large=True)


# Every convolution of the two models that gave NaN on GTX 16xx cards. See docs/recipes.md.
REPORTED = [
    convolution("ResNet-18", (124, 3, 32, 32), 64, 7, stride=2),
    *(convolution("ResNet-18", (124, 64 * n, 8 // n, 8 // n), 64 * n, 3) for n in (1, 2, 4, 8)),
    *(convolution("ResNet-18", (124, 64 * n, 8 // n, 8 // n), 128 * n, k, stride=2) for n in (1, 2, 4) for k in (3, 1)),
    *(convolution("super-resolution", (4, ins, 64, 64), outs, 3) for ins, outs in ((3, 128), (128, 256), (256, 512))),
]
COMMON = [
    Op("linear", F.linear, [(64, 512), (384, 512), (384,)]),
    Op("batched matmul", torch.bmm, [(8, 65, 127), (8, 127, 33)]),
    Op("convolution", partial(F.conv2d, padding=1), [(8, 32, 16, 16), (32, 32, 3, 3)]),
    Op("depthwise convolution", partial(F.conv2d, padding=1, groups=32), [(8, 32, 16, 16), (32, 1, 3, 3)]),
    Op("transposed convolution", partial(F.conv_transpose2d, stride=2), [(8, 32, 8, 8), (32, 16, 2, 2)]),
    Op("attention", partial(F.scaled_dot_product_attention, is_causal=True), 3 * [(2, 4, 128, 64)]),
    Op("batch norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), [(8, 32, 8, 8), (32,), (32,)]),
    Op("layer norm", lambda x, w, b: F.layer_norm(x, [512], w, b), [(64, 512), (512,), (512,)]),
    Op("softmax", partial(F.softmax, dim=-1), [(64, 1000)]),
    Op("GELU", F.gelu, [(64, 512)]),
    Op("long sum", partial(torch.sum, dim=1), [(64, 8192)]),
]


def check_kernel(op: Op, device: torch.device) -> Finding:
    """Compare ``op`` with fp32 on inputs that fp16 and bf16 hold exactly, so any difference is the kernel's."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).bfloat16().half().float() for shape in op.shapes]
    reference = _results(op, inputs)
    grades, details = zip(*(_compare(op, inputs, reference, device, dtype) for dtype in HALF_DTYPES), strict=True)
    return Finding(op.name, max(grades, key=list(Grade).index), ", ".join(details))


def _compare(
    op: Op, inputs: list[Tensor], reference: list[Tensor], device: torch.device, dtype: torch.dtype
) -> tuple[Grade, str]:
    name = dtype_name(dtype)
    if dtype == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        return Grade.OK, "no bf16 on this card"
    if dtype == torch.bfloat16 and device.type == "cpu" and op.large:
        return Grade.OK, "bf16 left out"
    try:
        with fast_half_kernels() if device.type == "cpu" else nullcontext():
            results = _results(op, [tensor.to(device, dtype) for tensor in inputs])
    except (RuntimeError, TypeError) as error:
        return Grade.NOT_RUN, f"{name} raised {first_line(error)}"
    errors = [float((ours - true).norm() / true.norm()) for ours, true in zip(results, reference, strict=True)]
    if not all(map(math.isfinite, errors)):
        return Grade.FAILED, f"{name} gives NaN or inf"
    worst = max(errors) / torch.finfo(dtype).eps
    return Grade.OK if worst <= LIMIT else Grade.FAILED, f"{name} {worst:.1f}"


def _results(op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """The output and the inputs' gradients, in fp32 on the CPU."""
    inputs = [tensor.detach().requires_grad_(not op.large) for tensor in inputs]
    output = op.function(*inputs)
    results = [output]
    if not op.large:
        signs = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).sign()
        results += torch.autograd.grad(output, inputs, signs.to(output))
    return [result.detach().cpu().float() for result in results]
