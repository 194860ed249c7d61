"""Find the cause of a failed step by replaying it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import nn

from amp_recipes.diagnosis.inspection import MASKED_RESULTS
from amp_recipes.diagnosis.outcome import FirstSeen, Outcome, Trial
from amp_recipes.diagnosis.pin_search import PinSearch
from amp_recipes.diagnosis.replay import MemoryShort, Replayable, replay
from amp_recipes.diagnosis.scale_search import fitting_scale, weigh_scale_below_one
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.ranks import RankFailed
from amp_recipes.incident import Cause
from amp_recipes.numerics import finite
from amp_recipes.numerics.kinds import layer_kind
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.precision.loss_scale import LossScale
from amp_recipes.snapshot.random_state import has_hidden_random_state
from amp_recipes.torch_hooks.device_asserts import is_lost
from amp_recipes.tracing.meter import FP16_MAX
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_RECURRING = 3  # an overflow that vanishes this often in one place is no glitch
_MOST_NAMED = 8  # modules in one sentence
_MEMORY_WAS_SHORT = "Memory was short for the replays that locate it, so nothing was pinned. Try a smaller batch."
_REFUSES_FP32 = (
    "No pin reaches it: that module's kernel takes only half precision, as FlashAttention's does. "
    "Use one that takes fp32, such as attn_implementation='sdpa'."
)
_MAY_BE_GATHERED = (OriginKind.STATE, OriginKind.RECEIVED, OriginKind.UNSEEN, OriginKind.RAISED)


class Diagnostician:
    """Explains failed steps, and remembers its verdicts, so that a dirty data set does not pay for a search each time.

    It sees only outcomes that all ranks share, so the ranks take the same path through it.

    Args:
        judge_audit: Gives the verdict on a step that is finite, but in which an audit has found something.
    """

    def __init__(self, *, judge_audit: Callable[[Replayable, Outcome, LossScale | None], Verdict]) -> None:
        self._judge_audit = judge_audit
        self._bad_data: dict[tuple[object, ...], Origin] = {}
        self._bad_math: Counter[Site] = Counter()
        self._vanished_overflows: Counter[Site] = Counter()
        self._never_usable: set[Site] = set()

    def explain(self, step: Replayable, failure: Outcome, scale: LossScale | None) -> Verdict:
        """Return the verdict on ``failure``. If the diagnosis raises on any rank, all ranks fall back on a guess."""
        try:
            try:
                verdict = self._explain(step, failure, scale)
            except MemoryShort:
                verdict = replace(guess(step, failure, scale, _MEMORY_WAS_SHORT), memory_was_short=True)
            except Exception as error:
                if is_lost(error):
                    raise
                step.fail_together(error)
            step.ranks.gather(None)  # another rank may have raised after the last replay
        except RankFailed as failed:
            for memory in (self._bad_data, self._bad_math, self._vanished_overflows):
                memory.clear()  # some ranks may have come further than others
            return guess(step, failure, scale, f"The diagnosis itself failed: {failed.reason}.")
        return verdict

    def _explain(self, step: Replayable, failure: Outcome, scale: LossScale | None) -> Verdict:
        if failure.ok:
            return self._judge_audit(step, failure, scale)
        trial = Trial(backward=failure.forward_ok or failure.error_in_backward)
        known = self._bad_data.get(_data_signature(failure))
        if known and replay(step, replace(trial, clean_batch=True)).ok:
            return Verdict(failure, Cause.DATA, known, (failure.rank,))
        if failure.forward_ok and scale is not None:
            redraws = has_hidden_random_state(step.state.tree.modules.values(), step.state.device)
            if step.replays_exactly and not redraws and replay(step, trial).ok:
                return self._vanished(step, failure, replay(step, Trial(trace=True)))
            if (lower := fitting_scale(step, [v for v in scale.lower_values() if v >= 1])) is not None:
                return Verdict(failure, scale=lower)
            # Whatever is wrong now, it is not that the scale is high.
            trial = replace(trial, scale=min(scale.value, max(1.0, scale.floor)))
            return weigh_scale_below_one(step, self._trace(step, failure, trial), trial, scale)
        if failure.error_in_backward and scale is not None:
            trial = replace(trial, scale=min(scale.value, 1.0))
        return self._trace(step, failure, trial)

    def gradients_usable(self, step: Replayable, verdict: Verdict, scale: LossScale | None) -> bool:
        """Whether the gradients and buffers of a step with a non-finite result are finite, at some loss scale."""
        failure = verdict.failure
        if failure.error or failure.corrupt or failure.forward_ok:
            return False
        if not failure.bad_gradients:
            return True
        site = verdict.origin.site if verdict.origin else Site()
        if site in self._never_usable and verdict.cause is Cause.DATA:
            return False
        lowest = min(scale.value, max(1.0, scale.floor)) if scale else None
        try:
            failed = replay(step, Trial(scale=lowest, backward=True, only_backward=True)).failed_ranks
        except MemoryShort:
            return False
        if not set(failed).isdisjoint(verdict.ranks):
            self._never_usable.add(site)
            return False
        return True

    def _trace(self, step: Replayable, failure: Outcome, trial: Trial) -> Verdict:
        traced = replay(step, replace(trial, trace=True))
        if traced.ok:
            again = replay(step, trial)
            if again.ok:
                return self._vanished(step, failure, traced)
            # Only compiled code fails, or a kernel that torch does not use under a dispatch mode.
            traced = replace(again, peaks=traced.peaks, half_modules=traced.half_modules, first_seen=traced.first_seen)
        else:
            trial = replace(trial, eager=True)  # so that the search compiles nothing
        origin = traced.origin
        if origin is not None and origin.kind is OriginKind.RECEIVED and (step.skipping or step.tolerated):
            return Verdict(failure, ranks=traced.failed_ranks)
        # The tracer cannot follow a weight through its gather, so the shards themselves tell.
        gathered = step.is_sharded and (origin is None or origin.by_design or origin.kind in _MAY_BE_GATHERED)
        if gathered and (verdict := _bad_weight(step, failure)) is not None:
            return verdict
        search = PinSearch(step, trial)
        pins = None
        # An fp32 input that meets the first bf16 weight raises before any op has a half-precision result.
        meets_half = traced.half_modules or "BFloat16" in (traced.error or "")
        if meets_half and not self._is_known_math(origin):
            pins = search.follow(traced)
            if pins is None:
                try:
                    reference = search.in_fp32(traced)
                except MemoryShort:
                    # Bad data or weights were seen, not inferred; and a part of the model may yet fit in fp32.
                    came_in = origin is not None and origin.kind in (OriginKind.DATA, OriginKind.STATE)
                    if not came_in and (pins := search.widen(traced)) is None:
                        raise
                else:
                    if (inside := reference.origin) and inside.pinnable and inside.site.module in search.half_only:
                        return Verdict(failure, Cause.PRECISION, inside, (reference.rank,), remark=_REFUSES_FP32)
                    if not reference.ok:
                        return self._incurable(step, failure, _more_telling(traced, reference))
                    pins = search.narrow_down(traced, reference)
        if pins is None:
            return self._incurable(step, failure, traced)
        if failure.error_in_backward:
            pins = search.with_reruns(pins)
        if origin is None:
            return _cured_unseen(step, failure, traced, trial, pins)
        return Verdict(failure, Cause.KERNEL if origin.miscomputed else Cause.PRECISION, origin, (traced.rank,), pins)

    def _is_known_math(self, origin: Origin | None) -> bool:
        """Whether this op is known to fail in fp32 too. It may yet fail from rounding, so now and then say no."""
        if origin is None or origin.site not in self._bad_math or origin.true_result_is_finite:
            return False
        return self._bad_math[origin.site].bit_count() != 1

    def _incurable(self, step: Replayable, failure: Outcome, traced: Outcome) -> Verdict:
        origin = traced.origin
        ranks = (traced.rank,)
        if traced.error and failure.error and not (traced.blames_data and replay(step, Trial(clean_batch=True)).ok):
            return Verdict(failure)
        if origin is None:
            return _unseen_by_tracer(step, failure, traced)
        is_mask = origin.by_design and origin.kind is OriginKind.LITERAL
        if not traced.bad_gradients and not traced.error:
            if not traced.bad_result and not traced.decided and (is_mask or not traced.corrupt):
                return Verdict(failure, harmless=(*traced.bad_outputs, *traced.corrupt))
            if step.evaluating and is_mask and traced.bad_result == "-inf" and math.isfinite(traced.loss):
                return Verdict(failure, harmless=(MASKED_RESULTS,))
            op = origin.site.op or ""
            padded = origin.kind is OriginKind.LITERAL and ("pad" in op or "full" in op)
            if step.evaluating and padded and math.isfinite(traced.loss) and not traced.corrupt:
                return Verdict(failure, ranks=ranks)
        if traced.rank != failure.rank:
            failure = replace(traced, bad_gradients=traced.bad_gradients or failure.bad_gradients)
        if origin.kind is OriginKind.STATE:
            return Verdict(failure, Cause.STATE, origin, ranks)
        if origin.kind is OriginKind.DATA:
            if failure.bad_fields:
                self._bad_data[_data_signature(failure)] = origin
            return Verdict(failure, Cause.DATA, origin, ranks)
        layer = layer_kind(type(step.state.tree.modules.get(origin.site.module or "")))
        if layer.limit:
            return Verdict(failure, Cause.PRECISION, origin, ranks, remark=layer.limit)
        if origin.miscomputed:
            return Verdict(failure, Cause.KERNEL, origin, ranks)
        if origin.in_half and origin.true_result_is_finite:
            remark = "No pin reaches it: that line chooses the dtype itself, or lies outside the model. Use .float()."
            return Verdict(failure, Cause.PRECISION, origin, ranks, remark=remark)
        self._bad_math[origin.site] += 1
        return Verdict(failure, Cause.MATH, origin, ranks)

    def _vanished(self, step: Replayable, failure: Outcome, traced: Outcome) -> Verdict:
        """Return the verdict on a failure that an unchanged replay does not have."""
        if failure.error and not failure.error_beside_nan:
            return Verdict(failure)
        seen = traced.first_seen
        rank = traced.rank
        if (witnessed := failure.origin) is not None and witnessed.kind is OriginKind.COMPUTED:  # it struck in an audit
            seen = FirstSeen(witnessed.site, witnessed.value)
            rank = failure.rank
            failure = replace(failure, failed_ranks=(rank,))
        if seen is None:
            module = failure.corrupt[0].rpartition(".")[0] if failure.corrupt else (None, *failure.bad_gradients)[-1]
            value = failure.bad_result or "NaN"
            origin = Origin(OriginKind.COMPUTED, Site(module), value=value, backward=failure.forward_ok)
            return Verdict(failure, Cause.TRANSIENT, origin, (failure.rank,))
        backward = witnessed.backward if witnessed else failure.forward_ok
        origin = Origin(OriginKind.COMPUTED, seen.site, value=seen.value, backward=backward)
        module = seen.site.module or ""
        if seen.value != "NaN" and module in traced.half_modules:
            self._vanished_overflows[seen.site] += 1
            borderline = FP16_MAX / 2 < traced.peaks.get(module, 0.0) <= FP16_MAX
            if borderline or self._vanished_overflows[seen.site] >= _RECURRING:
                remark = "It comes and goes between attempts, as an overflow near the limit does."
                return Verdict(failure, Cause.PRECISION, origin, (rank,), {module: "own"}, remark=remark)
        return Verdict(failure, Cause.TRANSIENT, origin, (rank,), remark=_doubts(failure, seen))


def guess(step: Replayable, failure: Outcome, scale: LossScale | None, remark: str) -> Verdict:
    """Return the verdict that needs no replay."""
    if failure.ok or failure.error:
        return Verdict(failure)
    if failure.forward_ok and scale is not None and (lower := [v for v in scale.lower_values() if v >= 1]):
        return Verdict(failure, scale=lower[0])
    if failure.bad_fields:
        origin = Origin(OriginKind.DATA, Site(), name=next(iter(failure.bad_fields)))
        return Verdict(failure, Cause.DATA, origin, failure.failed_ranks, remark=remark)
    verdict = _bad_weight(step, failure) or Verdict(failure, Cause.UNKNOWN, None, failure.failed_ranks)
    return replace(verdict, remark=remark)


def _bad_weight(step: Replayable, failure: Outcome) -> Verdict | None:
    """Return the verdict on the first weight that is not finite, with the ranks that hold the bad values."""
    weights = (found for found in step.state.tree.named_state() if isinstance(found[2], nn.Parameter))
    kinds = ((path, name, finite.non_finite_kinds(weight) - {"-inf"}) for path, name, weight in weights)
    by_rank = step.ranks.gather(next((found for found in kinds if found[2]), None))
    if (first := next(filter(None, by_rank), None)) is None:
        return None
    origin = Origin(OriginKind.STATE, Site(first[0]), value=finite.worst(first[2]), name=first[1])
    ranks = tuple(rank for rank, found in zip(step.ranks.members, by_rank, strict=True) if found)
    return Verdict(failure, Cause.STATE, origin, ranks)


def _unseen_by_tracer(step: Replayable, failure: Outcome, traced: Outcome) -> Verdict:
    """Return the verdict on a failure that repeats, and of which the tracer found no origin."""
    seen = traced.first_seen
    ranks = (traced.rank,)
    if seen is None or step.state.tree.compiled or (peak := traced.peaks.get(seen.site.module or "")) is None:
        return Verdict(failure, Cause.UNKNOWN, None, ranks, remark="It repeats, but the tracer cannot see it.")
    origin = _unseen_kernel(step, failure, seen, peak)
    remark = "Under the tracer torch takes other kernels, which are sound, so this is only where it was first seen."
    return Verdict(failure, Cause.KERNEL, origin, ranks, remark=f"{remark} {_doubts(failure, seen)}".strip())


def _cured_unseen(
    step: Replayable, failure: Outcome, traced: Outcome, trial: Trial, pins: Mapping[str, Scope]
) -> Verdict:
    """Return the verdict on a failure that ``pins`` cure, and of which the tracer found no origin.

    Under a dispatch mode torch takes other kernels for a few ops. If those are sound in the same precision, and
    neither compiled code nor a value near the limit explains the difference, the usual kernel is at fault.
    """
    origin = Origin(OriginKind.COMPUTED, Site(next(iter(pins))))
    peak = traced.peaks.get(origin.site.module or "")
    borderline = peak is None or FP16_MAX / 2 < peak <= FP16_MAX
    if trial.eager or borderline or replay(step, replace(trial, eager=True)).ok:
        return Verdict(failure, Cause.PRECISION, origin, (traced.rank,), pins)
    origin = _unseen_kernel(step, failure, FirstSeen(origin.site, failure.bad_result or "NaN"), peak)
    remark = "Under the tracer torch takes other kernels, which are sound in the same precision."
    return Verdict(failure, Cause.KERNEL, origin, (traced.rank,), pins, remark=remark)


def _unseen_kernel(step: Replayable, failure: Outcome, seen: FirstSeen, peak: float | None) -> Origin:
    origin = Origin(OriginKind.COMPUTED, seen.site, value=seen.value, backward=failure.forward_ok, true_peak=peak)
    return replace(origin, dtype="a result", inputs=("unknown",), device=str(step.state.device))


def _doubts(failure: Outcome, seen: FirstSeen) -> str:
    """Say what is known of a fault that does not repeat, and what cannot be."""
    sentences = [f"It struck {seen.extent}."] if seen.extent else []
    if seen.others:
        places = ", ".join(repr(path) if path else "the model's own code" for path in seen.others[:_MOST_NAMED])
        if len(seen.others) > _MOST_NAMED:
            places += f" and {len(seen.others) - _MOST_NAMED} more"
        if len(seen.others) > 1:
            places = f"any of {places}"
        sentences.append(f"A fault in {places} would have left the same traces.")
    if failure.forward_ok and len(failure.failed_ranks) > 1:
        sentences.append("The ranks had shared their gradients, so it may have happened on any of them.")
    return " ".join(sentences)


def _more_telling(traced: Outcome, reference: Outcome) -> Outcome:
    """Choose which to report: the failure in half precision, or the one in fp32."""
    if reference.error:  # an exception in fp32 alone proves nothing
        return traced
    ours = traced.origin
    theirs = reference.origin
    if ours and theirs and ours.name is not None and (ours.kind, ours.name) == (theirs.kind, theirs.name):
        return replace(reference, origin=ours)  # in fp32 the first op to read it may be the pin's own cast
    return reference


def _data_signature(failure: Outcome) -> tuple[object, ...]:
    return failure.forward_ok, failure.bad_result is None, failure.error is None, *failure.bad_fields
