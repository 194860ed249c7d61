"""A rescued batch must not be worse than a dropped one.

A GradScaler drops the update of a batch that overflows, and so shields a run from wild data by accident. It halves the
scale each time, so after a few such updates it applies them. The guard skips and accepts the same batches.
"""

import math
from contextlib import suppress
from statistics import fmean, median

import torch
from torch import Tensor

from amp_recipes.diagnosis.gradient_history import GradientHistory
from amp_recipes.diagnosis.outcome import Trial
from amp_recipes.diagnosis.pin_search import WHOLE_MODEL
from amp_recipes.diagnosis.replay import MemoryShort, replay
from amp_recipes.diagnosis.verdict import Outlier, Verdict
from amp_recipes.engine.step import Step
from amp_recipes.incident import Cause
from amp_recipes.numerics import finite

_MOST_DROPPED = 16  # by then a GradScaler has halved its usual first scale down to 1
_STANDS_OUT = 20  # times the median sample's largest value


def judge_rescue(step: Step, rescue: Verdict, history: GradientHistory, *, batch: int, shards: int) -> Verdict | None:
    """Return the verdict ``outlier`` if the gradient that ``rescue`` would save is far beyond the recent ones.

    Args:
        rescue: A verdict whose pins or lower scale make the step finite.
        batch: The number of this batch in the run.
        shards: Into how many parts each gradient is cut.
    """
    if not history.is_established:
        return None
    by_rank = _rescued_norms(step, rescue)
    # Shards are parts of one gradient. Whole gradients are averaged, which leaves their mean norm at most.
    norm = math.sqrt(shards * fmean(each**2 for each in by_rank)) if step.is_sharded else fmean(by_rank)
    if norm <= history.limit:
        return None
    window = step.batches_an_update  # a scaler drops an update for the worst of its batches
    drops = history.worst_drops(batch, _updates_a_scaler_drops(step, rescue, norm / history.level), window)
    if history.updates_skipped(batch, window) >= drops:
        return None
    step.restore()
    fields = dict(zip(step.ranks.members, step.ranks.gather(_field_that_stands_out(step)), strict=True))
    wild = [rank for rank, each in zip(fields, by_rank, strict=True) if step.is_sharded or each > history.limit]
    wild.sort(key=lambda rank: fields[rank] is None)
    outlier = Outlier(norm, history.level, fields[wild[0]])
    return Verdict(rescue.failure, Cause.OUTLIER, rescue.origin, tuple(wild), outlier=outlier)


def _rescued_norms(step: Step, rescue: Verdict) -> list[float]:
    """Each rank's gradient norm with the cure, or zeros if it cannot be measured."""
    lowest = min(step.loss_scale.value, 1.0) if step.loss_scale is not None else None
    if step.loss_scale is not None and step.setup.parallel.holds_gradients:  # they are fp16 even behind a pin
        lowest = step.loss_scale.floor
    # The first cure of a batch may not be its last: the gradients behind a pin can overflow in turn.
    trials = (
        Trial(rescue.pins, scale=rescue.scale, backward=True, only_backward=True, eager=True),
        Trial(WHOLE_MODEL, scale=lowest, backward=True, only_backward=True, eager=True),
    )
    with suppress(MemoryShort):
        for trial in trials:
            if replay(step, trial).ok:
                counts = step.ranks.rank not in step.skipping
                return step.ranks.gather(max(step.current.gradient_norms, default=0.0) if counts else 0.0)
    return [0.0] * step.ranks.size


def _updates_a_scaler_drops(step: Step, rescue: Verdict, ratio: float) -> float:
    """Of such batches in a row. No scale cures what needs a pin, so there the gradient's size has to stand in."""
    if rescue.pins or rescue.scale is None or step.loss_scale is None:
        return min(math.log2(ratio), _MOST_DROPPED)
    return sum(value >= rescue.scale for value in step.loss_scale.lower_values())


def _field_that_stands_out(step: Step) -> tuple[str, int, float] | None:
    """The name, the sample and the value of what lies furthest above the other samples of its field, if far."""
    found = []
    for name, field in step.fields().items():
        if finite.is_dense(field) and field.is_floating_point() and field.dim() > 0 and field.numel() > 0:
            peaks = _peaks_by_sample(field)
            highest = max(peaks)
            usual = median(peaks)
            if highest > _STANDS_OUT * usual > 0:
                found.append((highest / usual, name, peaks.index(highest), highest))
    return max(found)[1:] if found else None


def _peaks_by_sample(field: Tensor) -> list[float]:
    values = finite.computable(field.detach()).nan_to_num(0.0, 0.0, 0.0)  # a mask, or a missing target
    return torch.linalg.vector_norm(values.reshape(len(values), -1), math.inf, dim=1).tolist()
