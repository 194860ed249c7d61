"""How to replay a step, and what came of it. Both are plain data, so that ranks can exchange them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from amp_recipes.incident import AuditReport
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.tracing.origin import Origin, OriginKind, Site
from amp_recipes.tracing.suspect import Comparison, Line, Suspect

Key = TypeVar("Key")


@dataclass(frozen=True)
class Trial:
    """One way to run a step from its snapshot.

    Attributes:
        pins: Modules to run in fp32, beside those that are pinned already.
        keeps_tf32: Whether they run with the user's setting of TF32, which is otherwise off.
        fields: Fields of the batch to spare the host's cast.
        scale: The loss scale; None for the current one.
        backward: Whether the gradients are judged too.
        only_backward: Whether they alone are.
        only_loss: Whether the run ends at its first loss.
        eager: Whether compiled code runs as plain Python. It always does under the tracer.
        clean_batch: Whether the batch's non-finite values are replaced by ordinary ones.
        samples_loops: Whether the tracer follows only some rounds of a long loop.
        sample: Whether to measure the gradients and the results.
        reference: Whether the tracer measures rounding errors; ``comparison`` says how.
    """

    pins: Mapping[str, Scope] = field(default_factory=dict)
    scale: float | None = None
    backward: bool = False
    only_backward: bool = False
    only_loss: bool = False
    trace: bool = False
    eager: bool = False
    clean_batch: bool = False
    samples_loops: bool = False
    sample: bool = False
    fields: tuple[str, ...] = ()
    reference: bool = False
    comparison: Comparison = field(default_factory=Comparison)
    keeps_tf32: bool = False


@dataclass(frozen=True)
class FirstSeen:
    """Where an earlier attempt first held a non-finite value that this one does not have."""

    site: Site
    value: str
    extent: str = ""
    position: int = 0  # in the forward pass
    others: tuple[str, ...] = ()  # modules in which a fault would have left the same traces


@dataclass(frozen=True)
class Outcome:
    """What one attempt showed.

    Attributes:
        error: The exception that the step raised, as text.
        error_beside_nan: Whether a frame of its traceback held a non-finite tensor.
        bad_result: The worst value in the loss or the outputs, if any is not finite.
        corrupt: The buffers and metric states that became non-finite.
        bad_outputs: The modules that returned a non-finite value, in call order.
        bad_gradients: The modules with a non-finite gradient, in the model's order.
        bad_fields: The non-finite fields of the batch, with the samples in which they are.
        origin: Under the tracer, the origin to blame for the failure.
        decided: Whether a value of that origin went into an op such as ``argmax``.
        overflows: Under the tracer, the forward ops that overflowed, whether or not it showed.
        audited: Whether the attempt was due for an audit, on any rank.
        suspects: In an audit, the results that are far from fp32's; ``errors`` has every line's largest error.
        peaks: Under the tracer, each module's largest value, in call order.
        ranges: Under the tracer, how near each module came to the limits of its dtype.
        half_modules: Under the tracer, the modules that computed in half precision.
        rerun_in_fp32: Those of them that the backward pass runs again in fp32.
        gradient_sample: Some of the unscaled gradient values.
        results: Some values of what the step returned, logged or stored, by rank and name.
        faintest_gradient: The largest unscaled gradient value of the weight matrix for which that is smallest.
        failed_ranks: After :func:`agree`, every rank whose attempt failed, beginning with ``rank``.
    """

    rank: int = 0
    error: str | None = None
    out_of_memory: bool = False
    error_beside_nan: bool = False
    error_in_backward: bool = False
    bad_result: str | None = None
    corrupt: tuple[str, ...] = ()
    bad_outputs: tuple[str, ...] = ()
    bad_gradients: tuple[str, ...] = ()
    bad_fields: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    origin: Origin | None = None
    decided: bool = False
    overflows: tuple[Origin, ...] = ()
    audited: bool = False
    suspects: tuple[Suspect, ...] = ()
    errors: Mapping[Line, float] = field(default_factory=dict)
    first_seen: FirstSeen | None = None
    peaks: Mapping[str, float] = field(default_factory=dict)
    ranges: AuditReport | None = None
    half_modules: frozenset[str] = frozenset()
    rerun_in_fp32: frozenset[str] = frozenset()
    loss: float = 0.0
    gradient_sample: Tensor | None = None
    results: Mapping[tuple[int, str], Tensor] = field(default_factory=dict)
    faintest_gradient: float = float("inf")
    failed_ranks: tuple[int, ...] = ()

    @property
    def forward_ok(self) -> bool:
        return not (self.error or self.bad_result or self.corrupt or self.bad_outputs)

    @property
    def blames_data(self) -> bool:
        return self.origin is not None and self.origin.kind is OriginKind.DATA

    @property
    def ok(self) -> bool:
        return self.forward_ok and not self.bad_gradients


def agree(outcomes: Sequence[Outcome]) -> Outcome:
    """Return the outcome of the rank whose trouble comes first, with every rank's measurements."""

    def urgency(outcome: Outcome) -> tuple[object, ...]:
        received = outcome.origin is None or outcome.origin.kind is OriginKind.RECEIVED
        # DDP spreads bad gradients to every rank, so a value seen in a forward pass, which has an extent, comes first.
        seen = outcome.first_seen
        seen_at = (not seen.extent, seen.position) if seen else (True, float("inf"))
        unremarkable = not outcome.overflows, not outcome.suspects
        return not outcome.error, outcome.forward_ok, outcome.ok, received, *unremarkable, seen_at

    samples = [outcome.gradient_sample for outcome in outcomes if outcome.gradient_sample is not None]
    return replace(
        min(outcomes, key=urgency),
        out_of_memory=any(outcome.out_of_memory for outcome in outcomes),
        audited=any(outcome.audited for outcome in outcomes),
        peaks=_largest(outcome.peaks for outcome in outcomes),
        errors=_largest(outcome.errors for outcome in outcomes),
        results={key: values for outcome in outcomes for key, values in outcome.results.items()},
        half_modules=frozenset().union(*(outcome.half_modules for outcome in outcomes)),
        loss=sum(outcome.loss for outcome in outcomes),
        gradient_sample=torch.cat(samples) if samples else None,
        faintest_gradient=min(outcome.faintest_gradient for outcome in outcomes),
        failed_ranks=tuple(outcome.rank for outcome in sorted(outcomes, key=urgency) if not outcome.ok),
    )


def _largest(measures: Iterable[Mapping[Key, float]]) -> dict[Key, float]:
    largest: dict[Key, float] = {}
    for measure in measures:
        largest.update({key: max(value, largest.get(key, 0.0)) for key, value in measure.items()})
    return largest
