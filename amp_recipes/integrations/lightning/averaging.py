"""Keep weight averaging exact with master weights, and working when a half-precision model has some fp32 weights."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from amp_recipes.integrations.lightning.package import class_of
from amp_recipes.integrations.lightning.private import averaged_model, guard_average_transfers
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.kinds import QUANTIZED
from amp_recipes.precision.masters.masters import Masters, slots_in
from amp_recipes.torch_hooks.patching import patch


def widen_averaged_models(trainer: Trainer) -> None:
    for average in map(averaged_model, trainer.callbacks):  # type: ignore[attr-defined]
        if average is None or any(map(QUANTIZED.claims, average.parameters())):
            continue
        if any(weight.dtype in HALF_DTYPES for weight in average.parameters()):
            average.float()


def feed_averaged_models(stack: ExitStack, trainer: Trainer, masters: Masters | None) -> None:
    """An average's fused update needs equal dtypes. With masters it is kept in fp32, and is an average of them."""
    if masters is not None:
        widen_averaged_models(trainer)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if (average := averaged_model(callback)) is None:
            continue
        view = partial(_View, average.module if isinstance(average, AveragedModel) else average, masters)
        if class_of(callback, "callbacks.WeightAveraging"):
            patch(stack, average, "update_parameters", partial(_read, view))
            guard_average_transfers(stack, callback, partial(_write, view))
        elif class_of(callback, "callbacks.StochasticWeightAveraging"):
            patch(stack, callback, "update_parameters", partial(_read, view, position=1))
            patch(stack, callback, "transfer_weights", partial(_write, view, position=1))


class _View:
    """Stands in for a model: its best values, in the dtypes of its average."""

    def __init__(self, average: nn.Module, masters: Masters | None, model: nn.Module) -> None:
        self._model = model
        self._masters = masters
        self._slots = {id(tensor): slot for slot, tensor in slots_in(model)}
        self._parameters = self._like(average.parameters(), model.parameters())
        self._buffers = self._like(average.buffers(), model.buffers())

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def buffers(self) -> list[Tensor]:
        return self._buffers

    def write_back(self) -> None:
        held = chain(self._model.parameters(), self._model.buffers())
        for tensor, value in zip(held, self._parameters + self._buffers, strict=True):
            if value is not tensor:
                tensor.data.copy_(value)
                if self._masters is not None:
                    self._masters.offer(tensor, value, self._slots[id(tensor)])

    def _like(self, averaged: Iterable[Tensor], current: Iterable[Tensor]) -> list[Tensor]:
        pairs = zip(averaged, current, strict=True)
        return [
            tensor if tensor.dtype == other.dtype else self._best(tensor).to(other.dtype) for other, tensor in pairs
        ]

    def _best(self, tensor: Tensor) -> Tensor:
        return tensor.detach() if self._masters is None else self._masters.value(tensor, self._slots[id(tensor)])


def _read(view: Callable[[nn.Module], _View], original: Callable[..., None], *args: Any, position: int = 0) -> _View:
    """Call ``original`` with a view in place of the model, which is its argument at ``position``."""
    stand_in = view(args[position])
    original(*args[:position], stand_in, *args[position + 1 :])
    return stand_in


def _write(view: Callable[[nn.Module], _View], original: Callable[..., None], *args: Any, position: int = 0) -> None:
    _read(view, original, *args, position=position).write_back()
