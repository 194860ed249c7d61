"""Agreement between the processes of a run. On a single process every method is the identity."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from amp_recipes.distributed.roll_call import roll_call
from amp_recipes.snapshot.gradients import attach_gradient
from amp_recipes.torch_hooks import private_ops

T = TypeVar("T")
# The kinds of check
SUM = "sum"
GATHER = "gather"


def is_rank_zero() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0


def warn(message: str) -> None:
    """Warn on rank zero alone."""
    if is_rank_zero():
        warnings.warn(message, stacklevel=2)


def is_from_collective(error: BaseException) -> bool:
    """Return whether a collective raised it, as when a rank has died. gloo raises a plain ``RuntimeError``."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/" in str(error))


class Ranks:
    """The ranks that take a step together. Each method is a collective: all of them must call it."""

    def __init__(self, device: torch.device, *, together: bool = False) -> None:
        self.device = device
        distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed and together else 1

    @property
    def members(self) -> Sequence[int]:
        return range(self.size) if self.size > 1 else (self.rank,)

    def sum_scalars(self, *groups: Sequence[Tensor | float], shared: int | None = None) -> list[float]:
        """Sum each group of scalars over all ranks. One small collective, and one read from the device.

        Args:
            shared: If given, the groups after so many are summed on this rank alone.
        """
        if self.size == 1:
            return self._sums(groups)
        numbers = [sum(scalar for scalar in group if not isinstance(scalar, Tensor)) for group in groups]
        totals = torch.tensor(numbers, dtype=torch.float32, device="cpu").to(self.device, non_blocking=True)
        for index, group in enumerate(groups):
            if scalars := [scalar for scalar in group if isinstance(scalar, Tensor)]:
                totals[index].add_(self._stack(scalars).float().sum())
        with roll_call().checking(SUM):
            dist.all_reduce(totals[:shared])
            return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Return every rank's ``value``, in the order of the ranks. If one is a :class:`RankFailed`, all raise it."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with roll_call().checking(GATHER), self._as_current_device():
            dist.all_gather_object(values, value)
        for each in values:
            if isinstance(each, RankFailed):
                raise each
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank zero."""
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def average_gradients(self, weights: Sequence[Tensor]) -> None:
        """Average the gradients over the ranks, as DDP does. A rank without a gradient counts as zero."""
        if self.size == 1:
            return
        forms = self.gather([None if w.grad is None else (w.grad.is_sparse, w.grad.dtype) for w in weights])
        for weight, *by_rank in zip(weights, *forms, strict=True):
            present = [form for form in by_rank if form is not None]
            if not present:
                continue
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.detach()
            if any(sparse for sparse, _ in present) and not gradient.is_sparse:
                gradient = gradient.to_sparse(1)
            mean = gradient.to(max((dtype for _, dtype in present), key=lambda dtype: dtype.itemsize)) / self.size
            dist.all_reduce(mean)
            attach_gradient(weight, mean)

    def _as_current_device(self) -> AbstractContextManager[Any]:
        """NCCL sends objects through the current device, which a script need not have set."""
        return nullcontext() if self.device.type == "cpu" else torch.get_device_module(self.device).device(self.device)

    def _sums(self, groups: Sequence[Sequence[Tensor | float]]) -> list[float]:
        sums = [0.0] * len(groups)
        owners = []
        scalars = []
        for index, group in enumerate(groups):
            for scalar in group:
                if isinstance(scalar, float):
                    sums[index] += scalar
                else:
                    owners.append(index)
                    scalars.append(scalar)
        if len(scalars) == 1:
            sums[owners[0]] += scalars[0].item()
        elif scalars:
            for index, value in zip(owners, self._stack(scalars).tolist(), strict=True):
                sums[index] += value
        return sums

    def _stack(self, scalars: list[Tensor]) -> Tensor:
        return torch.stack([s if s.device == self.device else s.to(self.device) for s in scalars])


class RankFailed(BaseException):
    """One rank's diagnosis has raised, so all end theirs. Not an ``Exception``: a step must not catch it."""

    def __init__(self, reason: str, out_of_memory: bool = False) -> None:
        super().__init__(reason, out_of_memory)
        self.reason = reason
        self.out_of_memory = out_of_memory


class OutOfStep(BaseException):
    """This rank has raised ``error`` in a replay, and cannot reach the others. It must raise, past every handler."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


class CollectiveReached(BaseException):
    """A step that ran on one rank alone came to a collective. Not an ``Exception``: the step must not catch it."""


class NoCollectives(private_ops.OpObserver):
    """Raises :class:`CollectiveReached` in place of any collective."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private_ops.is_collective(op):
            raise CollectiveReached
        return self.run(op, args, kwargs or {})
