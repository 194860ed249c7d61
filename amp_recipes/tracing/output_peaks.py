"""The highest value of each module's output in an evaluation, with a few launches for all of them.

On an accelerator the outputs are held, and reduced together. An op that wrote to one meanwhile, such as
``nan_to_num_``, would destroy the evidence, and the tensors of ``inference_mode`` do not count their writes. So now and
then a batch is studied, and an output waits only if the studies have found it safe.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import written_tensors
from amp_recipes.torch_hooks import private_ops, private_tensors

if TYPE_CHECKING:
    from amp_recipes.tracing.compiled_outputs import CompiledOutputs

HELD_BYTES = 32 * 2**20
_STUDY_EVERY = 100  # batches
_READS = frozenset({"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero"})
_KEEPING_NAN_AND_INF = frozenset({"add_", "relu_", "leaky_relu_", "silu_", "hardswish_", "dropout_"})


class OutputPlan:
    """Knows, from one batch to the next, which outputs may wait and when the next study is due.

    Attributes:
        may_wait: For each module that a study has seen, whether its outputs may be reduced later.
    """

    def __init__(self) -> None:
        self.may_wait: dict[str, bool] = {}
        self._until_study = 0

    @cached_property
    def compiled(self) -> CompiledOutputs:
        from amp_recipes.tracing.compiled_outputs import CompiledOutputs  # it imports Dynamo

        return CompiledOutputs()

    @contextmanager
    def batch(self, peaks: OutputPeaks) -> Iterator[None]:
        """Go around a first attempt, whose outputs go to ``peaks``."""
        if self._until_study:
            peaks.may_wait = self.may_wait
            yield
            has_new_module = not self.may_wait.keys() >= set(peaks.paths)
            self._until_study = 0 if has_new_module else self._until_study - 1
            return
        with _Study() as peaks.study:
            yield
        exposed = peaks.study.exposed()
        self.may_wait |= {path: path not in exposed and self.may_wait.get(path, True) for path in peaks.paths}
        self._until_study = _STUDY_EVERY - 1


class OutputPeaks:
    """The highest value of each output of one attempt. That passes NaN on, and leaves out a mask's -inf.

    Attributes:
        paths: The module of each output, in the order of the calls.
        scalars: The positions in ``paths`` of the outputs that are one number, such as a loss.
    """

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.scalars: set[int] = set()
        self.may_wait: dict[str, bool] = {}
        self.study: _Study | None = None
        self._peaks: dict[int, Tensor] = {}  # by position in `paths`, as is the next
        self._held: dict[int, Tensor] = {}
        self._held_bytes = 0

    def add(self, path: str, values: Tensor) -> None:
        position = len(self.paths)
        self.paths.append(path)
        if values.dim() == 0:
            self.scalars.add(position)
        eager = not torch.compiler.is_compiling()  # the step's function may be compiled, though the model is not
        if eager and self.study is not None:
            self.study.follow(path, values)
        elif eager and self.may_wait.get(path) and not values.is_cpu and finite.is_packed(values):
            size = values.untyped_storage().nbytes()
            if size <= HELD_BYTES // 2:
                if self._held_bytes + size > HELD_BYTES:
                    self._reduce_held()
                self._held[position] = values
                self._held_bytes += size
                return
        self._peaks[position] = values.amax()

    def peaks(self) -> list[Tensor]:
        """Return one scalar for each of :attr:`paths`, still on its device. A negative one may have become 0."""
        self._reduce_held()
        return [self._peaks[position] for position in range(len(self.paths))]

    def finite_probes(self) -> list[Tensor]:
        groups = list(finite.fusable_groups(self.peaks()))
        return [torch.stack(group).clamp_(min=0).sum(dtype=torch.float32) for group in groups]

    def _reduce_held(self) -> None:
        groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
        for position, values in self._held.items():
            groups.setdefault((values.device, values.dtype), {})[position] = values
        self._held = {}
        self._held_bytes = 0
        for group in groups.values():
            self._peaks.update(zip(group, private_tensors.highest_values(list(group.values())), strict=True))


class _Study(private_ops.OpObserver):
    """Finds the modules whose outputs are written to, or may be in another batch. It keeps no output alive."""

    def __init__(self) -> None:
        super().__init__()
        self._alive: WeakKeyDictionary[torch.UntypedStorage, set[str]] = WeakKeyDictionary()
        self._written: set[str] = set()
        self._added_to: set[str] = set()
        self._last: set[str] = set()

    def follow(self, path: str, values: Tensor) -> None:
        paths = self._alive.setdefault(values.untyped_storage(), set())
        paths.add(path)
        self._added_to -= paths  # a NaN that the write has made would be reported here in any case
        self._last = set().union(*self._alive.values())

    def exposed(self) -> set[str]:
        """Return the modules whose outputs are written to, or reach the step's own code, which may vary."""
        return self._written | self._added_to | self._last

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = private_ops.op_name(op)
        kwargs = kwargs or {}
        for target in written_tensors(op, args, kwargs):
            found = self._added_to if name in _KEEPING_NAN_AND_INF else self._written
            found.update(self._alive.get(target.untyped_storage(), ()))
        result = self.run(op, args, kwargs)
        from_device = bool(args) and isinstance(args[0], Tensor) and not args[0].is_cpu
        if from_device and (name in _READS or (isinstance(result, Tensor) and result.is_cpu)):
            self._written.update(*self._alive.values())  # as in `if x.isnan().any(): x.nan_to_num_()`
        return result
