"""Figures for the charts: the gradients' norm, the update's size and the largest activation.

They are measured at the steps at which the host logs, and stay on the device until a read that happens in any case.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from amp_recipes.numerics import finite
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.torch_hooks.private_fsdp import local_shard
from amp_recipes.tracing.output_watch import watching_outputs

GRADIENT_NORM = "grad_norm"
UPDATE_RATIO = "update_ratio"
LARGEST_ACTIVATION = "max_activation"
NAMES = (GRADIENT_NORM, UPDATE_RATIO, LARGEST_ACTIVATION)
_SAMPLED_WEIGHTS = 8
_SAMPLED_VALUES = 1024
_MEASURED = (*finite.HALF_DTYPES, torch.float32, torch.float64)
_MASK = 0.99  # of a dtype's largest number; a value beyond it was put there on purpose


def matrix_norms(model: nn.Module) -> dict[str, float]:
    """Return the norm of each weight matrix that trains, or of this rank's shard of it. It reads from the device."""
    norms = {}
    for name, weight in model.named_parameters():
        shard = local_shard(weight).detach() if weight.requires_grad and not nn.parameter.is_lazy(weight) else None
        if shard is not None and shard.dim() > 1 and finite.is_dense(shard) and shard.dtype in _MEASURED:
            norms[name] = float(torch.linalg.vector_norm(shard, dtype=torch.promote_types(shard.dtype, torch.float32)))
    return norms


class Gauges:
    def __init__(self) -> None:
        self._pending: dict[str, Tensor] = {}
        self._sampled: list[Tensor] = []
        self._before: Tensor | None = None

    def take(self) -> dict[str, Tensor]:
        """Return what was measured since the last call, as scalars on the device."""
        pending = self._pending
        self._pending = {}
        return pending

    def gradients(self, gradients: Sequence[Tensor], scale: float) -> None:
        if squares := finite.squared_norms(gradients):
            self._pending[GRADIENT_NORM] = torch.stack([part.to(squares[0]) for part in squares]).sum() / scale**2

    @contextmanager
    def activations(self, tree: ModuleTree) -> Iterator[None]:
        peaks: list[Tensor] = []

        def see(_: str, values: Tensor) -> None:
            sizes = torch.stack((values.amin(), values.amax())).abs()
            peaks.append(sizes.where(sizes < _MASK * torch.finfo(values.dtype).max, 0).amax())

        with watching_outputs(tree, (), see):
            yield
        if peaks:
            self._pending[LARGEST_ACTIVATION] = torch.stack([p.to(peaks[0].device) for p in peaks]).amax().float()

    def before_update(self, weights: Sequence[Tensor]) -> None:
        """Copy a sample of the weight matrices. A copy of all would take too much memory."""
        shards = (local_shard(weight) for weight in weights if weight.requires_grad)
        dense = [shard for shard in shards if finite.is_dense(shard) and shard.is_floating_point() and shard.numel()]
        dense = [weight for weight in dense if weight.dim() > 1] or dense
        self._sampled = dense[:: len(dense) // (_SAMPLED_WEIGHTS + 1) + 1]
        self._before = self._values() if self._sampled else None

    def after_update(self) -> None:
        if self._before is not None:
            self._pending[UPDATE_RATIO] = (self._values() - self._before).norm() / self._before.norm()
        self._sampled = []
        self._before = None

    def _values(self) -> Tensor:
        flat = (weight.detach().flatten() for weight in self._sampled)
        device = self._sampled[0].device
        return torch.cat([values[:: len(values) // _SAMPLED_VALUES | 1].to(device) for values in flat]).float()
