"""One run of a step's work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from amp_recipes.diagnosis.inspection import Inspection
from amp_recipes.diagnosis.outcome import Trial


class Abandon(BaseException):
    """Leaves a run of the work early. Not an ``Exception``, so that the user's code cannot catch it."""


@dataclass
class Attempt:
    """One run of the work, and what it has shown so far.

    Attributes:
        trial: How it differs from the real step; None if it may count.
        failed: On any rank.
        error: The exception that it raised on this rank.
        recoverable: Whether an exception could still be undone, and the other ranks be told of it.
        losses: One for each backward pass: the sum over the ranks, or in a trial this rank's own.
        gradient_norms: Unscaled, one for each backward pass: that of all ranks, or in a trial this rank's own.
        results: What a trial of an evaluation has returned and logged.
    """

    inspection: Inspection
    trial: Trial | None = None
    failed: bool = False
    error: BaseException | None = None
    recoverable: bool = True
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    results: Sequence[Tensor] = ()
