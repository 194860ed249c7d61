"""The two reads from the device in a healthy step, and all that rides on them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from amp_recipes.distributed.ranks import Ranks
from amp_recipes.engine.readings import Readings
from amp_recipes.engine.weight_check import WeightCheck
from amp_recipes.numerics import finite
from amp_recipes.precision.underflow import UnderflowWatch
from amp_recipes.run.setup import Setup


class ForwardSums(NamedTuple):
    """Sums over the ranks. ``others`` is finite if all else that was checked is; the last two count ranks."""

    loss: float
    others: float
    raised: float
    audit_found: float


class Reads:
    """Each read stalls the device, and on several ranks it is a collective."""

    def __init__(self, setup: Setup, *, weight_check: WeightCheck, readings: Readings) -> None:
        self._setup = setup
        self._weight_check = weight_check
        self.readings = readings
        uses_fp16 = torch.float16 in setup.precision.dtypes
        self.underflow = UnderflowWatch(enabled=uses_fp16 and not setup.options.only_explains)

    def after_forward(
        self,
        ranks: Ranks,
        *,
        training: bool,
        losses: Sequence[Tensor] = (),
        others: Sequence[Tensor] = (),
        raised: bool = False,
        audit_found: bool = False,
    ) -> ForwardSums:
        """Sum up a forward pass. The check of the last update rides on it, and so do the figures for the charts."""
        check = self._weight_check
        parallel = self._setup.parallel
        own = losses, others, [float(raised)], [float(audit_found)]
        unread = self.readings.unread() if training else ()
        updated, written, *rest = ranks.sum_scalars(check.take_pending(), check.written(), *own, *unread)
        sums = ForwardSums(*rest[: len(own)])
        if not math.isfinite(updated):
            parallel.reshard()  # a weight is named by the module that holds it
            check.report_corrupt_update(ranks)
        if training:
            is_healthy = math.isfinite(sums.loss + sums.others) and not sums.raised
            if is_healthy and not math.isfinite(written):  # otherwise the diagnosis finds the weight
                check.report_bad_weight(ranks)
            self.readings.report(rest[len(own) :], ranks.size, parallel.shards)
        return sums

    def after_backward(self, ranks: Ranks, gradients: Sequence[Tensor], scale: float) -> float:
        """Return the unscaled norm of the gradients, which is finite if all ranks' are."""
        setup = self._setup
        probes = self.underflow.probes(gradients)
        total, *zeros = ranks.sum_scalars(finite.squared_norms(gradients), *probes)
        if self.underflow.judge(total, *zeros):
            setup.journal.underflow(setup.host.step)
        norm = math.sqrt(total * setup.parallel.shards / ranks.size) / scale
        self._weight_check.gradient_norm = norm
        return norm
