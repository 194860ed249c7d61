"""CUDA's autocast policy, for tensors on a CPU.

CPU autocast has op lists of its own: it leaves ``exp``, ``pow``, ``sum`` and ``softmax`` in fp16, where CUDA widens
them, and widens some ops that CUDA leaves alone. A model would therefore overflow in other places than on a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import DispatchKey, Tensor

from amp_recipes.numerics.cpu import blocks
from amp_recipes.numerics.cpu.half_kernels import KERNELS, fast_half_kernels
from amp_recipes.numerics.ops import map_arguments
from amp_recipes.torch_hooks import private_ops
from amp_recipes.torch_hooks.kernel_overrides import (
    SharedOverrides,
    call_without_cpu_autocast,
    find_op,
    replace_kernels,
)
from amp_recipes.torch_hooks.patching import assigned


def _names(text: str, namespace: str = "aten") -> tuple[str, ...]:
    return tuple(f"{namespace}::{name}" for name in text.split())


# The tables hold only what differs. Where both devices agree (linear, conv2d, most losses), torch's kernel stays.
TO_HALF = _names("""
    _convolution _scaled_dot_product_flash_attention addmv addr chain_matmul convolution einsum gru_cell
    linalg_multi_dot lstm_cell mv rnn_relu_cell rnn_tanh_cell
""")
TO_FP32 = _names("""
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin cosh cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm
    layer_norm log log10 log1p log2 logsumexp native_layer_norm nuclear_norm nuclear_norm.dim pdist pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rms_norm rsqrt sinh softplus tan upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""")
FP32_UNLESS_DTYPE_GIVEN = _names("""
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod prod.dim_int
    softmax.int sum sum.dim_IntList
""")
FP32_NORMS = _names("norm.Scalar norm.ScalarOpt_dim")
TO_WIDEST = _names("addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot")
REFUSED = _names("binary_cross_entropy")
FP32_INSIDE = _names("deform_conv2d ps_roi_align ps_roi_pool roi_pool", "torchvision")
LEFT_ALONE = _names("""
    _addmm_activation _grid_sampler_2d_cpu_fallback _lu_with_info _native_multi_head_attention adaptive_avg_pool3d
    adaptive_max_pool3d avg_pool3d cat cholesky cholesky_inverse cholesky_solve conv1d.padding conv2d.padding
    conv3d.padding cross_entropy_loss ctc_loss.IntList ctc_loss.Tensor fake_quantize_per_tensor_affine fft_fft fft_fft2
    fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2
    fft_rfftn fractional_max_pool2d fractional_max_pool3d geqrf grid_sampler_2d grid_sampler_3d index_copy inverse
    linalg_cholesky linalg_cholesky_ex linalg_cond linalg_cond.p_str linalg_eig linalg_eigh linalg_eigvals
    linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_lstsq linalg_matrix_rank
    linalg_matrix_rank.atol_rtol_float linalg_matrix_rank.atol_rtol_tensor linalg_matrix_rank.tol_tensor linalg_qr
    linalg_solve linalg_svd linalg_svdvals linalg_tensorinv linalg_tensorsolve lu_solve max_pool3d max_unpool2d
    max_unpool3d mkldnn_rnn_layer multilabel_margin_loss_forward nanquantile nanquantile.scalar orgqr ormqr pinverse
    polar qr quantile quantile.scalar reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    replication_pad3d stack stft stft.center svd trace triangular_solve view_as_complex
""")
# On CUDA these reach `_cudnn_rnn`, which autocast runs in fp16. A CPU has no such op to hang the rule on.
RECURRENT = _names("gru.data gru.input lstm.data lstm.input rnn_relu.data rnn_relu.input rnn_tanh.data rnn_tanh.input")


def cuda_autocast_policy() -> AbstractContextManager[None]:
    """Make ``torch.autocast("cpu")`` cast what ``torch.autocast("cuda")`` casts, in the whole process. Re-entrant.

    It does not switch autocast on, and casts nothing while autocast is off.
    """
    return _POLICY_EVERYWHERE


def ready_for_blocks() -> AbstractContextManager[None]:
    """Register the policy and the fast kernels, which then act only in :func:`enter_block`'s blocks. Re-entrant."""
    return _READY_FOR_BLOCKS


@torch.compiler.disable
def enter_block(stack: ExitStack) -> None:
    """Until ``stack`` closes, give this thread's ops and their backward pass the policy and the fast kernels."""
    entered = ExitStack()
    stack.callback(_close, entered)
    entered.enter_context(blocks.block())
    entered.enter_context(_own_compile_cache())


_close = torch.compiler.disable(ExitStack.close)  # the block may stand in a compiled function


@contextmanager
def cpu_fp16() -> Iterator[None]:
    """Real fp16 autocast on a CPU, with CUDA's op policy and fast kernels, for a plain PyTorch loop.

    Backward needs the kernels too (and the policy, under activation checkpointing), but not autocast. So call it
    inside this context, under ``torch.autocast("cpu", enabled=False)``.

    Example:
        >>> layer = torch.nn.Linear(4, 4)
        >>> with cpu_fp16():
        ...     hidden = layer(torch.ones(2, 4))
        ...     loss = hidden.exp().sum()
        ...     with torch.autocast("cpu", enabled=False):
        ...         loss.backward()
        >>> hidden.dtype, loss.dtype
        (torch.float16, torch.float32)
    """
    # No cache of cast weights: it would go stale if the optimizer stepped inside the context.
    with cuda_autocast_policy(), fast_half_kernels(), torch.autocast("cpu", torch.float16, cache_enabled=False):
        yield


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.is_floating_point() and value.dtype != torch.float64


def _run_in(dtype: torch.dtype, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        return value.to(dtype) if _is_eligible(value) and value.dtype != dtype else value

    return op(*map_arguments(cast, args), **kwargs)  # none of these ops has a keyword-only tensor


def _to_half(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _run_in(torch.get_autocast_dtype("cpu"), op, *args, **kwargs)


def _to_widest(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_fp32 = any(_is_eligible(value) and value.dtype == torch.float32 for value in args)
    return _run_in(torch.float32 if has_fp32 else torch.get_autocast_dtype("cpu"), op, *args, **kwargs)


def _fp32_unless_dtype_given(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if _is_eligible(args[0]) and not given:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _fp32_inside(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = _run_in(torch.float32, op, *args, **kwargs)
    dtype = args[0].dtype
    return tuple(part.to(dtype) for part in result) if isinstance(result, tuple) else result.to(dtype)


def _refuse(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast: CUDA refuses them, and"
        " so does its policy on a CPU. Drop the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def _autocast_kernels() -> dict[str, Callable[..., Any]]:
    rules: dict[tuple[str, ...], Callable[..., Any]] = {
        TO_HALF: _to_half,
        RECURRENT: _to_half,
        TO_FP32: partial(_run_in, torch.float32),
        FP32_NORMS: partial(_run_in, torch.float32),
        FP32_UNLESS_DTYPE_GIVEN: _fp32_unless_dtype_given,
        TO_WIDEST: _to_widest,
        FP32_INSIDE: _fp32_inside,
        REFUSED: _refuse,
    }
    # The lists change a little between torch's releases, so the installed one has the last word.
    kernels: dict[str, Callable[..., Any]] = {}
    for name in LEFT_ALONE:
        if _casts(name, DispatchKey.AutocastCPU) and not _casts(name, DispatchKey.AutocastCUDA):
            kernels[name] = _kernel_for(name, None)
    for names, rule in rules.items():
        for name in names:
            if name in RECURRENT or _casts(name, DispatchKey.AutocastCUDA):
                kernels[name] = _kernel_for(name, rule)
    return kernels


def _kernel_for(name: str, rule: Callable[..., Any] | None) -> Callable[..., Any]:
    """Return a kernel that follows ``rule``, or casts nothing, where the policy acts, and is torch's elsewhere."""
    op = find_op(name)
    uncast = partial(private_ops.below_cpu_autocast, op)
    has_rule = _casts(name, DispatchKey.AutocastCPU)
    torchs_own = torch.library.get_kernel(op, "AutocastCPU").call_boxed if has_rule else uncast

    def kernel(keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        if not _POLICY.act_here():
            return torchs_own(keyset, *args, **kwargs)
        if rule is None:
            return uncast(keyset, *args, **kwargs)
        return call_without_cpu_autocast(rule, op, *args, **kwargs)

    return kernel


def _casts(name: str, autocast: DispatchKey) -> bool:
    op = find_op(name)
    return op is not None and op.has_kernel_for_dispatch_key(autocast)


def _no_fused_attention() -> AbstractContextManager[None]:
    # nn.MultiheadAttention and nn.TransformerEncoder leave their fused path under CUDA's autocast, but not the CPU's.
    mha: Any = torch.backends.mha
    original = mha.get_fastpath_enabled

    @torch.compiler.assume_constant_result
    def may_fuse() -> bool:
        return original() and not _POLICY.act_here()

    def get_fastpath_enabled() -> bool:
        if not torch.jit.is_scripting():  # TorchScript compiles this function too
            return may_fuse()
        return True

    return assigned(mha, get_fastpath_enabled=get_fastpath_enabled)  # the switch itself is the whole process's


@contextmanager
def _own_compile_cache() -> Iterator[None]:
    # torch.compile's cache on disk knows that autocast was on, but not which policy cast the ops.
    config = torch.compiler.config
    if _CACHE_TAG in config.cache_key_tag:
        yield
        return
    config.cache_key_tag += _CACHE_TAG
    try:
        yield
    finally:
        config.cache_key_tag = config.cache_key_tag.replace(_CACHE_TAG, "")


_CACHE_TAG = "+cuda-autocast-policy"
_POLICY = blocks.Overrides(
    lambda: [replace_kernels("AutocastCPU", _autocast_kernels(), with_keyset=True), _no_fused_attention()]
)
_POLICY_EVERYWHERE = SharedOverrides(lambda: [_POLICY.everywhere, _own_compile_cache()])
_READY_FOR_BLOCKS = SharedOverrides(lambda: [_POLICY.installed, KERNELS.installed, blocks.FOLLOWING_BACKWARD])
