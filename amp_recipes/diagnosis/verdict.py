"""Why a step failed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.incident import Cause, Phase
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.tracing.origin import Origin
from amp_recipes.tracing.suspect import Line, Suspect


@dataclass(frozen=True)
class Rounding:
    """A suspect that was confirmed.

    Attributes:
        left: Its error with the cure; None if there is none.
        effect: How the step's result changes, in words.
        lines: Its own, and those that share its fate.
    """

    suspect: Suspect
    left: float | None
    effect: str
    lines: tuple[Line, ...]


@dataclass(frozen=True)
class Outlier:
    """A batch whose gradient is far beyond the run's recent ones.

    Attributes:
        level: The norm that nine in ten of the recent gradients stay within.
        field: The name, the sample and the size of the value that stands out in the batch, if one does.
    """

    norm: float
    level: float
    field: tuple[str, int, float] | None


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
        fields: Fields of the batch that the cure spares the host's cast.
        scale: A lower loss scale at which the gradients are finite.
        harmless: Buffers and modules that hold non-finite values by design.
        remark: A sentence for the message.
        memory_was_short: Whether the diagnosis was given up for lack of memory.
        figures: For the incident, beside those that the other fields hold.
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
    fields: tuple[str, ...] = ()
    rounding: Rounding | None = None
    outlier: Outlier | None = None
    figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def phase(self) -> Phase:
        if self.cause is Cause.OPTIMIZER or (self.cause is Cause.DIVERGENCE and self.failure.ok):
            return "update"
        if self.rounding is not None and self.rounding.suspect.backward:
            return "backward"
        failure = self.failure
        return "backward" if failure.error_in_backward or (failure.forward_ok and not failure.ok) else "forward"
