"""The sentences that say what the guard did."""

from collections.abc import Sequence

from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import CALL, Action
from amp_recipes.precision.pins.whole_numbers import Change
from amp_recipes.reporting.messages.phrases import describe_pins, listing, path_in_words, percent
from amp_recipes.run.policy import Facts, Policy, Remedy, patience_for

_AUDITS_OFF = "To turn audits off, set audit_every=0."
UPDATE_IN_FP16 = (
    "The update ran in fp16, where an epsilon such as Adam's 1e-8 is zero. "
    "Add MasterWeights(), or leave master_weights on."
)


def audit_gave_way(stage: str) -> str:
    missed = "was not checked for rounding or hidden overflows."
    if stage == CALL:  # `cure` takes no options
        return f"memory was short for the audit, so this call {missed}"
    return f"memory was short for the audit, so this batch {missed} {_AUDITS_OFF}"


def audit_took_long(seconds: float, stage: str) -> str:
    audited = f"was audited for rounding and hidden overflows, which took {seconds:.0f} s."
    if stage == CALL:
        return f"this call {audited} Few calls are."
    return f"this batch {audited} Few batches are. {_AUDITS_OFF}"


def replay_left(names: Sequence[str], stage: str, *, replayed: bool) -> str:
    """Name the state that was not restored, after a failure that had no incident."""
    if stage == CALL:
        return f"the call was {'made again' if replayed else 'not made again'}. Not restored: {listing(names)}."
    outcome = "run again" if replayed else "dropped for its overflow, as by a GradScaler"
    return f"the batch was {outcome}. {what_was_left(names)}"


def replay_repeated(names: Sequence[str], stage: str) -> str:
    """Name the effects that were repeated by replays that found nothing."""
    if stage == CALL:
        return f"the call was checked by making it again, which repeated what it does to {listing(names)}."
    return f"the batch was checked by a replay. {what_ran_again(names)}"


def window_dropped(batches: int) -> str:
    earlier = "the batch" if batches == 1 else f"the {batches} batches"
    return f"DeepSpeed had added the failed gradients to those of {earlier} before, so this update goes without those."


def below_minimum(before: float, now: float) -> str:
    return (
        f'the gradients overflowed at a loss scale of {before:g}, where DeepSpeed would end the run with "loss scale '
        f'already at minimum". No op is at fault: they are just too large, so the scale is now {now:g}.'
    )


def whole_numbers_changed(change: Change) -> str:
    return (
        f"`{change.field}` holds whole numbers, such as ids or positions, and its cast to {change.dtype} would turn "
        f"{change.number} into {change.rounded:.0f}."
    )


def what_was_left(names: Sequence[str]) -> str:
    return (
        f"Not restored: {listing(names)}, which may keep what the failed attempt wrote. "
        "No step had been seen to change it before; from now on it is restored."
    )


def what_ran_again(names: Sequence[str]) -> str:
    return (
        f"The step ran more than once, and so did what it does to {listing(names)}. "
        "To do that once for each batch, ask guard.replaying."
    )


def what_was_done(
    verdict: Verdict, remedy: Remedy, facts: Facts, policy: Policy, *, has_updated: bool, left: Sequence[str]
) -> str:
    """``has_updated``: whether an optimizer had stepped within the batch. ``left``: what could not be restored."""
    if remedy is Remedy.STOP_UNRESTORED:
        return (
            f"The run was stopped, and no checkpoint is written: the failed batch has changed {listing(left)}, which "
            "could not be restored, since no step had been seen to change it before."
        )
    done = _remedy_in_words(verdict, remedy, facts, policy, has_updated, bool(left))
    share = percent(facts.fp32_share)
    if (verdict.pins or verdict.fields) and remedy not in (Remedy.PIN, Remedy.EXPLAIN) and not policy.stop_on_incident:
        if policy.may_pin:
            done = f"A cure would hold {share} of the weights in fp32, above max_fp32_share. {done}"
        else:
            done = f"{done} AmpGuard or Fp32Fallback would have cured it."
    return f"{done} {what_was_left(left)}".strip() if left else done


def what_became_of_call(verdict: Verdict, remedy: Remedy, facts: Facts, *, left: Sequence[str]) -> str:
    """Say what was done about one call of a model, which has no batch to skip and no run to stop."""
    if remedy is Remedy.PIN:
        done = f"{what_was_pinned(verdict, facts, 'call')} The call was made again."
    elif remedy is Remedy.RETRY:
        done = "The call was made again, and nothing was changed."
    else:
        done = "The result was passed on unchanged." if remedy is Remedy.TOLERATE else ""
    return f"{done} Not restored: {listing(left)}.".strip() if left else done


def what_was_pinned(verdict: Verdict, facts: Facts, noun: str = "step") -> str:
    if set(verdict.pins.values()) == {"no_float8"}:
        return f"Now in half precision, not float8: {listing(list(map(path_in_words, verdict.pins)))}."
    culprit = verdict.origin.site.module if verdict.origin else None
    parts = ", ".join(filter(None, [describe_pins(verdict.pins, noun), *verdict.fields]))
    only_culprit = culprit and [*verdict.pins, *verdict.fields] == [culprit]
    which = "It now runs in fp32" if only_culprit else f"Now in fp32: {parts}"
    share = f" The pins hold {percent(facts.fp32_share)} of the weights." if facts.fp32_share > 0 else ""
    return f"{which}.{share}"


def _remedy_in_words(verdict: Verdict, remedy: Remedy, facts: Facts, policy: Policy, updated: bool, left: bool) -> str:
    if remedy is Remedy.EXPLAIN:
        return ""
    if remedy is Remedy.PIN:
        return f"{what_was_pinned(verdict, facts)} The batch was run again."
    if remedy is Remedy.RETRY:
        return "The batch was run again, and nothing was changed."
    if remedy is Remedy.LOWER_SCALE:
        return f"The loss scale was lowered to {verdict.scale:.2g}, and the batch was run again."
    if remedy is Remedy.TOLERATE:
        if not facts.training:
            return "The result was passed on unchanged. Outputs that were not finite stay out of the metrics."
        if verdict.failure.ok:
            return "The step counted all the same."
        return "The gradients are finite, so the step counted."
    if remedy.action is Action.SKIPPED:
        if updated:
            return "The rest of the batch was skipped; the update that came before the failure stands."
        return "The batch was skipped." if left else "The batch was skipped; weights and statistics are unchanged."
    if remedy is Remedy.STOP_OUT_OF_PATIENCE:
        patience = patience_for(verdict, facts, policy)
        return f"That makes {patience} skipped batches in a row (patience), so the run was stopped."
    asked = " (stop_on_incident)" if policy.stop_on_incident else ""
    return f"The run was stopped{asked}, with the model as it was before this {'update' if updated else 'step'}."
