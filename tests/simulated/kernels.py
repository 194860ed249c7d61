"""The ops whose CUDA kernels behave unlike the CPU's, written after torch's source."""

import torch
from torch.nn import functional as F

_library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def register():
    _library.impl("count_nonzero.dim_IntList", _count_nonzero, "PrivateUse1")
    _library.impl("_scaled_dot_product_efficient_attention", _efficient_attention, "PrivateUse1")
    _library.impl("_scaled_dot_product_efficient_attention_backward", _efficient_attention_backward, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("scaled_dot_product_attention", _attention, key)


def _count_nonzero(tensor, dim):
    return (tensor != 0).long().sum(dim)  # CUDA's sum makes this int64 copy


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Always chooses the memory-efficient kernel."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        masked = torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=query.device)
        attn_mask = torch.where(attn_mask, 0.0, masked)
    for_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, for_backward, dropout_p, is_causal, scale=scale)[0]


def _scores(query, key, bias, causal, scale):
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores


def _weights(scores):
    """A row that is wholly masked gives zeros, but NaN is passed on."""
    return scores.softmax(-1).nan_to_num(0.0).where(~scores.isnan(), torch.nan)


def _efficient_attention(query, key, value, bias, for_backward, dropout=0.0, causal=False, *, scale=None):
    """As kernel_forward.h, it sums in fp32 and pads the logsumexp with +inf to a multiple of 32. It has no dropout."""
    with torch.autocast("sim", enabled=False):
        scores = _scores(query, key, bias, causal, scale or query.shape[-1] ** -0.5)
        output = (_weights(scores) @ value.float()).to(query.dtype)
        logsumexp = scores.logsumexp(-1).nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0.0)
        logsumexp = F.pad(logsumexp, (0, -query.shape[-2] % 32), value=torch.inf)
        seed, offset = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
        return output, logsumexp if for_backward else logsumexp[..., :0], seed, offset


def _efficient_attention_backward(
    gradient, query, key, value, bias, output, logsumexp, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    with torch.autocast("sim", enabled=False):
        gradient, scale = gradient.float(), scale or query.shape[-1] ** -0.5
        weights = _weights(_scores(query, key, bias, causal, scale))
        of_scores = weights * (gradient @ value.float().mT - (gradient * output).sum(-1, keepdim=True))
        of_inputs = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale, weights.mT @ gradient
        of_bias = of_scores.to(query.dtype) if wanted[3] else None
        return *(tensor.to(query.dtype) for tensor in of_inputs), of_bias
