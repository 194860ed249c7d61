"""Judge what an audit has found in a step whose results are all finite."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import filterfalse

from amp_recipes.audit.effect import Effect, measurable
from amp_recipes.audit.float8 import is_of_float8, judge_float8
from amp_recipes.audit.rounding import judge_rounding
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.pin_search import PinSearch, own_pins
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import Cause
from amp_recipes.precision.loss_scale import LossScale

# Well above the rounding that moving a module to fp32 changes in a healthy step.
_GRADIENT_TOLERANCE = 0.1
_MOST_ROUNDS = 8


def judge_audit(step: Replayable, seen: Outcome, scale: LossScale | None) -> Verdict:
    """Return the verdict on an overflow that a later op turned back into finite numbers, or else on rounding errors."""
    hidden = _judge_hidden_overflow(step, seen, scale)
    if hidden.cause:
        return hidden
    if (in_float8 := judge_float8(step, seen, scale)).cause:
        return in_float8
    return judge_rounding(step, replace(seen, suspects=tuple(filterfalse(is_of_float8, seen.suspects))), scale)


def _judge_hidden_overflow(step: Replayable, seen: Outcome, scale: LossScale | None) -> Verdict:
    """Run the overflowing modules in fp32, and keep as pins those without which the loss or the gradients change."""
    paths: list[str] = []
    outcome = seen
    for _ in range(_MOST_ROUNDS):  # a value that no longer overflows may do so further on
        found = [o.site.module or "" for o in (*outcome.overflows, *filter(None, [outcome.origin]))]
        if set(found) <= set(paths):
            break
        paths = list(dict.fromkeys([*paths, *found]))
        outcome = replay(step, Trial(own_pins(paths), trace=True))
    if not paths or not outcome.ok:
        return Verdict(seen)
    trial, reference = measurable(step, Trial(own_pins(paths)), scale)

    def effect_with(pinned: Sequence[str]) -> Effect:
        return Effect(replay(step, replace(trial, pins=own_pins(pinned))), reference)

    def agrees(pinned: Sequence[str]) -> bool:
        return (effect := effect_with(pinned)).flawed.ok and not effect.matters(_GRADIENT_TOLERANCE)

    if not (unpinned := effect_with([])).matters(_GRADIENT_TOLERANCE):
        return Verdict(seen)
    pins = PinSearch(step, trial).prune(paths, agrees)
    origin = next((o for o in seen.overflows if o.site.module in pins), seen.overflows[0])
    remark = f"A later op hid it, but the result is wrong: {unpinned}."
    cause = Cause.KERNEL if origin.miscomputed else Cause.PRECISION
    return Verdict(seen, cause, origin, (seen.rank,), pins, remark=remark)
