"""The line of an incident's message that says what the guard did."""

from __future__ import annotations

from collections.abc import Collection

from amp_recipes.guard.step import GuardedStep
from amp_recipes.numerics.diagnosis.messages import describe_pins, listing, percent
from amp_recipes.numerics.diagnosis.verdict import Remedy, Verdict

AUDIT_GAVE_WAY = (
    "step {step}: memory was short for the audit, so this batch was not checked for hidden overflows.\n"
    "  To turn audits off, set audit_every=0."
)


def what_was_left(names: Collection[str]) -> str:
    return (
        f"Not restored: {listing(list(names))}, which may keep what the failed attempt wrote. "
        "No step had been seen to change it before; from now on it is restored."
    )


def what_was_done(step: GuardedStep, verdict: Verdict, remedy: Remedy) -> str:
    policy, share = step.run.policy, step.pins.share(verdict.pins)
    if remedy is Remedy.PIN:
        culprit = verdict.origin.site.module if verdict.origin else None
        which = "" if list(verdict.pins) == [culprit] else f": {describe_pins(verdict.pins)}"
        return f"Now runs in fp32{which} ({percent(share)} of the weights in all); the batch was run again."
    done = _without_pins(step, verdict, remedy)
    if not verdict.pins or policy.stop_on_incident:
        return done
    if policy.may_pin:
        return f"A cure would hold {percent(share)} of the weights in fp32, above max_fp32_share. {done}"
    return f"{done} AmpGuard or Fp32Fallback would have cured it."


def _without_pins(step: GuardedStep, verdict: Verdict, remedy: Remedy) -> str:
    if remedy is Remedy.RETRY:
        return "The batch was run again, and nothing was changed."
    if remedy is Remedy.LOWER_SCALE:
        return f"The loss scale was lowered to {verdict.scale:.2g}, and the batch was run again."
    if remedy is Remedy.TOLERATE:
        if step.evaluating:
            return "The result was passed on unchanged: leaving a batch out would falsify the metrics."
        if verdict.failure.ok:
            return "The step counted all the same."
        return "The gradients are finite, so the step counted; the value stays out of the epoch's logged means."
    if remedy is Remedy.SKIP:
        if step.has_updated:
            return "The rest of the batch was skipped; the update that came before the failure stands."
        return "The batch was skipped." if step.snapshot.left else "The batch was skipped, and left no trace."
    if verdict.out_of_patience:
        return f"That makes {step.run.policy.patience} skipped batches in a row (patience), so the run was stopped."
    asked = " (stop_on_incident)" * step.run.policy.stop_on_incident
    return (
        f"The run was stopped{asked}, with the model as it was before this {'update' if step.has_updated else 'step'}."
    )
