"""Find the loss scale at which a step's gradients fit."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import torch

from amp_recipes.diagnosis.outcome import Trial
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import Cause
from amp_recipes.precision.loss_scale import LossScale

_MOST_OF_THE_MODEL = 0.5


def fitting_scale(step: Replayable, values: Sequence[float]) -> float | None:
    """Return the first of the falling ``values`` at which the gradients are finite."""

    def fits(index: int) -> bool:
        return replay(step, Trial(scale=values[index], backward=True)).ok

    if not values:
        return None
    if fits(0):  # the usual case, when the scale has just grown
        return values[0]
    if len(values) == 1 or not fits(-1):
        return None
    return values[bisect.bisect_left(range(len(values) - 1), True, lo=1, key=fits)]


def weigh_scale_below_one(step: Replayable, verdict: Verdict, trial: Trial, scale: LossScale) -> Verdict:
    """Gradients overflow even unscaled: choose between the verdict's pins and a scale below 1.

    A tiny scale starves the rest of the model without a sign, so it wins only where the loss is simply large: the
    pins would take most of the model, and no layer's gradients would fall below fp16's normal range.
    """
    if verdict.cause is not Cause.PRECISION:
        return verdict
    lower = fitting_scale(step, [value for value in scale.lower_values() if value < 1])
    if lower is None:
        return verdict
    if verdict.pins and step.pins.share(verdict.pins) - step.pins.share() > _MOST_OF_THE_MODEL:
        faintest = replay(step, replace(trial, pins=verdict.pins, sample=True)).faintest_gradient
        if faintest * lower >= torch.finfo(torch.float16).smallest_normal:
            return Verdict(verdict.failure, scale=lower)
    remark = f"Its gradients need a loss scale of {lower:.2g}, at which the other modules' may round to zero."
    return replace(verdict, scale=lower, remark=remark)
