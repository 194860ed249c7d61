"""Measure a step for the charts. The figures stay on the device until the next read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.reporting.metrics import GRADIENT_NORM, NAMES, Gauges
from amp_recipes.run.host import Host
from amp_recipes.run.journal import Journal
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks import private_compile

_GRADIENTS_EVERY = 50  # steps, where nothing is charted; a divergence's message needs the norm from before it


class Readings:
    """At the steps at which the host logs, and at every one while the run diverges.

    Attributes:
        due: Whether the running step is measured for the charts.
    """

    def __init__(self, host: Host, journal: Journal) -> None:
        self._host = host
        self._journal = journal
        self._gauges = Gauges()
        self.due = False
        self._gradients_due = False
        self._is_first = False
        self._step = -1
        self._ended = -1
        self._unread: dict[str, Tensor] = {}

    def begin_batch(self) -> None:
        if (step := self._host.step) == self._step:
            return
        if measured := self._gauges.take():
            self._unread = measured
            self._ended = self._step
        every = self._host.log_every
        self._is_first = self._step < 0
        self._step = step
        logs = step == 0 or (every > 0 and (step + 1) % every == 0)
        self.due = self._journal.has_charts and (logs or self._journal.record.course.diverging)
        self._gradients_due = self.due or step % _GRADIENTS_EVERY == 0 or (step < _GRADIENTS_EVERY and step % 16 == 0)

    def activations(self, tree: ModuleTree) -> AbstractContextManager[None]:
        """Hooks would have a function compiled anew that no module holds. Before the first step, none can be seen."""
        unseen = self._is_first or (self.due and not tree.compiled and private_compile.has_compiled_anything())
        return self._gauges.activations(tree) if self.due and not unseen else nullcontext()

    def gradients(self, weights: Sequence[Tensor], scale: float) -> None:
        if self._gradients_due:
            self._gauges.gradients([weight.grad for weight in weights if weight.grad is not None], scale)

    @contextmanager
    def update(self, optimizer: Optimizer) -> Iterator[None]:
        self._gauges.before_update(parameters_of([optimizer]))
        yield
        self._gauges.after_update()

    def unread(self) -> list[list[Tensor]]:
        """A group of scalars for each figure, to ride on a read. :meth:`report` takes their sums over the ranks."""
        return [[self._unread[name]] if name in self._unread else [] for name in NAMES]

    def report(self, sums: Sequence[float], ranks: int, shards: int) -> None:
        if not self._unread:
            return
        means = {name: total / ranks for name, total in zip(NAMES, sums, strict=True) if name in self._unread}
        if GRADIENT_NORM in means:  # its square, of which each rank has its shard's part
            means[GRADIENT_NORM] = (means[GRADIENT_NORM] * shards) ** 0.5
        self._unread = {}
        readings = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        course = self._journal.record.course
        if course.rise is None:
            course.gradient = readings.get(GRADIENT_NORM, course.gradient)
        if self._journal.has_charts:
            self._journal.gauges(self._ended, readings)
