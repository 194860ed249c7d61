"""Incidents that belong to no step, so that nothing can be run again: they are reported."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from amp_recipes.engine.remedies import Remedies
from amp_recipes.incident import Action, Cause
from amp_recipes.numerics import finite
from amp_recipes.reporting.messages.phrases import message_of
from amp_recipes.run.setup import Setup


class Findings:
    def __init__(self, setup: Setup, remedies: Remedies) -> None:
        self._record = setup.record
        self._ranks = setup.parallel.ranks
        self._remedies = remedies
        self._names: set[str] = set()
        self._incidents = 0

    def check_logged(self, stage: str, values: Mapping[str, Any]) -> None:
        """Report each non-finite value of any rank once, unless an incident since the last call may explain it."""
        recent = self._record.incidents[self._incidents :]
        passed_on = (each for each in recent if each.action in (Action.REPORTED, Action.SKIPPED))
        explained = any(each.cause not in (Cause.ROUNDING, Cause.DIVERGENCE) for each in passed_on)
        own = {name: kind for name, value in values.items() if (kind := _non_finite(value))}
        for name, text in {name: kind for found in self._ranks.gather(own) for name, kind in found.items()}.items():
            if name in self._names:
                continue
            self._names.add(name)
            if explained:
                continue
            message = message_of(
                f"the logged value {name!r} is {text}",
                "Every step was finite, so it was made outside them, as at the end of an epoch, which the guard "
                "cannot run again. The value was passed on unchanged.",
                "If it sums half-precision values, call .float() on them first. If it divides, check for a zero.",
            )
            self._remedies.report(Cause.UNKNOWN, message, stage=stage, phase="forward")
        self._incidents = len(self._record.incidents)


def _non_finite(value: Any) -> str | None:
    if isinstance(value, Tensor):
        kinds = finite.non_finite_kinds(value)
    else:
        kinds = frozenset({str(float(value)).replace("nan", "NaN")} if isinstance(value, Real) else ())
    return finite.worst(kinds) if kinds & {"NaN", "inf", "-inf"} else None
