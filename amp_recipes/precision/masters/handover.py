"""The way from half-precision weights to their masters and back, in a few launches and with little further memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import foreach
from amp_recipes.numerics.former_memory import FormerMemory
from amp_recipes.precision.masters.pieces import Layout
from amp_recipes.snapshot.gradients import attach_gradient
from amp_recipes.torch_hooks import private_tensors


class Block:
    """Weights of one dtype whose masters lie side by side, so that one op compares them all. No foreach op can.

    Args:
        masters: By the ``id`` of their weights. Each is given its ``value``, in the block's memory.
    """

    TAKES = 5
    FREES = 2  # bytes an element, in `follow`

    def __init__(self, weights: list[Tensor], masters: Mapping[Any, Tensor], value: Callable[[Tensor], Tensor]) -> None:
        self.weights = weights
        self.keys = frozenset(map(id, weights))
        self._places = Layout(weights, keep_strides=True)
        row = self._places.new_row()
        row.memory.zero_()  # the gaps between the masters are compared too
        for weight, view in zip(weights, row.views, strict=True):
            masters[id(weight)].data = view.copy_(value(weight))
        self._layout = self._layout_of(masters)

    def is_intact(self, masters: Mapping[Any, Tensor]) -> bool:
        """False once a pin, a checkpoint or the user has given a weight another form, or a master other memory."""
        return self.keys <= masters.keys() and self._layout_of(masters) == self._layout

    def follow(self, masters: Mapping[Any, Tensor], free: Callable[[Iterable[Tensor]], None]) -> None:
        """Where a weight is not its master rounded, overwrite the master. The weights go to ``free`` once read."""
        dtype = self.weights[0].dtype
        exact = masters[id(self.weights[0])].data.as_strided((self._places.size,), (1,), 0)
        held = torch.empty_like(exact)
        private_tensors.copy_all(self._places.row_in(held).views, [weight.data for weight in self.weights])
        free(self.weights)
        torch.where(exact.to(dtype) == held, exact, held, out=exact)

    def _layout_of(self, masters: Mapping[Any, Tensor]) -> list[Any]:
        pairs = ((weight, masters[id(weight)]) for weight in self.weights)
        return [(w.dtype, w.device, w.shape, w.stride(), m.data_ptr(), m.stride()) for w, m in pairs]


class Handover:
    """One update: :meth:`free` each weight once its master is up to date, :meth:`widen_gradients`, :meth:`hand_back`.

    Args:
        masters: Those of the weights that are updated, by the ``id`` of each weight.
        keep_dtype: Whether a freed weight is empty. Otherwise it shows its master.
    """

    def __init__(self, masters: Mapping[int, Tensor], *, keep_dtype: bool) -> None:
        self._masters = masters
        self._keep_dtype = keep_dtype
        self._freed: dict[int, tuple[Tensor, torch.dtype]] = {}  # by the id of the master, as are the next two
        self._gradients: dict[int, Tensor] = {}
        self._former: dict[int, FormerMemory] = {}

    def free(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if (master := self._masters.get(id(weight))) is not None and (gradient := weight.grad) is not None:
                self._freed[id(master)] = (weight, weight.dtype)
                self._gradients[id(master)] = gradient
                self._former[id(master)] = FormerMemory(weight)
                weight.grad = None
                # A slice of a larger block, as in cuDNN's RNNs, must stay.
                if weight.untyped_storage().nbytes() == weight.nbytes:
                    weight.data = weight.data.new_empty(0) if self._keep_dtype else master.data

    def widen_gradients(self) -> None:
        narrow = [m for m in self._masters.values() if self._gradients[id(m)].dtype is not torch.float32]
        for batch in foreach.batches(narrow, takes=4, frees=-2, spare=2):
            self._convert(batch, [torch.float32] * len(batch))
        for master in self._masters.values():
            master.grad = self._gradients.pop(id(master))
            (weight, _) = self._freed[id(master)]
            if weight.dtype is torch.float32:
                weight.grad = master.grad

    def hand_back(self) -> None:
        masters = [master for master in self._masters.values() if id(master) in self._freed]
        wide = []
        for master in masters:
            if master.grad is not None:
                self._gradients[id(master)] = master.grad
                wide.append(master)
            self._freed[id(master)][0].grad = master.grad = None
        for batch in foreach.batches(wide, takes=2, frees=2):
            self._convert(batch, [self._freed[id(master)][1] for master in batch])
        sources = [master.data for master in masters]
        targets = []
        for master, source in zip(masters, sources, strict=True):
            _, dtype = self._freed[id(master)]
            held = self._former[id(master)].if_held(source)
            targets.append(torch.empty_like(source, dtype=dtype) if held is None else held)
        foreach.copy_into(targets, sources)
        for master, target in zip(masters, targets, strict=True):
            weight, _ = self._freed[id(master)]
            weight.data = target
            attach_gradient(weight, self._gradients.pop(id(master), None))

    def _convert(self, masters: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> None:
        keys = list(map(id, masters))
        self._gradients.update(zip(keys, foreach.copies([self._gradients[key] for key in keys], dtypes), strict=True))
