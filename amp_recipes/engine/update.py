"""The optimizer's side of a step: the gradients that it gets, and the weights on which it runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.divergence.divergence import Divergence
from amp_recipes.engine.host import Host
from amp_recipes.engine.journal import Journal
from amp_recipes.engine.policy import Policy
from amp_recipes.engine.precision import Precision
from amp_recipes.engine.readings import Readings
from amp_recipes.engine.update_check import UpdateCheck
from amp_recipes.numerics import finite
from amp_recipes.precision.masters.masters import match_optimizer_state
from amp_recipes.precision.pins import regions
from amp_recipes.precision.underflow import UnderflowWatch
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.torch_hooks import interrupts

_NOTHING = nullcontext()


class ForwardSums(NamedTuple):
    """Over the ranks. ``others`` is finite if all else that was checked is; the last two count ranks."""

    loss: float
    others: float
    raised: float
    audit_found: float


class Updates:
    """A host steps its optimizer inside :meth:`applying`, then calls ``check.after_update`` and :meth:`count`."""

    def __init__(
        self,
        host: Host,
        policy: Policy,
        precision: Precision,
        parallel: Parallel,
        journal: Journal,
        divergence: Divergence,
    ) -> None:
        self._host = host
        self._precision = precision
        self._parallel = parallel
        self._journal = journal
        self.check = UpdateCheck(host, policy, precision, parallel, journal, divergence)
        self.readings = Readings(host, journal)
        self.underflow = UnderflowWatch(enabled=torch.float16 in precision.dtypes and not policy.only_explains)
        self._matched: dict[int, tuple[int, ...]] = {}

    def settings(self) -> SavedObjects:
        """The optimizers' settings and the schedulers, which a step may change."""
        memento = SavedObjects()
        for scheduler in self._host.schedulers:
            memento.keep(vars(scheduler), library_objects=False)
        for optimizer in self._host.optimizers:
            for group in optimizer.param_groups:
                memento.keep_entries(group)
                memento.keep(group.get("lr"))
        memento.seal()
        return memento

    def poll_forward(
        self,
        ranks: Ranks,
        losses: Sequence[Tensor],
        others: Sequence[Tensor],
        *,
        training: bool,
        raised: bool = False,
        audit_found: bool = False,
    ) -> ForwardSums:
        """One read, on which the check of the last update rides, and so do the figures for the charts."""
        groups = losses, others, [float(raised)], [float(audit_found)]
        unread = self.readings.unread() if training else ()
        weights, written, *sums = ranks.sum_scalars(self.check.take_pending(), self.check.written(), *groups, *unread)
        if not math.isfinite(weights):
            self._parallel.reshard()  # a weight is named by the module that holds it
        self.check.confirm(weights, ranks)
        is_sound = math.isfinite(sums[0] + sums[1]) and not sums[2]  # otherwise the diagnosis finds the weight
        if training and is_sound and not math.isfinite(written):
            self.check.refuse_bad_weights(ranks)
        if training:
            self.readings.report(sums[len(groups) :], ranks.size, self._parallel.shards)
        return ForwardSums(*sums[: len(groups)])

    def poll_gradients(self, ranks: Ranks, gradients: Sequence[Tensor]) -> float:
        """The unscaled norm of the gradients, which is finite if all ranks' are. One read."""
        probes = self.underflow.probes(gradients)
        total, *zeros = ranks.sum_scalars(finite.squared_norms(gradients), *probes)
        if self.underflow.judge(total, *zeros):
            self._journal.underflow(self._host.step)
        scale = self._precision.scale
        norm = math.sqrt(total * self._parallel.shards / ranks.size) / (scale.value if scale else 1.0)
        self.check.gradient_size = norm
        return norm

    @contextmanager
    def applying(self, optimizer: Optimizer) -> Iterator[None]:
        """Let the masters, if there are any, stand in for the weights."""
        masters = self._precision.masters
        pins = self._precision.pins
        layout = (pins.retyped, len(optimizer.param_groups), id(optimizer.state))
        if self._precision.half_weight_dtypes and self._matched.get(id(optimizer)) != layout:
            self._matched[id(optimizer)] = layout
            match_optimizer_state(optimizer, with_masters=masters is not None)
        if masters is None:
            with interrupts.deferred(), self.stepping(optimizer):
                yield
            return
        # A step may call the optimizer inside its autocast.
        with (
            interrupts.deferred(),
            regions.without_autocast(),
            masters.updating(optimizer, pins.tree, keep_dtype=self._parallel.wraps),
            self.stepping(optimizer),
        ):
            yield

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        """The part of :meth:`applying` that an optimizer needs which is called directly."""
        limit = self._journal.record.rate_limit
        with (
            limit.holding(optimizer, self._host.optimizers) if limit.caps else _NOTHING,
            self.readings.update(optimizer) if self.readings.due else _NOTHING,
        ):
            yield

    def count(self, *, surely_finite: bool) -> bool:
        """Count an update towards the scale's growth. Return False if the scaler left it out after all."""
        if (scale := self._precision.scale) is None:
            return True
        before = scale.value
        scale.count_update(surely_finite=surely_finite)
        self._journal.note_scale(scale)
        return scale.value >= before
