"""Keep the gradients summed so far safe from the next backward pass."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.numerics import foreach
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.torch_hooks.private_fsdp import local_shard


def parameters_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
    return list(groups[0]) if len(groups) == 1 else list({id(p): p for group in groups for p in group}.values())


def attach_gradient(weight: Tensor, gradient: Tensor | None) -> None:
    """Set ``weight.grad``, which may be fp32 beside a half-precision weight."""
    if gradient is None or gradient.dtype == weight.dtype:
        weight.grad = gradient
    elif weight.dtype not in HALF_DTYPES:
        weight.grad = gradient.to(weight.dtype)
    elif local_shard(gradient) is not gradient:  # a DTensor would keep its own shard through `.data`
        weight.grad_dtype = None
        weight.grad = gradient
    else:  # the setter insists on the weight's dtype
        weight.grad = holder = gradient.to(weight.dtype) if gradient.is_sparse else weight.data
        holder.data = gradient


def match_gradient_dtypes(weights: Iterable[Tensor]) -> None:
    """Give each gradient its weight's dtype again."""
    mixed = [weight for weight in weights if (gradient := weight.grad) is not None and gradient.dtype != weight.dtype]
    for batch in foreach.batches(mixed, takes=2, frees=2):
        _attach_all(batch, foreach.copies(_gradients_of(batch), [weight.dtype for weight in batch]))


def widen_gradients(weights: Iterable[Tensor]) -> None:
    """Make the half-precision gradients fp32."""
    narrow = [weight for weight in weights if (gradient := weight.grad) is not None and gradient.dtype in HALF_DTYPES]
    for batch in foreach.batches(narrow, takes=4, frees=-2, spare=2):
        _attach_all(batch, foreach.copies(_gradients_of(batch), [torch.float32] * len(batch)))


def multiply_gradients(weights: Iterable[Tensor], factor: float) -> None:
    if factor != 1.0:
        # A sparse tensor gets new values from mul_, which a shallow copy such as .data would keep to itself.
        foreach.multiply([g if g.is_sparse else local_shard(g).data for g in _gradients_of(weights)], factor)


def sample_of(gradient: Tensor) -> Tensor:
    """Return a copy of up to 256 evenly spaced values, in fp32 on the CPU."""
    values = gradient.detach().flatten()
    return values[:: math.ceil(len(values) / 256) or 1].to("cpu", torch.float32, copy=True)


def gradients_of(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    return (gradient for weight in weights if (gradient := weight.grad) is not None)


def _gradients_of(weights: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for weight in weights if (gradient := weight.grad) is not None]


def _attach_all(weights: Iterable[Tensor], gradients: Iterable[Tensor]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        attach_gradient(weight, gradient)


def _replace_by_products(weights: list[Tensor], factor: float, *, widen: bool) -> None:
    """Give ``weights`` new gradients, the old ones times ``factor``: in fp32, or in the old ones' dtypes."""
    for batch in foreach.batches(weights, takes=4, frees=0, spare=1):
        dtypes = [torch.float32] * len(batch) if widen else None
        _attach_all(batch, foreach.copies(_gradients_of(batch), dtypes))
        multiply_gradients(batch, factor)


class Gradients:
    """The ``.grad`` of some weights during one step.

    Nothing is copied unless a backward pass is about to add to earlier gradients.

    Args:
        in_fp32: Whether the gradients of half-precision weights are summed in fp32.
    """

    def __init__(self, weights: list[Tensor], *, in_fp32: bool) -> None:
        self.weights = weights
        self._in_fp32 = in_fp32
        self._marked: dict[int, Tensor] = {}
        self._set_aside: dict[int, Tensor] = {}

    @property
    def exist(self) -> bool:
        """Whether the step has any to compute."""
        return bool(self.weights)

    def present(self) -> list[Tensor]:
        return _gradients_of(self.weights)

    def adopt(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Take in those of ``weights`` that are new to it, such as a loss's, and return them."""
        known = set(map(id, self.weights))
        found = [weight for weight in weights if id(weight) not in known]
        self.weights += found
        return found

    def mark(self) -> None:
        """Make the gradients as they are now the ones that :meth:`restore` brings back."""
        self._marked = {id(w): gradient for w in self.weights if (gradient := w.grad) is not None}

    def release(self, weights: Iterable[Tensor]) -> None:
        """Forget the marked gradients of ``weights``, which an update has used up."""
        if self._marked:
            for weight in weights:
                self._marked.pop(id(weight), None)

    def restore(self, factor: float = 1.0) -> None:
        """Bring back the marked gradients, times ``factor`` if the loss scale has changed since."""
        self._set_aside = {}
        for weight in self.weights:
            weight.grad = None
            if id(weight) in self._marked:
                attach_gradient(weight, self._marked[id(weight)] * factor)

    def before_backward(self, *, factor: float = 1.0, reduced: bool = False) -> None:
        """Protect the marked gradients.

        Args:
            factor: What the gradients so far must be multiplied by, to match the coming ones.
            reduced: Whether DDP will average ``.grad``, which must then hold the whole sum, in the weight's dtype.
        """
        staying = [weight for weight in self.weights if weight.grad is not None]
        if not staying:
            return
        if self._in_fp32 and not reduced:
            self._put_aside([weight for weight in staying if weight.dtype in HALF_DTYPES], factor)
            staying = [weight for weight in staying if weight.dtype not in HALF_DTYPES]
        if factor != 1.0:
            _replace_by_products(staying, factor, widen=False)
        match_gradient_dtypes(staying)
        marked = self._marked
        endangered = {id(weight): marked[id(weight)] for weight in staying if weight.grad is marked.get(id(weight))}
        marked.update(zip(endangered, foreach.clones(list(endangered.values())), strict=True))

    def _put_aside(self, weights: list[Tensor], factor: float) -> None:
        if factor == 1.0:
            widen_gradients(weights)
        else:
            _replace_by_products(weights, factor, widen=True)
        for weight, gradient in zip(weights, _gradients_of(weights), strict=True):
            self._set_aside[id(weight)] = gradient
            weight.grad = None

    def after_backward(self, *, widen: bool) -> None:
        """Add what was set aside. With ``widen``, the gradients of half-precision weights become fp32 in any case."""
        if not self._in_fp32:
            return
        if set_aside := self._set_aside:
            adding = [weight for weight in self.weights if id(weight) in set_aside and weight.grad is not None]
            for batch in foreach.batches(adding, takes=4, frees=2):
                _attach_all(batch, foreach.sums([set_aside.pop(id(weight)) for weight in batch], _gradients_of(batch)))
            for weight in self.weights:
                if id(weight) in set_aside:
                    attach_gradient(weight, set_aside.pop(id(weight)))
        if widen:
            widen_gradients(self.weights)

    @contextmanager
    def discarding(self, *, leaves_zeros: bool) -> Iterator[None]:
        """Throw away what a backward pass inside adds. Where there was no gradient, it may leave zeros."""
        kept = [weight.grad for weight in self.weights]
        for weight in self.weights:
            weight.grad = None
        try:
            yield
        finally:
            for weight, gradient in zip(self.weights, kept, strict=True):
                if gradient is None and weight.grad is not None and leaves_zeros:
                    weight.grad = torch.zeros_like(weight.grad)
                else:
                    attach_gradient(weight, gradient)

    def sample(self, scale: float) -> Tensor:
        """Return a few values of each gradient, unscaled: enough to compare two runs of a step."""
        parts = [torch.zeros(0)]
        for weight in self.weights:
            if weight.grad is not None and not weight.grad.is_sparse and not weight.is_complex():
                parts.append(sample_of(local_shard(weight.grad)) / scale)
        return torch.cat(parts)
