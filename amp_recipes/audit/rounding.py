"""Judge the suspects of an audit: does a small part in fp32 remove the error, and does the step's result change?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from amp_recipes.audit.effect import Effect, measurable
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.pin_search import PinSearch, own_pins
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.diagnosis.verdict import Rounding, Verdict
from amp_recipes.incident import Cause
from amp_recipes.numerics.finite import dtype_name
from amp_recipes.precision.loss_scale import LossScale
from amp_recipes.tracing.origin import Origin, OriginKind, Site
from amp_recipes.tracing.suspect import Line, Suspect, error_limit

_GRADIENT_TOLERANCE = 0.05
_CURED = 0.25  # of the error, at most, is left by a cure
_MOST_UPSTREAM = 0.5  # of the weights; an error that takes more is the noise of the whole model
_MOST_LINES = 6  # that one audit looks into
_MOST_FOLLOWED = 4


@dataclass(frozen=True)
class _Cure:
    modules: tuple[str, ...]
    fields: tuple[str, ...] = ()

    def trial(self, *, trace: bool = False) -> Trial:
        return Trial(own_pins(self.modules), fields=self.fields, trace=trace, reference=trace)


def judge_rounding(step: Replayable, seen: Outcome, scale: LossScale | None) -> Verdict:
    """The verdict on the first suspect that is confirmed. Those of one line, as in repeated blocks, share a fate."""
    alike: dict[tuple[str | None, str | None], list[Suspect]] = {}
    for suspect in seen.suspects:
        alike.setdefault((suspect.site.source, suspect.site.op), []).append(suspect)
    for group in list(alike.values())[:_MOST_LINES]:
        if (verdict := _Inquiry(step, seen, group, scale).verdict()) is not None:
            return verdict
    return Verdict(seen)


class _Inquiry:
    def __init__(self, step: Replayable, seen: Outcome, group: Sequence[Suspect], scale: LossScale | None) -> None:
        self._step = step
        self._seen = seen
        self._group = group
        self._scale = scale
        self._worst = max(group, key=lambda suspect: suspect.error)
        self._traced: dict[_Cure, Outcome] = {}

    def verdict(self) -> Verdict | None:
        cures = self._cures()
        error = self._worst.error
        limit = error_limit(self._worst.sources.dtype)
        best = next((cure for cure in cures if self._left(cure) <= min(_CURED * error, limit)), cures[-1])
        if self._left(best) <= _CURED * error:
            return self._curable(self._followed(self._pruned(best)))
        return self._unreachable(cures[-1])

    def _cures(self) -> list[_Cure]:
        """The module's own code; then the batch's fields too; then ever more of the modules that feed it."""
        own = tuple(dict.fromkeys(suspect.line[0] for suspect in self._group))
        cures = [_Cure(own)]
        if upstream := [suspect.sources for suspect in self._group if suspect.handed_on]:
            cures.append(_Cure(own, tuple(dict.fromkeys(name for each in upstream for name in each.fields))))
            allowed = self._step.pins.share(own_pins(own)) + _MOST_UPSTREAM
            for depth in range(1, max(len(each.sites) for each in upstream) + 1):
                paths = tuple(dict.fromkeys([*own, *(path for each in upstream for path in each.modules[:depth])]))
                if self._step.pins.share(own_pins(paths)) <= allowed:
                    cures.append(replace(cures[-1], modules=paths))
        return list(dict.fromkeys(cures))

    def _trace(self, cure: _Cure) -> Outcome:
        if cure not in self._traced:
            self._traced[cure] = replay(self._step, cure.trial(trace=True))
        return self._traced[cure]

    def _left(self, cure: _Cure) -> float:
        """The error with ``cure``."""
        outcome = self._trace(cure)
        return max(outcome.errors.get(suspect.line, 0.0) for suspect in self._group) if outcome.ok else 1.0

    def _pruned(self, cure: _Cure) -> _Cure:
        enough = min(max(2 * self._left(cure), error_limit(self._worst.sources.dtype) / 2), _CURED * self._worst.error)
        for name in cure.fields:
            if self._left(fewer := replace(cure, fields=tuple(f for f in cure.fields if f != name))) <= enough:
                cure = fewer
        if cure.fields and self._left(_Cure((), cure.fields)) <= enough:
            return _Cure((), cure.fields)
        # Pins on lines that round are needed, so a deep model's blocks are not tried one by one.
        needed = [suspect.line[0] for suspect in self._group if suspect.line[0] in suspect.sources.modules]
        kept = PinSearch(self._step, Trial()).prune(
            cure.modules, lambda paths: self._left(replace(cure, modules=tuple(paths))) <= enough, needed
        )
        return replace(cure, modules=tuple(path for path in cure.modules if path in kept))

    def _followed(self, cure: _Cure) -> _Cure:
        """Values that a pin has saved may be lost in the next module, as those are that underflow."""
        known: set[Line] = {suspect.line for suspect in self._seen.suspects}
        for _ in range(_MOST_FOLLOWED):
            new = [suspect for suspect in self._trace(cure).suspects if suspect.line not in known]
            known.update(suspect.line for suspect in new)
            further = replace(cure, modules=tuple(dict.fromkeys([*cure.modules, *(s.line[0] for s in new)])))
            if further == cure or not (traced := self._trace(further)).ok:
                break
            if all(traced.errors.get(suspect.line, 0.0) > _CURED * suspect.error for suspect in new):
                break
            cure = further
        return cure

    def _curable(self, cure: _Cure) -> Verdict | None:
        trial, sound = measurable(self._step, cure.trial(), self._scale)
        effect = Effect(replay(self._step, replace(trial, pins={}, fields=())), sound)
        if not (sound.ok and effect.matters(_GRADIENT_TOLERANCE)):
            return None
        pins = PinSearch(self._step, trial).simplest(cure.modules)
        return replace(self._confirmed(cure, self._left(cure), effect), pins=pins, fields=cure.fields)

    def _unreachable(self, cure: _Cure) -> Verdict | None:
        """The rounding may be in code that picks its own dtype. Then it alone puts the result beyond the limit."""
        remaining = [suspect for suspect in self._trace(cure).suspects if suspect.line == self._worst.line]
        if not remaining or not (modules := tuple(p for p in remaining[0].sources.modules if p in cure.modules)):
            return None
        pinned = cure.trial()
        trial, sound = measurable(self._step, replace(pinned, trace=True, reference=True, mending=modules), self._scale)
        if not sound.ok or sound.errors.get(self._worst.line, 0.0) < _CURED * self._worst.error:
            return None
        effect = Effect(replay(self._step, replace(trial, trace=False, mending=())), sound)
        self._worst = replace(self._worst, sources=remaining[0].sources)
        return self._confirmed(_Cure(modules), None, effect) if effect.matters(_GRADIENT_TOLERANCE) else None

    def _confirmed(self, cure: _Cure, left: float | None, effect: Effect) -> Verdict:
        worst = self._worst
        lost_at = next((site for site in worst.sources.sites if site.module in cure.modules), None)
        site = Site(worst.site.module, "_to_copy", worst.site.source) if cure.fields else lost_at or worst.site
        origin = Origin(OriginKind.COMPUTED, site, dtype=dtype_name(worst.sources.dtype))
        rounding = Rounding(worst, left, str(effect), tuple(suspect.line for suspect in self._group))
        return Verdict(self._seen, Cause.ROUNDING, origin, (self._seen.rank,), rounding=rounding)
