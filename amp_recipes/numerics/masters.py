"""fp32 master copies of weights that are held in fp16 or bf16."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.numerics import torch_private
from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.numerics.gradients import attach_gradient, parameters_of
from amp_recipes.numerics.module_tree import ModuleTree


class Masters:
    """The exact values behind half-precision tensors.

    The model has the last word: where a weight is no longer its master rounded, someone has written to it (a clamp, a
    moving average, ``load_state_dict``), and the master follows.
    """

    def __init__(self) -> None:
        self._masters: dict[int, tuple[Tensor, nn.Parameter]] = {}  # holding the tensor keeps its id from being reused

    def offer(self, tensor: Tensor, exact: Tensor) -> None:
        """Make ``exact`` the master of ``tensor``. That of a frozen weight or a buffer waits in the host's memory."""
        if is_dense(exact) and is_dense(tensor) and exact.dtype == torch.float32 and exact.shape == tensor.shape:
            self._master(tensor).data = exact.detach() if tensor.requires_grad else exact.detach().cpu()

    def offer_state(self, model: nn.Module, state: Mapping[str, Any], *, copy: bool) -> None:
        """Offer the fp32 entries of a ``state_dict`` to those tensors of ``model`` that are half."""
        for name, tensor in model.state_dict(keep_vars=True).items():
            exact = state.get(name)
            if isinstance(tensor, Tensor) and tensor.dtype in HALF_DTYPES and isinstance(exact, Tensor):
                self.offer(tensor, exact.clone() if copy and exact.dtype == torch.float32 else exact)

    def value(self, tensor: Tensor) -> Tensor:
        """The best fp32 value of ``tensor``."""
        held = tensor.detach()
        if id(tensor) not in self._masters or self._masters[id(tensor)][1].shape != held.shape:
            return held.float()
        exact = self._masters[id(tensor)][1].detach().to(held.device)
        return torch.where(exact.to(held.dtype) == held, exact, held)

    def take(self, tensor: Tensor) -> Tensor:
        """The best fp32 value of ``tensor``, which from now on holds that value itself."""
        value = self.value(tensor)
        self._masters.pop(id(tensor), None)
        return value

    def fill_state(self, model: nn.Module, state: dict[str, Any]) -> None:
        """Put the masters in place of the half-precision entries of a ``state_dict`` of ``model``."""
        values: dict[int, Tensor] = {}  # so that tied weights stay tied
        for name, tensor in model.state_dict(keep_vars=True).items():
            if id(tensor) in self._masters and tensor.dtype in HALF_DTYPES and name in state:
                if id(tensor) not in values:
                    values[id(tensor)] = self.value(tensor).cpu()
                state[name] = values[id(tensor)]

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """The up-to-date masters of the half-precision weights that train."""
        return [self._current(p).data for p in model.parameters() if p.dtype in HALF_DTYPES and p.requires_grad]

    def move_to_host(self) -> None:
        for _, master in self._masters.values():
            master.data = master.data.cpu()

    @contextmanager
    def in_optimizer(self, optimizer: Optimizer, weights: list[Tensor]) -> Iterator[dict[int, nn.Parameter]]:
        """Let the masters of ``weights`` stand in for them in the optimizer's groups and state."""
        pairs = [(weight, self._current(weight)) for weight in weights]
        _substitute(optimizer, pairs)
        try:
            yield {id(weight): master for weight, master in pairs}
        finally:
            _substitute(optimizer, [(master, weight) for weight, master in pairs])

    @contextmanager
    def updating(self, optimizer: Optimizer, tree: ModuleTree, *, keep_dtype: bool) -> Iterator[None]:
        """Let the masters stand in for the weights, in the model too, so that hooks and clipping work in fp32.

        The half-precision weights are freed meanwhile: they and the fp32 gradients never exist together.

        Args:
            keep_dtype: DDP loses track of a parameter whose dtype changes, so under it the weights are empty
                meanwhile. Otherwise they show their masters, for code that holds references to them.
        """
        weights = [p for p in parameters_of([optimizer]) if p.dtype in HALF_DTYPES and p.grad is not None]
        dtypes = [weight.dtype for weight in weights]
        with self.in_optimizer(optimizer, weights) as masters:
            slots = [
                (holder, name, weight)
                for holder in map(torch_private.own_parameters, tree.modules.values())
                for name, weight in holder.items()
                if id(weight) in masters
            ]
            try:
                for holder, name, weight in slots:
                    holder[name] = masters[id(weight)]
                for weight in weights:
                    _hand_over(weight, masters[id(weight)], keep_dtype=keep_dtype)
                yield
            finally:
                for holder, name, weight in slots:
                    holder[name] = weight
                for weight, dtype in zip(weights, dtypes, strict=True):
                    _hand_back(weight, masters[id(weight)], dtype)

    def _master(self, tensor: Tensor) -> nn.Parameter:
        if id(tensor) not in self._masters:
            self._masters[id(tensor)] = (tensor, nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu")))
        return self._masters[id(tensor)][1]

    def _current(self, tensor: Tensor) -> nn.Parameter:
        value = self.value(tensor)
        master = self._master(tensor)
        master.data = value
        vars(master).update(vars(tensor))  # such as a factor for the learning rate
        return master


def match_optimizer_state(optimizer: Optimizer, *, with_masters: bool) -> None:
    """Widen the half-precision state of weights that are updated in fp32: a pin may have come after it was made."""
    for weight, state in optimizer.state.items():
        if isinstance(state, dict) and (with_masters or weight.dtype == torch.float32):
            state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF_DTYPES})


def _substitute(optimizer: Optimizer, pairs: list[tuple[Any, Any]]) -> None:
    replacements = {id(old): new for old, new in pairs}
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(id(p), p) for p in group["params"]]
    for old, new in pairs:
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


def _hand_over(weight: Tensor, master: Tensor, *, keep_dtype: bool) -> None:
    gradient, weight.grad = weight.grad, None
    if weight.untyped_storage().nbytes() == weight.nbytes:  # a slice of a larger block, as in cuDNN's RNNs, must stay
        weight.data = weight.data.new_empty(0) if keep_dtype else master.data
    master.grad = None if gradient is None else gradient.float()
    if weight.dtype == master.dtype:
        weight.grad = master.grad


def _hand_back(weight: Tensor, master: Tensor, dtype: torch.dtype) -> None:
    gradient = None if master.grad is None else master.grad.to(dtype)
    weight.grad = master.grad = None
    if (weight.shape, weight.dtype) == (master.shape, dtype):
        weight.data.copy_(master.data)
    else:
        weight.data = master.data.to(dtype)
    attach_gradient(weight, gradient)
