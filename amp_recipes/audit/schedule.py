"""When and how a healthy step is traced, to find what goes wrong while every result stays finite."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from amp_recipes.audit.float8 import float8_layers
from amp_recipes.audit.reference import Fp32Reference
from amp_recipes.audit.store import Original
from amp_recipes.diagnosis.inspection import Inspection
from amp_recipes.diagnosis.outcome import Trial
from amp_recipes.incident import AuditReport
from amp_recipes.numerics.autograd_graph import nodes_behind
from amp_recipes.numerics.module_tree import ModuleTree, Scope
from amp_recipes.numerics.nested import tensors_in
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.tracing.meter import Meter
from amp_recipes.tracing.suspect import Line
from amp_recipes.tracing.tracer import Tracer

_SHORTEST_GAP = 8
_LONGEST_GAP = 4096  # batches
_LONG = 10  # seconds
_WITH_OTHER_FORMULA = ("ProdBackward", "CumprodBackward", "LinalgDetBackward", "LinalgSlogdetBackward")


@dataclass
class _Latest:
    """The latest audit of one kind of work.

    Attributes:
        length: The longest dimension of any batch that was audited, the first aside.
        trained: The training batches before it.
        batches: Those of this kind since.
    """

    length: int
    trained: int
    batches: int = 0


class Countdown(Protocol):
    """The run keeps it: a resumed run must audit the same training batches, since an audit may pin."""

    batches: int
    until_audit: int


class Audits:
    """Errors grow with training and with the length of a sequence, so both bring the next audit.

    Args:
        dtypes: The half-precision dtypes in which the model computes.
        originals: Returns what was rounded before the step, given its batch.
        every: The batches between two audits: 0 for no audits, and None for ever longer gaps.

    Attributes:
        called_for: Whether the next training batch is audited out of turn.
        reported: The lines whose rounding has had its incident, and no cure.
    """

    def __init__(
        self,
        tree: ModuleTree,
        countdown: Countdown,
        *,
        dtypes: Collection[torch.dtype],
        originals: Callable[[Iterable[Tensor]], list[Original]],
        every: int | None,
        may_replay: bool,
        always_by_replay: bool,
    ) -> None:
        self._tree = tree
        self._countdown = countdown
        self._originals = originals
        self._every = every
        self._may_replay = may_replay
        self._always_by_replay = always_by_replay
        # float8 pays only when it is compiled, and most of its faults leave every value finite.
        by_default = (bool(dtypes) and not tree.compiled) or bool(float8_layers(tree))
        self.enabled = by_default if every is None else every > 0
        self._latest: dict[Hashable, _Latest] = {}
        self._measured: tuple[AuditReport, Mapping[str, Scope]] | None = None
        self._has_taken_long = False
        self.called_for = False
        self.reported: set[Line] = set()

    @property
    def by_replay(self) -> bool:
        """Whether the attempt that counts stays untraced. Compiled code gives other numbers under the tracer."""
        return self._always_by_replay or bool(self._tree.compiled)

    def begin(self, kind: Hashable, inputs: Any, *, training: bool) -> bool:
        """Count a batch, and return whether it is to be audited."""
        if not self.enabled:
            return False
        trained = self._countdown.batches
        latest = self._latest.get(kind)
        length = _length_of(inputs) if self._every is None else 1
        if training:
            due = self._countdown.until_audit <= 0 or self.called_for
            self.called_for = False
        elif latest is None:
            due = True
        else:
            latest.batches += 1
            due = trained - latest.trained >= self._gap(latest.trained) or latest.batches >= self._gap(_LONGEST_GAP)
        due |= latest is not None and length >= 2 * latest.length
        if due or latest is None:
            self._latest[kind] = _Latest(max(length, latest.length if latest else 1), trained)
        return due

    def tracer(self, how: Trial, fields: Mapping[str, Tensor]) -> Tracer:
        reference = Fp32Reference(self._originals(fields.values()), how.comparison) if how.reference else None
        return Tracer(self._tree, fields, Meter(underflow=how.sample), reference, samples_loops=how.samples_loops)

    def sparing_backward(self, tracer: Tracer | None) -> AbstractContextManager[None]:
        """Keep the tracer from changing a gradient: under it, torch has other formulas for a few."""
        if tracer is None:
            return nullcontext()
        return private_autograd.intercepting_backward(partial(sparing_other_formulas, tracer))

    def needs_replays(self, inspection: Inspection) -> bool:
        """Whether an audited attempt has shown anything so far that must be looked into."""
        seen = inspection.outcome()
        suspected = any(suspect.line not in self.reported for suspect in seen.suspects)
        return self._may_replay and (self.by_replay or bool(seen.overflows) or suspected)

    def is_first_long_one(self, tracer: Tracer) -> bool:
        """Whether this audit is the first to take so long that the run may have seemed to hang."""
        is_first = tracer.seconds > _LONG and not self._has_taken_long
        self._has_taken_long |= is_first
        return is_first

    def end(self, tracer: Tracer | None, pins: Mapping[str, Scope]) -> None:
        """This training batch has had its audit, under ``tracer`` if one ran to the end."""
        if self._countdown.until_audit <= 0:  # a long batch is one rank's affair, and the countdown is everyone's
            self._countdown.until_audit = self._gap(self._countdown.batches)
        self._measured = None if tracer is None else (tracer.meter.report(), pins)

    def end_batch(self, pins: Mapping[str, Scope]) -> AuditReport | None:
        """After a training batch: what its audit measured, unless a new pin has outdated that."""
        if self.enabled:
            self._countdown.until_audit = min(self._countdown.until_audit, self._gap(_LONGEST_GAP)) - 1
        measured = self._measured
        self._measured = None
        return measured[0] if measured is not None and measured[1] == pins else None

    def _gap(self, trained: int) -> int:
        return self._every or min(max(3 * trained, _SHORTEST_GAP), _LONGEST_GAP)


def sparing_other_formulas(tracer: Tracer, call: private_autograd.BackwardCall) -> Any:
    """Run a backward pass without the tracer for the nodes whose formula it would change, or that it missed."""
    with ExitStack() as hooks:
        for node in nodes_behind(call.roots):
            if node.name().startswith(_WITH_OTHER_FORMULA) or (tracer.budget and tracer.budget.left_out(node)):
                hooks.enter_context(node.register_prehook(lambda _: tracer.leave_for_this_node()))
        return call.run()


def _length_of(batch: Any) -> int:
    return max((max(t.shape[1:], default=1) for t in tensors_in(batch) if not t.is_nested), default=1)
