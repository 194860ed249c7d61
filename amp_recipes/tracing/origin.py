"""Where a non-finite value came from."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto


@dataclass(frozen=True)
class Site:
    """An op in the model's code.

    For torch's own backward ops it is the forward op that they differentiate. ``in_backward`` marks the others, whose
    code the model brings: a custom ``backward``, or a forward pass that runs again.
    """

    module: str | None = None
    op: str | None = None
    source: str | None = None
    in_backward: bool = field(default=False, compare=False)

    @property
    def line(self) -> tuple[str, str | None]:
        return self.module or "", self.source


class OriginKind(Enum):
    COMPUTED = auto()  # by an op, from sound inputs
    LITERAL = auto()  # written on purpose, as a mask is
    DATA = auto()  # came with the batch
    STATE = auto()  # lay in a weight or a buffer
    UNSEEN = auto()  # by code that no dispatch mode sees, such as a Triton kernel
    RECEIVED = auto()  # came from another rank
    RAISED = auto()  # no value: the op or the module's code raised an exception


_MADE_BY_CODE = (OriginKind.COMPUTED, OriginKind.LITERAL, OriginKind.UNSEEN)


@dataclass(frozen=True)
class Origin:
    """Where and how a non-finite value arose.

    Attributes:
        order: Its place among the origins of one attempt.
        value: ``"NaN"``, ``"inf"`` or ``"-inf"``.
        name: The field of the batch, or the weight or buffer, that held it.
        backward: Whether it arose in a backward pass.
        true_peak: The largest magnitude of the op's result when computed in a wider dtype from the same inputs.
        miscomputed: That result fits ``dtype``, so the kernel is at fault.
        switch: The setting under which a sound kernel overflows on its way to a result that fits.
        inputs: The shapes and dtypes of the op's inputs.
        ignores_all_labels: Whether it is the mean of a loss over no label at all.
        is_mask: Whether a cast made it of fp32's lowest number, in rows that each keep a finite value.
        spread: Of a sample of the true result, each power of two with the number of values that have that magnitude.
    """

    kind: OriginKind
    site: Site
    order: int = 0
    value: str = "NaN"
    dtype: str = ""
    name: str | None = None
    backward: bool = False
    true_peak: float | None = None
    miscomputed: bool = False
    inputs: tuple[str, ...] = ()
    device: str = "cpu"
    switch: str | None = None
    ignores_all_labels: bool = False
    is_mask: bool = False
    spread: tuple[tuple[int, int], ...] = field(default=(), compare=False)

    @property
    def in_half(self) -> bool:
        return self.dtype in ("fp16", "bf16")

    @property
    def true_result_is_finite(self) -> bool:
        return self.true_peak is not None and math.isfinite(self.true_peak)

    @property
    def overflowed(self) -> bool:
        """Whether the value was merely too large. Where the true result is not known, inf counts as that."""
        return self.value != "NaN" if self.true_peak is None else self.true_result_is_finite

    @property
    def by_design(self) -> bool:
        """Whether models hold such values by design."""
        if self.kind is OriginKind.LITERAL:
            return self.value != "NaN"
        return self.kind in (OriginKind.DATA, OriginKind.STATE, OriginKind.UNSEEN) and self.value == "-inf"

    @property
    def pinnable(self) -> bool:
        """Whether fp32 in its module is worth a try."""
        made_here = self.in_half and self.kind in _MADE_BY_CODE and not self.by_design
        # A kernel for half-precision inputs may have fp32 results, as a norm's backward pass does.
        half_kernel = self.miscomputed and any(shape.startswith(("fp16", "bf16")) for shape in self.inputs)
        return made_here or half_kernel or self.kind is OriginKind.RAISED


def blame(origins: Iterable[Origin]) -> Origin | None:
    """Return the origin to name, of those that reached a result."""

    def priority(origin: Origin) -> tuple[int, int]:
        # A batch may hold NaN by design, so an overflow beside it is the likelier culprit.
        reasons = (
            origin.kind is OriginKind.STATE and not origin.by_design,
            origin.pinnable and origin.kind is not OriginKind.UNSEEN,
            origin.kind is OriginKind.DATA and not origin.by_design,
            # An unseen kernel may only have passed on what another origin gave it.
            origin.kind not in (OriginKind.RECEIVED, OriginKind.UNSEEN) and not origin.by_design,
            origin.kind is not OriginKind.RECEIVED and not origin.by_design,
            origin.kind is not OriginKind.RECEIVED,
            True,
        )
        return reasons.index(True), origin.order

    return min(origins, key=priority, default=None)
