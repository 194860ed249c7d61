"""What the guard tells the outside world, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from amp_recipes import _stored

Phase = Literal["forward", "backward", "update"]
CALL = "call"  # the stage of a model's call that belongs to no loop


class Position(NamedTuple):
    """Where a host is in its data."""

    epoch: int | None = None
    batch_index: int | None = None


class _StoredEnum(StrEnum):
    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _stored.call_of(type(self), self.value)


class Cause(_StoredEnum):
    """Why a step failed."""

    PRECISION = "precision"
    KERNEL = "kernel"
    TRANSIENT = "transient"
    DATA = "data"
    OUTLIER = "outlier"
    MATH = "math"
    STATE = "state"
    OPTIMIZER = "optimizer"
    ROUNDING = "rounding"
    DIVERGENCE = "divergence"
    UNKNOWN = "unknown"  # replays are off or impossible, or the diagnosis itself failed


class Action(_StoredEnum):
    """What the guard did about it."""

    PINNED = "pinned"
    RETRIED = "retried"
    SKIPPED = "skipped"
    REPORTED = "reported"
    STOPPED = "stopped"
    ROLLED_BACK = "rolled_back"


@dataclass(frozen=True)
class Incident(_stored.Stored):
    """One failed step: where it failed, why, and what was done.

    Attributes:
        step: The Trainer's ``global_step``, or a plain loop's count of updates, when the batch began.
        stage: ``"train"``, ``"sanity_check"``, ``"validate"``, ``"test"``, ``"predict"``, ``"diagnose"``, or
            ``"call"`` for one call of a model, as in ``cure``.
        phase: The part of the step that failed.
        cause: Why it failed.
        module: The innermost module whose own code made the first harmful value. ``""`` is the model's
            own code, and None means that it could not be located.
        op: The torch operator that made that value.
        source: Its ``file:line``.
        action: What was done.
        message: All of this, for a person.
        rank: The process on which it happened.
        epoch: None where the host counts none, and in a log of format 1.
        batch_index: Within the epoch or the evaluation. A plain loop counts its training batches from the start.
        pins: The modules that cure it by running in fp32, as ``keep_in_fp32`` takes them.
        time: When, in ISO 8601 and UTC. This field and those below are empty before format 3, and ``==`` ignores them.
        run: The id of the run, as in the name of its ``run-<id>.json``.
        advice: The part of the message that says what to change.
        figures: What the diagnosis measured, such as ``peak`` and ``limit`` for an overflow.
    """

    step: int
    stage: str
    phase: Phase
    cause: Cause
    module: str | None
    op: str | None
    source: str | None
    action: Action
    message: str
    rank: int = 0
    epoch: int | None = None
    batch_index: int | None = None
    pins: Mapping[str, str] = field(default_factory=dict, hash=False)
    time: str | None = field(default=None, compare=False)
    run: str | None = field(default=None, compare=False)
    advice: str = field(default="", compare=False)
    figures: Mapping[str, float] = field(default_factory=dict, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as built-in types, fit for JSON and for ``torch.load(weights_only=True)``."""
        return {**asdict(self), "cause": self.cause.value, "action": self.action.value}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Incident:
        return cls(**{**fields, "cause": Cause(fields["cause"]), "action": Action(fields["action"])})


class NumericsError(RuntimeError):
    """The run cannot go on; ``incident`` says why."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident)
        self.incident = incident

    def __str__(self) -> str:
        return self.incident.message

    def __reduce__(self) -> tuple[Any, ...]:
        return *_stored.call_of(type(self), *self.args), vars(self)


class UsageError(RuntimeError):
    """A loop uses its guard in a way that would leave it unprotected."""


@dataclass(frozen=True)
class Status(_stored.Stored):
    """The guard's totals since the run began, resumes included."""

    loss_scale: float | None = None  # None where the precision needs no scale
    skipped_batches: int = 0
    retried_steps: int = 0  # batches that ran again: after a pin, a transient fault or a lower scale
    causes: Mapping[Cause, int] = field(default_factory=dict)  # incidents by cause
    fp32_modules: Mapping[str, str] = field(default_factory=dict)  # path -> scope
    fp32_share: float = 0.0  # of the weights, from 0 to 1
    loss_is_high: bool = False
    rollbacks: int = 0
    fp32_fields: tuple[str, ...] = ()  # of the batch, which the host's cast leaves alone
    batches: int = 0  # training batches so far on each rank, skipped ones included

    @property
    def nonfinite_events(self) -> int:
        return sum(self.causes.values())


@dataclass(frozen=True)
class AuditReport:
    """How close one traced step came to the limits of its half-precision dtype."""

    headroom: Mapping[str, float]  # path -> the dtype's largest number / the module's largest value, in call order
    grad_underflow: float | None = None  # share of the gradient values rounded to zero; None without a backward pass
    footroom: Mapping[str, float] = field(default_factory=dict)  # path -> its faintest peak / the smallest normal
    modules: tuple[str, ...] = ()  # all that computed in half precision, in call order
    dtypes: tuple[str, ...] = ()  # "fp16", "bf16" or both
