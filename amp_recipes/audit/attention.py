"""What one of torch's fused attention kernels should give, by the plain formula. Most of them have no fp32 form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.numerics.ops import Call

_BY_QUERY = ("query", "grad_out", "grad_out_")
_MASKS = ("attn_mask", "attn_bias")
_SCORES_AN_ELEMENT = 4  # of the room for a copy; the scores are gone as soon as the op is judged


class Rows(NamedTuple):
    """Some rows of a kernel's first result, and the arguments of :func:`by_formula` for them."""

    block: tuple[slice, ...]
    named: dict[str, Any]


def is_fused(call: Call) -> bool:
    """Whether ``call`` is such a kernel or its backward pass, on tensors of (batch, heads, positions, channels)."""
    if not call.is_aten or "scaled_dot_product" not in call.name:
        return False
    return all(call.named[name].dim() == 4 and not call.named[name].is_nested for name in ("query", "key", "value"))


def last_rows(call: Call, most: int) -> Rows | None:
    """Return the whole call if its scores are few beside ``most``, or else the last queries of the last sample."""
    named = call.named
    samples, heads, queries, _ = named["query"].shape
    keys = named["key"].shape[2]
    if named.get("is_causal") and queries != keys:
        return None  # the kernels disagree on the corner at which the mask begins
    fitting = _SCORES_AN_ELEMENT * most // max(heads * keys, 1)
    last = slice(None) if fitting >= samples * queries else slice(-1, None)
    block = (last, slice(None), slice(-max(fitting, 1), None))
    parts = {name: named[name][block] for name in _BY_QUERY if name in named}
    parts |= {name: named[name][last] for name in ("key", "value")}
    for name in _MASKS:
        if named.get(name) is not None:
            parts["mask"] = named[name].expand(samples, heads, queries, keys)[block]
    return Rows(block, parts | {"is_causal": named.get("is_causal"), "scale": named.get("scale")})


def by_formula(named: dict[str, Any]) -> Tensor:
    """Return the attention's output, or in a backward pass the gradient of its queries."""
    query = named["query"]
    key = named["key"]
    value = named["value"]
    scale = query.shape[-1] ** -0.5 if named["scale"] is None else named["scale"]
    scores = _grouped_product(query, key.mT) * scale
    if (mask := named.get("mask")) is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if named["is_causal"]:
        rows, keys = scores.shape[-2:]
        future = scores.new_ones(rows, keys, dtype=torch.bool).triu(keys - rows + 1)
        scores = scores.masked_fill(future, -torch.inf)
    weights = scores.softmax(-1)  # NaN for a query that sees no key, which leaves it out of the error
    gradient = named.get("grad_out", named.get("grad_out_"))
    if gradient is None:
        return _grouped_product(weights, value)
    slopes = _grouped_product(gradient, value.mT)
    return _grouped_product(weights * (slopes - (weights * slopes).sum(-1, keepdim=True)), key) * scale


def _grouped_product(by_query: Tensor, by_key: Tensor) -> Tensor:
    """Multiply head by head, where several heads of the queries may share one of the keys."""
    product = by_query.reshape(len(by_query), by_key.shape[1], -1, by_query.shape[-1]) @ by_key
    return product.reshape(*by_query.shape[:-1], -1)
