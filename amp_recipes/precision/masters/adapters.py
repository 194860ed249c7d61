"""How much of a PEFT adapter's update a merge into half-precision weights would round away."""

from typing import Any

import torch
from torch import nn

from amp_recipes.numerics.finite import HALF_DTYPES, is_dense

_MOST_LAYERS = 16


@torch.no_grad()
def lost_in_merge(model: nn.Module) -> float:
    """The squared error of the merged weights, as a share of the squared update. From a sample of the layers."""
    layers: list[Any] = list(filter(_has_trained_adapter, model.modules()))
    lost = 0.0
    whole = 0.0
    for layer in layers[:: len(layers) // _MOST_LAYERS + 1]:
        weight = layer.get_base_layer().weight
        update: Any = sum(layer.get_delta_weight(name).float() for name in _adapters_of(layer))
        if update.shape == weight.shape:
            exact = weight + update
            lost += float(exact.sub_(exact.to(weight.dtype)).square_().sum())
            whole += float(update.square().sum())
    return lost / whole if whole else 0.0


def _adapters_of(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.r]


def _has_trained_adapter(layer: Any) -> bool:
    """LoRA and its kin, which add a product of low rank ``r`` to the weight."""
    if not (hasattr(type(layer), "get_delta_weight") and hasattr(layer, "r")) or layer.merged:
        return False
    weight = getattr(layer.get_base_layer(), "weight", None)
    if weight is None or weight.dtype not in HALF_DTYPES or not all(map(is_dense, layer.parameters())):
        return False
    return bool(_adapters_of(layer)) and any(each.requires_grad for each in layer.parameters())
