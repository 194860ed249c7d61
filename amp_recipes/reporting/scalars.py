"""The ``amp/`` scalars, for any logger."""

import math
from collections.abc import Iterable, Mapping

from amp_recipes.incident import AuditReport, Cause, Status

Row = tuple[int, dict[str, float]]  # a step and its scalars

_WRITTEN_AT_ZERO = ("amp/nonfinite_events", "amp/loss_scale_log2")


class Scalars:
    """Turns the guard's totals into rows that draw true curves from few points.

    Each scalar costs a TensorBoard logger about as much as a small layer, so a count that is still zero is
    written only at the ends of the run and just before it rises.
    """

    def __init__(self) -> None:
        self._step = 0
        self._changed_at = 0
        self._values: dict[str, float] = {}
        self._left_out: dict[str, float] = {}  # of the latest row

    def rows(self, step: int, status: Status) -> list[Row]:
        values = _status_scalars(status)
        rows: list[Row] = []
        if values == self._values:
            if step == self._step:
                return rows
            row = counters(status)
        else:
            row = values
            # Charts join points with straight lines, which would spread a jump over all the steps before it.
            # A row from earlier in this step does not prevent that, as TensorBoard keeps one point a step.
            before = self._left_out if self._step == step - 1 else self._values
            if before and self._changed_at < step:
                rows.append((step - 1, before))
            self._changed_at = step
        rows.append((step, row))
        self._step = step
        self._values = values
        self._left_out = {name: value for name, value in values.items() if name not in row}
        return rows

    def last_rows(self) -> list[Row]:
        """Return the rows that bring every curve up to the latest step."""
        left_out = self._left_out
        self._left_out = {}
        return [(self._step, left_out)] if left_out else []


def audit_scalars(report: AuditReport) -> dict[str, float]:
    scalars: dict[str, float] = {}
    if finite := [room for room in report.headroom.values() if math.isfinite(room)]:
        scalars |= _with_log2("amp/min_headroom", min(finite))
    if report.grad_underflow is not None:
        scalars["amp/grad_underflow"] = report.grad_underflow
    return scalars


def gauge_scalars(readings: Mapping[str, float]) -> dict[str, float]:
    """Return each reading with its logarithm, since they span many powers of ten in a run that diverges."""
    logarithms = {f"amp/{name}_log10": math.log10(value) for name, value in readings.items() if value > 0}
    return {f"amp/{name}": value for name, value in readings.items()} | logarithms


def counters(status: Status) -> dict[str, float]:
    """The totals as one short row: counts that are still zero are left out."""
    return {name: value for name, value in _status_scalars(status).items() if value or name in _WRITTEN_AT_ZERO}


def is_own_row(names: Iterable[str]) -> bool:
    """Whether a row that a logger holds, with its step and perhaps a prefix added, came from here."""
    return all(name == "step" or name.startswith("amp/") or "-amp/" in name for name in names)


def _status_scalars(status: Status) -> dict[str, float]:
    scalars: dict[str, float] = {
        "amp/nonfinite_events": status.nonfinite_events,
        "amp/skipped_batches": status.skipped_batches,
        "amp/retried_steps": status.retried_steps,
        "amp/fp32_share": status.fp32_share,
        "amp/loss_is_high": int(status.loss_is_high),
        "amp/rollbacks": status.rollbacks,
        **{f"amp/cause/{cause}": status.causes.get(cause, 0) for cause in Cause},
    }
    if status.loss_scale is not None:
        scalars |= _with_log2("amp/loss_scale", status.loss_scale)
    return scalars


def _with_log2(name: str, value: float) -> dict[str, float]:
    # A TensorBoard layout cannot ask for a log axis.
    return {name: value, f"{name}_log2": math.log2(value)} if value > 0 else {name: value}
