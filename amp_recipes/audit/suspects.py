"""Judge each op's result against its fp32 one, and keep the ops at which an error first passes the limit."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp_recipes.audit import errors
from amp_recipes.audit.store import Fp32Copy
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.slicing import exponents, sample
from amp_recipes.tracing.origin import Origin, OriginKind, Site
from amp_recipes.tracing.suspect import Comparison, Line, Sources, Suspect, error_limit

_SUMS = ("sum", "mean", "nansum", "nanmean")
_DIFFERENCES = ("sub", "rsub", "add", "dist")
_MOST_SOURCES = 6
_LAST_BIT = 1 + torch.finfo(torch.float32).eps
_FAINT = 16 * torch.finfo(torch.float16).smallest_normal  # a gradient below it is the loss scale's affair

Inputs = list[tuple[Tensor, Fp32Copy]]


class Rerun(NamedTuple):
    """An op that was computed again in fp32, all of it or a piece."""

    op: str
    site: Site
    backward: bool
    result: Tensor  # that piece of the real result
    true: Tensor
    arguments: dict[str, Any]  # in fp32
    inputs: Inputs  # those whose fp32 copies went into it
    unrounded: Tensor | None  # the fp32 result for the real inputs, if the comparison blames


class Suspects:
    """Collects the suspects of one run.

    Attributes:
        errors: The largest error on each line.
    """

    def __init__(self, comparison: Comparison) -> None:
        self.errors: dict[Line, float] = {}
        self._comparison = comparison
        self._found: dict[Line, Suspect] = {}

    def local(self) -> tuple[Suspect, ...]:
        return tuple(suspect for suspect in self._found.values() if suspect.is_local)

    def hand_on(self, copy: Fp32Copy, *, is_score: bool) -> None:
        """Note that the values of ``copy`` have left their module: as a loss or a score, or to be computed with."""
        if copy.suspect is not None:
            suspect = self._found[copy.suspect]
            is_residual = suspect.is_residual and (is_score or "loss" in (suspect.site.op or ""))
            self._found[copy.suspect] = replace(suspect, handed_on=True, is_residual=is_residual)

    def judge_numbers(self, rerun: Rerun) -> Fp32Copy | None:
        """Judge a floating-point result. Return its fp32 copy, or None if it counts as exact."""
        result = rerun.result
        true = rerun.true
        rounds = result.dtype in HALF_DTYPES
        if true.shape != result.shape or not (rerun.inputs or rounds or self._comparison.nudging):
            return None
        if rerun.backward and result.dtype == torch.float16 and _is_faint(true):
            return None
        if self._comparison.nudging and not rerun.inputs:
            true = true.where(true == true.round(), true * _LAST_BIT)  # whole numbers are exact
        elif rerun.inputs and not self._comparison.nudging:
            true = errors.granting_near_ties(rerun.op, rerun.arguments, result, true)
        copy = Fp32Copy.of(result, true, _sources(rerun, rounds=rounds or not rerun.inputs))
        if copy.error == 0:
            return None
        copy.maker = rerun.site.module
        if copy.error >= error_limit(copy.sources.dtype):
            copy.suspect = next((each.suspect for _, each in rerun.inputs if each.suspect), None)
            if copy.suspect is None:
                # A mean of values that straddle zero is noise in any precision.
                if rerun.op in _SUMS or not self._add(_first_beyond_limit(rerun, copy), rerun):
                    return None
                copy.suspect = rerun.site.line
            if self._comparison.mending:
                copy.real(result).copy_(copy.values)
        self._note(rerun.site, copy.error)
        return copy

    def judge_decisions(self, rerun: Rerun) -> None:
        """Judge indices or flags, which then count as exact."""
        if rerun.op in errors.SELECTING:
            wrong = errors.wrong_choices(rerun.op, rerun.arguments, rerun.result)
        elif rerun.op == "nms":
            wrong = errors.wrong_survivors(rerun.result, rerun.true)
        else:
            wrong = errors.wrong_entries(rerun.result, rerun.true, rerun.arguments)
        self._note(rerun.site, wrong.error)
        if wrong.error < error_limit(torch.bfloat16):
            return
        for _, copy in rerun.inputs:
            self.hand_on(copy, is_score=False)
        if not any(copy.suspect for _, copy in rerun.inputs):
            sources = _sources(rerun, rounds=False)
            self._add(Suspect(rerun.site, wrong.error, sources, wrong.share, rerun.backward, handed_on=True), rerun)
        if self._comparison.mending and rerun.true.shape == rerun.result.shape:
            rerun.result.copy_(rerun.true)

    def _add(self, suspect: Suspect, rerun: Rerun) -> bool:
        """Record ``suspect``. Return False if an input has changed unseen, as by a Triton kernel in place."""
        wrote_to_input = rerun.op.endswith("_")
        if not wrote_to_input and any(copy.measure(tensor) > 2 * copy.error + 1e-6 for tensor, copy in rerun.inputs):
            return False
        known = self._found.setdefault(suspect.line, suspect)
        if known.error < suspect.error and known.backward == suspect.backward:
            self._found[suspect.line] = replace(suspect, handed_on=suspect.handed_on or known.handed_on)
        return True

    def _note(self, site: Site, error: float) -> None:
        self.errors[site.line] = max(self.errors.get(site.line, 0.0), error)


def _is_faint(values: Tensor) -> bool:
    return bool(sample(values).square().mean() < _FAINT**2)


def _first_beyond_limit(rerun: Rerun, copy: Fp32Copy) -> Suspect:
    """Return the suspect for an op that magnifies the error of its inputs, or whose own result does not fit."""
    does_not_fit = copy.dtype in HALF_DTYPES and copy.measure(rerun.result, rounded=True) < copy.error / 2
    if does_not_fit or not rerun.inputs:
        return Suspect(rerun.site, copy.error, copy.sources, backward=rerun.backward)
    subtracts = "loss" in rerun.op or rerun.op.rstrip("_") in _DIFFERENCES
    limit = error_limit(copy.sources.dtype)
    is_residual = subtracts and all(each.error_over_spread < limit / 2 for _, each in rerun.inputs)
    sources = _sources(rerun, rounds=False)
    return Suspect(rerun.site, copy.error, sources, backward=rerun.backward, is_residual=is_residual)


def _sources(rerun: Rerun, *, rounds: bool) -> Sources:
    """Return the sources of the op's inputs, after its own site if it ``rounds`` its result."""
    parts = [copy.sources for _, copy in sorted(rerun.inputs, key=lambda pair: -pair[1].error)]
    culprit = parts[0].culprit if parts else None
    if rounds:
        parts.insert(0, Sources(rerun.result.dtype, (rerun.site,)))
        if _is_to_blame(rerun):
            spread = tuple(sorted(exponents(rerun.true).items()))
            culprit = Origin(OriginKind.COMPUTED, rerun.site, backward=rerun.backward, spread=spread)
    by_module: dict[str | None, Site] = {}
    for depth in range(_MOST_SOURCES):
        for part in parts:
            if depth < len(part.sites):
                by_module.setdefault(part.sites[depth].module, part.sites[depth])
    fields = tuple(dict.fromkeys(name for part in parts for name in part.fields))
    return Sources(parts[0].dtype, tuple(by_module.values())[:_MOST_SOURCES], fields, culprit)


def _is_to_blame(rerun: Rerun) -> bool:
    """Whether the op's own rounding is at least about as large as the error that it was given."""
    if rerun.unrounded is None:
        return False
    own = errors.relative_error(rerun.result, rerun.unrounded)
    return own > errors.relative_error(rerun.unrounded, rerun.true, rerun.result.dtype) / 2
