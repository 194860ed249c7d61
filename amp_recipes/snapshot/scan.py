"""Large state is copied before a step only once a step was seen to change it. A scan watches over the rest.

A scan visits all that the model holds. It keeps a fingerprint of each container and, within a budget, a spare copy
of each array in CPU memory. So a change is found later on, and a tensor's first change can still be undone.
"""

import weakref
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from amp_recipes.numerics.finite import computable, is_dense
from amp_recipes.numerics.nested import ATOMS
from amp_recipes.snapshot.holders import holder_for
from amp_recipes.snapshot.saved_objects import LONG, SavedObjects, restore_values, same_values
from amp_recipes.torch_hooks import private_tensors

FEW = 128  # objects
SPARE_BYTES = 64 * 2**20
_LEAST_SPARE = 2**16  # what a smaller array counts for: each is a read from the device
MOST_OBJECTS = 20_000
MOST_ITEMS = 2**20  # beyond that an attribute is a data set


class Part(NamedTuple):
    """An object, ``depth`` levels down in the attribute, buffer or weight called ``name``."""

    name: str
    depth: int
    value: Any


@dataclass
class Changes:
    """What steps were seen to change. It goes by name and shape, so that it holds for a tensor that is made anew.

    Attributes:
        written: The name and the shape of arrays; for long containers, the name and None.
        depths: By name, how far down a change was seen.
    """

    written: set[tuple[str, Any]] = field(default_factory=set)
    depths: dict[str, int] = field(default_factory=dict)

    def add(self, part: Part) -> None:
        self.depths[part.name] = max(part.depth, self.depths.get(part.name, 0))
        if isinstance(part.value, Tensor | np.ndarray):
            self.written.add((part.name, part.value.shape))
        elif isinstance(part.value, Collection) and len(part.value) > LONG:
            self.written.add((part.name, None))


class _Spare(NamedTuple):
    array: weakref.ref[Any]  # weak, like all that outlives a step: the model must be able to free what it holds
    copy: Any
    stamp: int


class ScanResult(NamedTuple):
    """The result of a scan.

    Attributes:
        saved: What the step's own snapshot does not hold, as far as there are copies of it.
        changed: Containers and NumPy arrays that changed since the scan before, and tensors that were mended.
        exact: The ``id`` of each array whose copy is known to be as the array was before the step.
        cost: Roughly, in microseconds.
    """

    saved: SavedObjects
    changed: list[Part]
    exact: set[int]
    cost: int


class Scanner:
    """Runs the scans, and remembers the last."""

    def __init__(self) -> None:
        self._tensors: list[Part] = []
        self._spares: dict[int, _Spare] = {}
        self._fingerprints: dict[int, tuple[int, int]] = {}

    def tensors(self) -> Iterator[Part]:
        """Yield the tensors inside attributes that no step has copied so far."""
        return (Part(name, depth, tensor) for name, depth, ref in self._tensors if (tensor := ref()) is not None)

    def restore_from_spare(self, tensor: Tensor, stamp: int) -> bool:
        """Give ``tensor`` the values that it had at ``stamp``, if those are known."""
        spare = self._spare_of(tensor)
        if spare is None or spare.stamp != stamp:
            return False
        restore_values(tensor, spare.copy)
        return True

    def run(self, roots: Iterable[tuple[str, Any]], held: set[int], *, after_failure: bool = False) -> ScanResult:
        """Visit all in ``roots`` except what is ``held``, which the step has copied.

        Args:
            after_failure: If so, values that have become non-finite are replaced by their spares, however old.
        """
        saved = SavedObjects()
        changed: list[Part] = []
        exact: set[int] = set()
        arrays = sorted(self._walk(roots, held, saved, changed), key=lambda part: part.value.nbytes)
        self._tensors = [Part(n, depth, weakref.ref(a)) for n, depth, a in arrays if depth and isinstance(a, Tensor)]
        spares = {}
        room = SPARE_BYTES
        for part in arrays:
            array = part.value
            is_tensor = isinstance(part.value, Tensor)
            if is_tensor and array.requires_grad:
                continue  # a weight that trains would outdate its copy at once
            room -= max(array.nbytes, _LEAST_SPARE)
            if room < 0:
                break
            spare = self._spare_of(array)
            if spare is not None and same_array(array, spare.copy):
                exact.add(id(array))
                copy = spare.copy
            else:
                # A tensor may have been changed between steps, which is no reason to copy it at each.
                if spare is not None and ((after_failure and _mend(array, spare.copy)) or not is_tensor):
                    changed.append(part)
                copy = array.detach().to("cpu", copy=True) if is_tensor else array.copy()
            stamp = private_tensors.write_count([array]) if is_tensor else 0
            spares[id(array)] = _Spare(weakref.ref(array), copy, stamp)
            saved.keep_value(array, copy)
        self._spares = spares
        cost = 3 * (len(self._fingerprints) + len(arrays)) + sum(s.copy.nbytes for s in spares.values()) // 2048
        cost += sum(size for size, _ in self._fingerprints.values()) // 8
        return ScanResult(saved, changed, exact if after_failure else set(spares), cost)

    def _walk(
        self, roots: Iterable[tuple[str, Any]], held: set[int], saved: SavedObjects, changed: list[Part]
    ) -> Iterator[Part]:
        """Keep and compare the containers, and yield the arrays."""
        earlier = self._fingerprints
        self._fingerprints = {}
        seen: set[int] = set()
        for name, root in roots:
            pending = deque([(root, 0, True)])
            room = MOST_OBJECTS
            while pending:
                value, depth, comparable = pending.popleft()
                kind: type = type(value)
                if id(value) in seen:
                    continue
                seen.add(id(value))
                if isinstance(value, Tensor | np.ndarray):
                    if id(value) not in held and is_writable(value):
                        yield Part(name, depth, value)
                elif (holder := holder_for(kind)) and len(parts := holder.parts(value)) <= MOST_ITEMS:
                    parts = list(parts)  # at once, since another thread may be changing it
                    now = self._fingerprints[id(value)] = _fingerprint(parts, len(parts))
                    before = earlier.get(id(value), now) if comparable else now
                    # Appending to a long container is undone in any case.
                    same = before == now or (before[0] > LONG and before == _fingerprint(parts, before[0]))
                    if id(value) not in held:
                        saved.keep_holder(value, holder)
                        if not same:
                            changed.append(Part(name, depth, value))
                    # The items of a list that was filled anew may lie at the addresses of its old ones.
                    comparable = comparable and (same or len(parts) <= FEW)
                    inner = list(islice((part for part in parts if type(part) not in ATOMS), room))
                    pending.extend((part, depth + 1, comparable) for part in inner)
                    room -= len(inner)

    def _spare_of(self, array: Any) -> _Spare | None:
        spare = self._spares.get(id(array))
        return spare if spare is not None and spare.array() is array else None


def is_writable(array: Tensor | np.ndarray) -> bool:
    return is_dense(array) if isinstance(array, Tensor) else array.flags.writeable and not array.dtype.hasobject


def _fingerprint(parts: Collection[Any], count: int) -> tuple[int, int]:
    return count, hash(tuple(part if type(part) in ATOMS else id(part) for part in islice(parts, count)))


def same_array(array: Any, copy: Any) -> bool:
    if isinstance(array, Tensor):
        return same_values(array, copy)
    return np.array_equal(array, copy) or (array.shape == copy.shape and array.tobytes() == copy.tobytes())


def _mend(array: Any, copy: Any) -> bool:
    """Replace the non-finite values of ``array`` by those of ``copy``. Return whether it counts as changed."""
    if array.shape != copy.shape:
        return False
    if isinstance(array, Tensor):
        copy = copy.to(array.device, array.dtype)
        corrupt = ~computable(array).isfinite() & computable(copy).isfinite()
        restore_values(array, torch.where(corrupt, copy, array))
        return bool(corrupt.any())
    if array.dtype.kind in "fc":
        np.copyto(array, copy, where=~np.isfinite(array) & np.isfinite(copy))
    return True
