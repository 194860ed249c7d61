"""Judge the suspects of an audit: does a small part in fp32 remove the error, and does the step's result change?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from amp_recipes.audit.effect import Effect, measurable
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.pin_search import PinSearch, own_pins
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.diagnosis.verdict import Rounding, Verdict
from amp_recipes.incident import Cause
from amp_recipes.numerics.finite import dtype_name
from amp_recipes.precision.loss_scale import LossScale
from amp_recipes.tracing.origin import Origin, OriginKind
from amp_recipes.tracing.suspect import Comparison, Line, Suspect, error_limit

_GRADIENT_TOLERANCE = 0.05
_BACKWARD_TOLERANCE = 0.1  # for a flaw in the gradients alone, which are noisier than the results
_CURED = 0.25  # of the error, at most, is left by a cure
_MOST_UPSTREAM = 0.5  # of the weights; an error that takes more is the noise of the whole model
_MOST_LINES = 6  # that one audit looks into
_MOST_FOLLOWED = 4


@dataclass(frozen=True)
class _Cure:
    modules: tuple[str, ...]
    fields: tuple[str, ...] = ()

    def trial(self, comparison: Comparison | None = None) -> Trial:
        """Return the trial of this cure, which is traced if there is a ``comparison``."""
        trial = Trial(own_pins(self.modules), fields=self.fields)
        if comparison is None:
            return trial
        trial = replace(trial, trace=True, reference=True, comparison=comparison)
        return replace(trial, backward=comparison.backward, samples_loops=not comparison.mending)


def judge_rounding(step: Replayable, seen: Outcome, scale: LossScale | None) -> Verdict:
    """Return the verdict on the first suspect that is confirmed. Those of one line in repeated blocks share a fate."""
    forward = [suspect for suspect in seen.suspects if not suspect.backward]
    # Once the loss has converged, torch's own formulas have little but noise to work on.
    backward = [each for each in seen.suspects if each.backward and (each.site.in_backward or not step.has_converged)]
    for group in _by_line(forward):
        if (verdict := _Inquiry(step, seen, group, scale).verdict()) is not None:
            return verdict
    # Most wrong gradients are too small to matter, which one comparison shows for all of them.
    if backward and _effect_on_gradients(step, backward, scale) is not None:
        for group in _by_line(backward):
            if (verdict := _Inquiry(step, seen, group, scale).verdict()) is not None:
                return verdict
    return Verdict(seen)


def _by_line(suspects: Sequence[Suspect]) -> list[list[Suspect]]:
    alike: dict[tuple[str | None, str | None], list[Suspect]] = {}
    for suspect in suspects:
        alike.setdefault((suspect.site.source, suspect.site.op), []).append(suspect)
    return list(alike.values())[:_MOST_LINES]


def _effect_on_gradients(step: Replayable, suspects: Sequence[Suspect], scale: LossScale | None) -> Effect | None:
    """Mend the backward pass of the suspects' modules, and return the effect if it matters.

    A pin would change the forward pass too, and in a deep model any such change moves the gradients a good deal.
    """
    mending = Comparison(forward=False, mending=tuple(dict.fromkeys(suspect.line[0] for suspect in suspects)))
    trial, sound = measurable(step, _Cure(()).trial(mending), scale)
    effect = Effect(replay(step, replace(trial, trace=False)), sound, same_forward=True)
    return effect if sound.ok and effect.matters(_BACKWARD_TOLERANCE) else None


class _Inquiry:
    """Looks into the suspects of one line."""

    def __init__(self, step: Replayable, seen: Outcome, group: Sequence[Suspect], scale: LossScale | None) -> None:
        self._step = step
        self._seen = seen
        self._group = group
        self._scale = scale
        self._worst = max(group, key=lambda suspect: suspect.error)
        self._modules = tuple(dict.fromkeys(suspect.line[0] for suspect in group))
        self._comparison = Comparison(backward=self._worst.backward)
        self._traced: dict[_Cure, Outcome] = {}

    def verdict(self) -> Verdict | None:
        cures = self._cures()
        if self._worst.is_residual:
            # A fit that is as good as the dtype allows is no fault. A lone cast after the layers may still be one.
            cures = [cure for cure in cures if not any(map(self._holds_matrix, cure.modules))]
            if not cures or self._step.has_converged:
                return None
        error = self._worst.error
        limit = error_limit(self._worst.sources.dtype)
        best = next((cure for cure in cures if self._left(cure) <= min(_CURED * error, limit)), cures[-1])
        if self._left(best) <= _CURED * error:
            return self._curable(self._followed(self._pruned(best)))
        return self._unreachable(cures[-1])

    def _holds_matrix(self, path: str) -> bool:
        weights = self._step.pins.tree.modules[path].parameters(recurse=False)
        return path not in self._step.pins.mapping and any(weight.dim() > 1 for weight in weights)

    def _cures(self) -> list[_Cure]:
        """Return the cures to try: the module's own code, then the batch's fields too, then ever more modules."""
        own = self._modules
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
            self._traced[cure] = replay(self._step, cure.trial(self._comparison))
        return self._traced[cure]

    def _left(self, cure: _Cure) -> float:
        """Return the error that is left with ``cure``."""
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
        """Add the next modules, if they lose what the pins have saved, as they do values that underflow."""
        known: set[Line] = {suspect.line for suspect in self._seen.suspects}
        for _ in range(_MOST_FOLLOWED):
            found = self._trace(cure).suspects
            new = [each for each in found if each.line not in known and each.backward == self._worst.backward]
            known.update(suspect.line for suspect in new)
            further = replace(cure, modules=tuple(dict.fromkeys([*cure.modules, *(s.line[0] for s in new)])))
            if further == cure or not (traced := self._trace(further)).ok:
                break
            if all(traced.errors.get(suspect.line, 0.0) > _CURED * suspect.error for suspect in new):
                break
            cure = further
        return cure

    def _curable(self, cure: _Cure) -> Verdict | None:
        if self._worst.backward:
            effect = _effect_on_gradients(self._step, self._group, self._scale)
        else:
            effect = self._effect_of(cure.trial(), without=_Cure(()))
        if effect is None or self._has_no_right_precision(cure):
            return None
        pins = PinSearch(self._step, Trial()).simplest(cure.modules)
        verdict = self._confirmed(cure, self._left(cure), effect, pinned=_Cure(()))
        return replace(verdict, pins=pins, fields=cure.fields)

    def _effect_of(self, mended: Trial, *, without: _Cure) -> Effect | None:
        trial, sound = measurable(self._step, mended, self._scale)
        if not sound.ok or (trial.trace and sound.errors.get(self._worst.line, 0.0) < _CURED * self._worst.error):
            return None
        flawed = replace(trial, pins=own_pins(without.modules), fields=without.fields, trace=False)
        effect = Effect(replay(self._step, flawed), sound, same_forward=self._worst.backward)
        return effect if effect.matters(_BACKWARD_TOLERANCE if self._worst.backward else _GRADIENT_TOLERANCE) else None

    def _has_no_right_precision(self, cure: _Cure) -> bool:
        """Whether fp32's own last bit spoils the module's result too, as it does that of a hash."""
        nudging = replace(self._comparison, nudging=(*self._modules, *cure.modules))
        nudged = replay(self._step, cure.trial(nudging))
        spoiled = (each.line for each in nudged.suspects if each.handed_on and each.line[0] in self._modules)
        return any(nudged.errors[line] >= error_limit(torch.bfloat16) for line in spoiled)

    def _unreachable(self, cure: _Cure) -> Verdict | None:
        """Look for rounding in code that picks its own dtype. It alone then puts the result beyond the limit."""
        remaining = [suspect for suspect in self._trace(cure).suspects if suspect.line == self._worst.line]
        if not remaining or not (modules := tuple(p for p in remaining[0].sources.modules if p in cure.modules)):
            return None
        backward = self._worst.backward
        mending = Comparison(forward=not backward, backward=backward, mending=modules)
        effect = self._effect_of(cure.trial(mending), without=cure)
        return None if effect is None else self._confirmed(cure, None, effect, pinned=cure)

    def _confirmed(self, cure: _Cure, left: float | None, effect: Effect, *, pinned: _Cure) -> Verdict:
        """Return the verdict, which names the op that rounds in a run with the modules of ``pinned`` in fp32."""
        worst = self._worst
        if cure.fields and left is not None:
            origin = Origin(OriginKind.COMPUTED, replace(worst.site, op="_to_copy"))
        else:
            blamed = replay(self._step, pinned.trial(replace(self._comparison, blames=True))).suspects
            culprit = next((each.sources.culprit for each in blamed if each.line == worst.line), None)
            origin = culprit or Origin(OriginKind.COMPUTED, worst.site, backward=worst.backward)
        origin = replace(origin, dtype=dtype_name(worst.sources.dtype))
        rounding = Rounding(worst, left, str(effect), tuple(suspect.line for suspect in self._group))
        return Verdict(self._seen, Cause.ROUNDING, origin, (self._seen.rank,), rounding=rounding)
