"""When a healthy step is traced, to find the overflows that a later op hides."""

from __future__ import annotations

from collections.abc import Mapping

from amp_recipes.guard.options import Options
from amp_recipes.guard.record import Record
from amp_recipes.numerics.incident import AuditReport
from amp_recipes.numerics.module_tree import ModuleTree, Scope
from amp_recipes.numerics.tracing.tracer import Tracer

DEFAULT_AUDIT_EVERY = 1000


class Audit:
    """The countdown is in the record: a resumed run must audit the same batches, since an audit may pin."""

    def __init__(self, options: Options, record: Record, tree: ModuleTree, *, uses_fp16: bool) -> None:
        by_default = DEFAULT_AUDIT_EVERY * (uses_fp16 and not tree.compiled)
        self._every = options.audits * (by_default if options.audit_every is None else options.audit_every)
        self._record, self._tree, self._always_by_replay = record, tree, options.only_explains
        self._measured: tuple[AuditReport, Mapping[str, Scope]] | None = None

    @property
    def due(self) -> bool:
        return self._every > 0 and self._record.until_audit <= 0

    @property
    def by_replay(self) -> bool:
        """Whether the attempt that counts stays untraced. Compiled code gives other numbers under the tracer."""
        return self._always_by_replay or bool(self._tree.compiled)

    def end(self, tracer: Tracer | None, pins: Mapping[str, Scope]) -> None:
        """This batch has had its audit, under ``tracer`` if one ran to the end."""
        self._record.audit_in(self._every)
        self._measured = None if tracer is None else (tracer.meter.report(), pins)

    def end_batch(self, pins: Mapping[str, Scope]) -> AuditReport | None:
        """Count a training batch, and return what its audit measured, unless a new pin has outdated that."""
        if self._every > 0:
            self._record.audit_in(min(self._record.until_audit, self._every) - 1)
        measured, self._measured = self._measured, None
        return measured[0] if measured is not None and measured[1] == pins else None
