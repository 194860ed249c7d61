"""Why a step failed, and what follows from that."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from amp_recipes.numerics.diagnosis.outcome import Outcome
from amp_recipes.numerics.incident import Action, Cause, Phase
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.numerics.tracing.origin import Origin


@dataclass(frozen=True)
class Verdict:
    """The result of a diagnosis.

    Attributes:
        failure: The attempt that failed.
        cause: None if there is no incident: the loss scale was too high, the values are meant, an exception has
            nothing to do with precision, or the failure came from a rank that has had its incident.
        origin: The first harmful value, as far as it could be located.
        ranks: The ranks whose batch this is about.
        pins: Modules that cure the step by running in fp32.
        scale: A lower loss scale at which the gradients are finite.
        harmless: Buffers and modules that hold non-finite values by design.
        remark: A sentence for the message.
        memory_was_short: Whether the diagnosis was given up for lack of memory.
        diverged: Whether pins were refused because the loss keeps growing.
        out_of_patience: Whether this is one skipped batch too many.
    """

    failure: Outcome
    cause: Cause | None = None
    origin: Origin | None = None
    ranks: tuple[int, ...] = ()
    pins: Mapping[str, Scope] = field(default_factory=dict)
    scale: float | None = None
    harmless: tuple[str, ...] = ()
    remark: str = ""
    memory_was_short: bool = False
    diverged: bool = False
    out_of_patience: bool = False

    @property
    def phase(self) -> Phase:
        if self.cause is Cause.OPTIMIZER:
            return "update"
        failure = self.failure
        return "backward" if failure.error_in_backward or (failure.forward_ok and not failure.ok) else "forward"


class Remedy(Enum):
    CARRY_ON = auto()
    LOWER_SCALE = auto()
    RETRY = auto()
    PIN = auto()
    TOLERATE = auto()  # the result stays as it is, and the step lands
    SKIP = auto()
    STOP = auto()
    RAISE = auto()  # the step's own exception

    @property
    def action(self) -> Action:
        actions = {"RETRY": Action.RETRIED, "PIN": Action.PINNED, "SKIP": Action.SKIPPED, "STOP": Action.STOPPED}
        return actions.get(self.name, Action.REPORTED)


@dataclass(frozen=True)
class Policy:
    """What the user allows."""

    patience: int = 10
    stop_on_incident: bool = False
    replay: bool = True
    may_pin: bool = False
    max_fp32_share: float = 1.0


def decide(verdict: Verdict, policy: Policy, *, training: bool, share: float, lands: Callable[[], bool]) -> Remedy:
    """Choose the remedy.

    Args:
        share: The share of the weights in fp32 if the verdict's pins were added.
        lands: Whether the gradients and buffers are finite in spite of the result. Asking may cost a replay.
    """
    failure = verdict.failure
    if verdict.cause is None:
        if verdict.scale is not None:
            return Remedy.LOWER_SCALE
        if failure.error:
            return Remedy.RAISE
        if not verdict.ranks:
            return Remedy.CARRY_ON
    elif policy.stop_on_incident or (training and verdict.cause in (Cause.STATE, Cause.OPTIMIZER)):
        return Remedy.STOP
    elif verdict.pins and policy.may_pin and share <= policy.max_fp32_share:
        return Remedy.PIN
    elif verdict.cause is Cause.TRANSIENT:
        return Remedy.RETRY
    elif verdict.scale is not None:
        return Remedy.LOWER_SCALE
    if not training:
        return Remedy.STOP if failure.error else Remedy.TOLERATE
    return Remedy.TOLERATE if failure.ok or (policy.replay and lands()) else Remedy.SKIP
