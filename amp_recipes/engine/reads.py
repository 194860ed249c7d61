"""The two reads from the device in a healthy step, and all that rides on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amp_recipes.audit.schedule import Audits
from amp_recipes.audit.signs import FallingGradients
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.engine.carried import Carried
from amp_recipes.engine.readings import Readings
from amp_recipes.engine.weight_check import WeightCheck
from amp_recipes.numerics import finite
from amp_recipes.precision.underflow import UnderflowWatch
from amp_recipes.run.setup import Setup


class ForwardSums(NamedTuple):
    """Sums over the ranks. ``others`` is finite if all else that was checked is; the last two count ranks.

    ``square`` is that of a gradient norm which has waited for this check.
    """

    loss: float
    others: float
    square: float
    raised: float
    audit_found: float


class Reads:
    """Each read stalls the device, and on several ranks it is a collective."""

    def __init__(self, setup: Setup, *, weight_check: WeightCheck, readings: Readings, audits: Audits) -> None:
        self._setup = setup
        self._weight_check = weight_check
        self._audits = audits
        self._falls = FallingGradients() if audits.enabled and not audits.by_replay else None
        self.readings = readings
        self.carried = Carried(setup)
        uses_fp16 = torch.float16 in setup.precision.dtypes
        self.underflow = UnderflowWatch(enabled=uses_fp16 and not setup.options.only_explains)

    def after_forward(
        self,
        ranks: Ranks,
        *,
        training: bool,
        losses: Sequence[Tensor] = (),
        others: Sequence[Tensor] = (),
        norm: float | None = None,
        raised: bool = False,
        audit_found: bool = False,
    ) -> ForwardSums:
        """Sum up a forward pass. The check of the last update rides on it, and so do the figures for the charts."""
        check = self._weight_check
        parallel = self._setup.parallel
        own = losses, others, [0.0 if norm is None else norm * norm], [float(raised)], [float(audit_found)]
        if training and ranks is not parallel.ranks:  # all else waits until the ranks are together
            return ForwardSums(*ranks.sum_scalars(*own))
        carried = self.carried.groups() if training else ()
        unread = self.readings.unread() if training else ()
        updated, written, *rest = ranks.sum_scalars(check.take_pending(), check.written(), *own, *carried, *unread)
        sums = ForwardSums(*rest[: len(own)])
        if not math.isfinite(updated):
            parallel.reshard()  # a weight is named by the module that holds it
            check.report_corrupt_update(ranks)
        if norm is not None:
            check.gradient_norm = math.sqrt(sums.square / ranks.size)
        if training:
            self.carried.hear(*rest[len(own) : len(own) + len(carried)])
            if sums.raised or not math.isfinite(sums.loss + sums.others + sums.square):
                check.after_failure(ranks)
            elif not math.isfinite(written):  # otherwise the diagnosis finds the weight
                check.report_bad_weight(ranks)
            self.readings.report(rest[len(own) + len(carried) :], ranks.size, parallel.shards)
        return sums

    def after_backward(
        self, ranks: Ranks, gradients: Sequence[Tensor], weights: Sequence[Tensor], scale: float, *, audit_found: bool
    ) -> float:
        """Return the unscaled norm of the gradients. It is finite if all ranks' are, and no audit found anything."""
        setup = self._setup
        squares = [math.inf] if audit_found else finite.squared_norms(gradients)
        zeros = self.underflow.probes(gradients)
        falls = self._falls.probes(weights, scale) if self._falls else ()
        # Ranks that hold whole gradients may make passes alone, so each keeps its own watch.
        total, *sums = ranks.sum_scalars(squares, *zeros, *falls, shared=None if setup.parallel.is_sharded else 1)
        if not math.isfinite(total) and ranks is setup.parallel.ranks:
            self._weight_check.after_failure(ranks)
        if self.underflow.judge(total, *sums[: len(zeros)]):
            setup.journal.underflow(setup.host.step)
        norm = math.sqrt(total * setup.parallel.shards / ranks.size) / scale
        if self._falls and self._falls.judge(norm, *sums[len(zeros) :]):
            self._audits.called_for = True
        self._weight_check.gradient_norm = norm
        return norm
