"""Find half-precision state whose updates are rounded away, such as a moving average or a router's bias, and cure it.

A tensor goes through three stages. Its writes are *counted*, since most frozen tensors have none. If it has some, it is
*on trial*: followed in fp32, and left as it would be without the guard. Once the two differ much, it is *cured*.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.precision.masters import nudges
from amp_recipes.precision.masters.masters import Masters, slots_in
from amp_recipes.precision.masters.masters import Slot as MasterSlot
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.snapshot.model_state import ModelState, Slot
from amp_recipes.torch_hooks import private_compile, private_deepspeed, private_tensors

_SHORTEST_COUNT = 8  # batches
_LONGEST_COUNT = 64
_VERDICT_EVERY = 32
_FEWEST_WRITES = 2
_SMALL = 2**16  # elements
_ON_TRIAL = 2**22  # elements in all; larger tensors share the verdict on the others
_MOST_IN_AN_ATTRIBUTE = 4096  # tensors
_LOW_MOMENTUM = 0.1  # below it, a batch norm's statistics stall far from their true values
_FAR = 2.0  # epsilons, of which the dtype's own rounding takes about 0.2
_BEYOND_ROUNDING = 0.5
_MOSTLY_LOST = 0.5


class Stall(NamedTuple):
    """A tensor of which a ``share`` of the change was lost. So many ``others`` are treated like it."""

    name: str
    dtype: torch.dtype
    share: float
    others: int
    added_bytes: int | None  # None if it is not cured


@dataclass(eq=False)
class _Watched:
    """``place`` holds the tensor, perhaps inside a list or an object. A rule may put a new one there."""

    name: str
    place: Slot
    slot: MasterSlot
    tensor: Tensor
    stamp: int = 0
    writes: int = 0
    start: Tensor | None = None  # its value when its trial began
    exact: nudges.Exact | None = None


class StalledState:
    """Counts writes for a while after batches 2, 16, 64, 256 and so on.

    Args:
        masters: Where the exact values are kept. Without them the first stall is only found, and ends the search.
    """

    def __init__(self, state: ModelState, *, masters: Masters | None) -> None:
        self._state = state
        self._masters = masters
        self._cured: list[str] = []
        self._counted: list[_Watched] = []
        self._followed: list[_Watched] = []
        self._batches = 0
        self._start = 0
        self._next_start = 2

    def before_step(self, cured: list[str]) -> None:
        """``cured`` names the tensors that are, and is added to. Another list is one from a checkpoint."""
        if cured is not self._cured:
            self.stop()
            self._cured = cured
            for each in self._candidates(()) if cured and self._masters is not None else ():
                if each.name in cured:
                    self._followed.append(each)
                    self._cure(each)
        if self._counted and private_compile.has_compiled_anything():  # another class would have it compiled again
            for each in self._counted:
                nudges.pause(each.tensor)

    def after_batch(self, optimizers: Iterable[Optimizer]) -> Stall | None:
        """A verdict reads from the device."""
        self._batches += 1
        if self._batches == self._next_start:
            self._start = self._batches
            self._next_start = max(16, 4 * self._batches)
        if not (self._counted or self._followed or self._batches == self._start):
            return None
        with torch.no_grad(), private_tensors.without_subclass_overrides():
            self._follow_replacements()
            if self._batches == self._start:
                self._counted = self._candidates(parameters_of(optimizers))
            self._count()
            is_due = self._batches.bit_count() == 1 or self._batches % _VERDICT_EVERY == 0
            return self._judge() if is_due else None

    def stop(self) -> None:
        with torch.no_grad(), private_tensors.without_subclass_overrides():
            self._follow_replacements()
        for each in self._counted + self._followed:
            nudges.release(each.tensor)
        self._counted = []
        self._followed = []

    def _candidates(self, trained: Iterable[Tensor]) -> list[_Watched]:
        tree = self._state.tree
        found = []
        of_companions = [pair for companion in tree.companions.values() for pair in slots_in(companion)]
        frozen = [(slot, tensor) for slot, tensor in of_companions if not tensor.requires_grad]
        for (module, key), tensor in (*slots_in(tree.root), *frozen):
            own = private_tensors.own_parameters if isinstance(tensor, nn.Parameter) else private_tensors.own_buffers
            name = f"{tree.path_of(module)}.{key}".removeprefix(".")
            found.append(_Watched(name, Slot(name, own(module), key), (module, key), tensor))
            if key.startswith("running_") and _has_low_momentum(module):
                found[-1].writes = _FEWEST_WRITES  # a batch norm's kernel counts none
        shapes = {each.tensor.shape for each in found if each.tensor.requires_grad and finite.is_dense(each.tensor)}
        has_half = any(each.tensor.dtype in finite.HALF_DTYPES for each in found)
        for place in self._state.attributes() if has_half else ():  # they may hold a whole data set
            for name, tensor in _tensors_at(place).items():
                if finite.is_dense(tensor) and (tensor.numel() <= _SMALL or tensor.shape in shapes):
                    found.append(_Watched(name, place, (tree.root, name), tensor))
        taken = {id(weight) for weight in trained if weight.requires_grad}
        taken.update(id(each.tensor) for each in self._followed)
        distinct = {id(each.tensor): each for each in reversed(found) if _may_be_nudged(each.tensor)}
        return [each for key, each in reversed(distinct.items()) if key not in taken]

    def _count(self) -> None:
        age = self._batches - self._start
        if age.bit_count() <= 1:
            for each, tensor in _held_now(self._counted):
                stamp = nudges.write_count(each.tensor)
                nudges.release(each.tensor)
                if tensor is None or not _may_be_nudged(tensor):
                    self._counted.remove(each)
                    continue
                each.writes += tensor is not each.tensor or each.stamp not in (0, stamp)
                each.tensor = tensor
                each.stamp = nudges.write_count(tensor)
            written = [each for each in self._counted if each.writes >= _FEWEST_WRITES]
            self._counted = [each for each in self._counted if each.writes < _FEWEST_WRITES]
            self._begin_trials(written)
        if age >= min(max(self._start, _SHORTEST_COUNT), _LONGEST_COUNT):
            for each in self._counted:
                nudges.release(each.tensor)
            self._counted = []
        elif age.bit_count() <= 1 or private_compile.has_compiled_anything():
            for each in self._counted:
                nudges.count_writes(each.tensor)

    def _begin_trials(self, written: list[_Watched]) -> None:
        room = _ON_TRIAL - sum(each.tensor.numel() for each in self._followed if each.start is not None)
        for each in sorted(written, key=lambda each: each.tensor.numel()):
            self._followed.append(each)
            if room > 0:
                room -= each.tensor.numel()
                each.start = each.tensor.detach().clone()
                each.exact = nudges.Exact(cures=False)
                nudges.follow(each.tensor, each.exact)

    def _follow_replacements(self) -> None:
        """``self.bias = self.bias + step`` leaves a new tensor, which carries its exact value."""
        for each, tensor in _held_now(self._followed):
            shape = (each.tensor if each.start is None else each.start).shape  # `.data = ...` may change its own
            if tensor is each.tensor and _may_be_nudged(tensor) and tensor.shape == shape:
                continue
            nudges.release(each.tensor)
            if tensor is None or not _may_be_nudged(tensor) or tensor.shape != shape:
                self._followed.remove(each)
                continue
            each.tensor = tensor
            if each.exact is not None:
                each.exact = nudges.exact_of(tensor) or nudges.Exact(cures=False)
                nudges.follow(tensor, each.exact)
            if each.name in self._cured:
                self._cure(each)

    def _judge(self) -> Stall | None:
        nudged = [each for each in self._followed if each.start is not None and _is_nudged(each)]
        stalled = next(((each, share) for each in nudged if (share := _lost_share(each)) > 0), None)
        if stalled is None:
            return None
        first, share = stalled
        alike = nudged + [each for each in self._followed if each.exact is None]
        if self._masters is None:
            self.stop()
            self._next_start = 0
        for each in alike:
            self._cure(each)
        added = sum(each.tensor.numel() * (2 if each.tensor.dtype is torch.bfloat16 else 4) for each in alike)
        return Stall(first.name, first.tensor.dtype, share, len(alike) - 1, None if self._masters is None else added)

    def _cure(self, each: _Watched) -> None:
        """The tensor catches up with what it has lost in its trial."""
        if self._masters is None:
            return
        kept = nudges.Kept(self._masters, each.tensor, each.slot)
        if each.exact is not None and _is_nudged(each):
            value = each.exact.read(each.tensor)
            private_tensors.uncounted(each.tensor).copy_(value)
            kept.write(each.tensor, value)
        nudges.follow(each.tensor, kept)
        each.exact = kept
        each.start = None
        if each.name not in self._cured:
            self._cured.append(each.name)


def _may_be_nudged(tensor: Tensor) -> bool:
    if private_deepspeed.is_zeros(tensor):  # no optimizer lists it, but it has a master
        return False
    if not (nudges.can_follow(tensor) and tensor.dtype in finite.HALF_DTYPES and finite.is_dense(tensor)):
        return False
    return tensor.is_leaf and tensor.grad is None


def _has_low_momentum(module: nn.Module) -> bool:
    return module.training and (getattr(module, "momentum", _LOW_MOMENTUM) or 0) < _LOW_MOMENTUM


def _is_nudged(each: _Watched) -> bool:
    return each.exact is not None and each.exact.is_known(each.tensor)


def _tensors_at(place: Slot) -> dict[str, Tensor]:
    return dict(islice(named_tensors(place.holder.get(place.key), place.name), _MOST_IN_AN_ATTRIBUTE))


def _held_now(watched: list[_Watched]) -> list[tuple[_Watched, Tensor | None]]:
    places = {each.place.name: each.place for each in watched}
    held = {name: tensor for place in places.values() for name, tensor in _tensors_at(place).items()}
    return [(each, held.get(each.name)) for each in watched]


def _lost_share(each: _Watched) -> float:
    """Of the change since its trial began; zero if the error is no more than the dtype must have."""
    assert each.exact is not None and each.start is not None
    exact = each.exact.read(each.tensor)
    parts = (exact - each.tensor, exact - each.start.to(exact.device), exact * torch.finfo(each.tensor.dtype).eps)
    error, change, epsilon = torch.stack([part.norm() for part in parts]).tolist()
    is_stalled = error > _FAR * epsilon or error > max(_BEYOND_ROUNDING * epsilon, _MOSTLY_LOST * change)
    return error / max(change, error) if is_stalled else 0.0
