"""Every rule that picks a remedy. Nothing here runs a model or changes anything."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import Action, Cause

_USUAL_PATIENCE = 10
_SCALERS_PATIENCE = 32  # a GradScaler outlasts bad updates until it has halved its scale from 2**16 to 2**-16


@dataclass(frozen=True)
class Policy:
    """What the user allows. With ``only_explains``, as in ``diagnose``, the first incident ends the step.

    With ``must_cure``, as in ``cure``, an evaluation that cannot be cured raises.
    """

    patience: int | None = None
    stop_on_incident: bool = False
    replay: bool = True
    may_pin: bool = False
    max_fp32_share: float = 1.0
    only_explains: bool = False
    must_cure: bool = False
    on_divergence: Literal["warn", "stop", "roll_back"] = "warn"
    max_rollbacks: int = 3


@dataclass(frozen=True)
class Facts:
    """What is known of the run.

    Attributes:
        can_roll_back: Whether there is a restore point, and nothing speaks against its weights.
        fp32_share: The share of the weights in fp32 if the verdict's pins were added.
        skipped_in_a_row: By rank.
        scaler_would_go_on: Whether the run has a loss scale and has trained, so that it would outlast bad batches.
        unrestored: Whether the failed step has changed state that could not be restored.
        gradients_usable: Whether the gradients and buffers are finite in spite of the result. None until it was asked,
            which may cost a replay.
    """

    training: bool = True
    tuning: bool = False
    has_masters: bool = False
    is_sharded: bool = False
    can_roll_back: bool = False
    rollbacks: int = 0
    fp32_share: float = 0.0
    skipped_in_a_row: Mapping[int, int] = field(default_factory=dict)
    gradients_usable: bool | None = None
    scaler_would_go_on: bool = False
    batches_an_update: int = 1
    unrestored: bool = False


class Remedy(Enum):
    ASK_GRADIENTS = auto()  # find out `gradients_usable`, and decide again
    CARRY_ON = auto()
    LOWER_SCALE = auto()
    RETRY = auto()
    PIN = auto()
    TOLERATE = auto()  # the result stays as it is, and the step counts
    EXPLAIN = auto()  # and do no more
    SKIP = auto()  # on the verdict's ranks
    SKIP_EVERYWHERE = auto()
    STOP = auto()
    ROLL_BACK = auto()  # and skip the batch, if it has failed
    STOP_OUT_OF_PATIENCE = auto()
    STOP_UNRESTORED = auto()
    RAISE = auto()  # the step's own exception

    @property
    def action(self) -> Action:
        return _ACTIONS.get(self, Action.REPORTED)


_ACTIONS = {
    Remedy.RETRY: Action.RETRIED,
    Remedy.PIN: Action.PINNED,
    Remedy.SKIP: Action.SKIPPED,
    Remedy.SKIP_EVERYWHERE: Action.SKIPPED,
    Remedy.STOP: Action.STOPPED,
    Remedy.STOP_OUT_OF_PATIENCE: Action.STOPPED,
    Remedy.STOP_UNRESTORED: Action.STOPPED,
    Remedy.ROLL_BACK: Action.ROLLED_BACK,
}


def decide(verdict: Verdict, facts: Facts, policy: Policy) -> Remedy:
    remedy = _cure(verdict, facts, policy) or _without_cure(verdict, facts, policy)
    return _skip(verdict, facts) if facts.tuning and remedy.action is Action.STOPPED else remedy


def patience_for(verdict: Verdict, facts: Facts, policy: Policy) -> int:
    """How many skipped batches in a row stop the run."""
    if policy.patience is not None:
        return policy.patience
    if facts.scaler_would_go_on and verdict.cause is not Cause.DIVERGENCE:
        return _SCALERS_PATIENCE * facts.batches_an_update
    return _USUAL_PATIENCE


def _cure(verdict: Verdict, facts: Facts, policy: Policy) -> Remedy | None:
    failure = verdict.failure
    if verdict.cause is None:
        if verdict.scale is not None:
            return Remedy.LOWER_SCALE
        if failure.error or failure.out_of_memory:
            return Remedy.RAISE
        return None if verdict.ranks else Remedy.CARRY_ON
    if policy.only_explains:
        return Remedy.EXPLAIN
    if facts.training and facts.unrestored and not failure.ok:
        return Remedy.STOP_UNRESTORED
    if policy.stop_on_incident:
        return Remedy.STOP
    if verdict.cause is Cause.OUTLIER:
        return _skip(verdict, facts)
    if facts.training and verdict.cause in (Cause.DIVERGENCE, Cause.OPTIMIZER) and facts.can_roll_back:
        return Remedy.ROLL_BACK if facts.rollbacks < policy.max_rollbacks else Remedy.STOP
    stops = (Cause.STATE, Cause.OPTIMIZER, Cause.DIVERGENCE if policy.on_divergence == "stop" else None)
    if facts.training and verdict.cause in stops:
        return Remedy.STOP
    # The masters' own autocast may be what an op refuses, so they bring the right to pin it.
    may_pin = policy.may_pin or (facts.has_masters and bool(failure.error))
    if (verdict.pins or verdict.fields) and may_pin and facts.fp32_share <= policy.max_fp32_share:
        return Remedy.PIN
    if verdict.cause is Cause.TRANSIENT:
        return Remedy.RETRY
    return None if verdict.scale is None else Remedy.LOWER_SCALE


def _without_cure(verdict: Verdict, facts: Facts, policy: Policy) -> Remedy:
    failure = verdict.failure
    if not facts.training:  # there is no update to skip
        stops = failure.error or (policy.must_cure and verdict.cause is not None)
        return Remedy.STOP if stops else Remedy.TOLERATE
    if failure.ok or facts.gradients_usable:
        return Remedy.TOLERATE
    if policy.replay and facts.gradients_usable is None:
        return Remedy.ASK_GRADIENTS
    skip = _skip(verdict, facts)
    counts = facts.skipped_in_a_row
    before = max(
        (n for rank, n in counts.items() if skip is Remedy.SKIP_EVERYWHERE or rank in verdict.ranks), default=0
    )
    if verdict.cause is not None and before + 1 >= patience_for(verdict, facts, policy):
        return Remedy.STOP_OUT_OF_PATIENCE
    return skip


def _skip(verdict: Verdict, facts: Facts) -> Remedy:
    """A rank that raises cannot keep the others company, and FSDP spreads one rank's gradients to all."""
    return Remedy.SKIP_EVERYWHERE if verdict.failure.error or facts.is_sharded else Remedy.SKIP
