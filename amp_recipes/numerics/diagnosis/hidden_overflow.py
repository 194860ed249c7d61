"""Judge an overflow that a later op turned back into finite numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from amp_recipes.numerics.diagnosis.outcome import Outcome, Trial
from amp_recipes.numerics.diagnosis.pin_search import PinSearch, own_pins
from amp_recipes.numerics.diagnosis.replay import Replayable, replay
from amp_recipes.numerics.diagnosis.verdict import Verdict
from amp_recipes.numerics.incident import Cause
from amp_recipes.numerics.precision.loss_scale import LossScale

# Well above the rounding that moving a module to fp32 changes in a healthy step.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 0.01, 0.1
_MOST_ROUNDS = 8


def judge_hidden_overflow(step: Replayable, seen: Outcome, scale: LossScale | None) -> Verdict:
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
    # Gradients that the overflow had cut off may need a lower scale.
    for lower in (
        dict.fromkeys(max(scale.value / f, min(scale.value, 1.0)) for f in (4, 256, 2**32)) if scale else [None]
    ):
        trial = Trial(scale=lower, backward=True, eager=True, sample=True)
        if (reference := replay(step, replace(trial, pins=own_pins(paths)))).ok:
            break
    else:
        trial = Trial(eager=True)
        reference = outcome

    def agrees(pinned: Sequence[str]) -> bool:
        outcome = replay(step, replace(trial, pins=own_pins(pinned)))
        return outcome.ok and not _departs(outcome, reference)

    unpinned = replay(step, trial)
    if not unpinned.ok or not _departs(unpinned, reference):
        return Verdict(seen)
    pins = PinSearch(step, trial).prune(paths, agrees)
    origin = next((o for o in seen.overflows if o.site.module in pins), seen.overflows[0])
    remark = f"A later op hid it, but the result is wrong: {_differences(unpinned, reference)}."
    return Verdict(
        seen, Cause.KERNEL if origin.miscomputed else Cause.PRECISION, origin, (seen.rank,), pins, remark=remark
    )


def _gradient_error(outcome: Outcome, reference: Outcome) -> float:
    ours, theirs = outcome.gradient_sample, reference.gradient_sample
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return 0.0
    size = max(ours.double().norm(), theirs.double().norm())
    return float((ours.double() - theirs).norm() / size) if size > 0 else 0.0


def _departs(outcome: Outcome, reference: Outcome) -> bool:
    # A loss near zero may be a difference of larger terms, so its rounding is not relative to itself.
    loss_error = abs(outcome.loss - reference.loss) / max(abs(reference.loss), 0.1)
    return loss_error > _LOSS_TOLERANCE or _gradient_error(outcome, reference) > _GRADIENT_TOLERANCE


def _differences(outcome: Outcome, reference: Outcome) -> str:
    return (
        f"the loss is {outcome.loss:.4g} against {reference.loss:.4g} with fp32 there, "
        f"and the gradients differ by {_gradient_error(outcome, reference):.0%}"
    )
