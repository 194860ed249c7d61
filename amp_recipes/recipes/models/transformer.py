"""A small causal transformer with rotary positions."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from typing_extensions import override

from amp_recipes.recipes.errors import RecipeError
from amp_recipes.recipes.models.schedule import WARMUP_SHARE, CosineAdamModule

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each length x half a head's width

ROTARY_BASE = 10_000


class Rotary(nn.Module):
    """Both factors of the angles are fp32, but their product is a matmul, which autocast runs in half precision."""

    frequencies: Tensor

    def __init__(self, head_width: int) -> None:
        super().__init__()
        frequencies = ROTARY_BASE ** -(torch.arange(0, head_width, 2) / head_width)
        self.register_buffer("frequencies", frequencies, persistent=False)

    @override
    def forward(self, positions: Tensor) -> Rotation:
        angles = positions[:, None].to(self.frequencies.dtype) @ self.frequencies[None]
        return angles.cos(), angles.sin()


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, qk_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.qk_norm = nn.LayerNorm(width // heads, elementwise_affine=False) if qk_norm else nn.Identity()
        self.out = nn.Linear(width, width)

    @override
    def forward(self, states: Tensor, rotation: Rotation) -> Tensor:
        mixed = scaled_dot_product_attention(*self._project(states, rotation), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def largest_logit(self, states: Tensor, rotation: Rotation) -> Tensor:
        queries, keys, _ = self._project(states, rotation)
        return (queries * queries.shape[-1] ** -0.5 @ keys.mT).tril().max()

    def _project(self, states: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.qkv(states).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return _rotated(self.qk_norm(queries), rotation), _rotated(self.qk_norm(keys), rotation), values


class Block(nn.Module):
    def __init__(self, width: int, heads: int, qk_norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, qk_norm)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    @override
    def forward(self, states: Tensor, rotation: Rotation) -> Tensor:
        states = states + self.attention(self.norm(states), rotation)
        return states + self.mlp(states)


class NextTokenTransformer(CosineAdamModule):
    """Predicts each token from those before it.

    Args:
        qk_norm: Normalises the queries and keys, which bounds the attention logits.
        warmup_share: The learning rate climbs as if to reach ``lr`` after this share of the run, until it meets the
            cosine on which it decays.
    """

    def __init__(
        self,
        *,
        vocabulary: int,
        width: int = 32,
        heads: int = 2,
        depth: int = 2,
        qk_norm: bool = False,
        lr: float = 1e-2,
        warmup_share: float = WARMUP_SHARE,
    ) -> None:
        super().__init__(lr, warmup_share)
        if min(width, heads, depth) < 1 or width % (2 * heads):
            raise RecipeError(
                "model.width, model.heads and model.depth must be positive, and the width a multiple of twice the "
                f"heads. They are {width}, {heads} and {depth}."
            )
        if warmup_share <= 0:
            raise RecipeError(f"model.warmup_share must be above 0, not {warmup_share}")
        self.embedding = nn.Embedding(vocabulary, width)
        self.rotary = Rotary(width // heads)
        self.blocks = nn.ModuleList(Block(width, heads, qk_norm) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        states, rotation = self._embed(tokens)
        for block in self.blocks:
            states = block(states, rotation)
        return self.head(states)

    @override
    def training_step(self, batch: list[Tensor]) -> Tensor:
        tokens, following = batch
        loss = cross_entropy(self(tokens).flatten(0, 1), following.flatten())
        self.log("train/loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: list[Tensor]) -> Tensor:
        tokens, following = batch
        logits = self(tokens)
        self.log("val/loss", cross_entropy(logits.flatten(0, 1), following.flatten()), prog_bar=True, sync_dist=True)
        self.log("val/attention_logit", self._largest_attention_logit(tokens[:1]), reduce_fx="max", sync_dist=True)
        return logits

    def _embed(self, tokens: Tensor) -> tuple[Tensor, Rotation]:
        return self.embedding(tokens), self.rotary(torch.arange(tokens.shape[1], device=tokens.device))

    def _largest_attention_logit(self, tokens: Tensor) -> Tensor:
        states, rotation = self._embed(tokens)
        peaks = []
        for block in self.blocks:
            assert isinstance(block, Block)
            peaks.append(block.attention.largest_logit(block.norm(states), rotation))
            states = block(states, rotation)
        return torch.stack(peaks).max().float()


def _rotated(vectors: Tensor, rotation: Rotation) -> Tensor:
    cos, sin = (part.to(vectors.dtype) for part in rotation)
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)
