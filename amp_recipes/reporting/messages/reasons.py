"""The evidence for a verdict, in a sentence or two."""

from __future__ import annotations

from amp_recipes.diagnosis.verdict import Outlier, Rounding, Verdict
from amp_recipes.incident import Cause, Position
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.reporting.messages.phrases import listing, operation, path_in_words, percent, position_in_words
from amp_recipes.tracing.origin import Origin, OriginKind

_LIMITS = {"fp16": "65504", "bf16": "3.4e38"}


def is_input_cast(origin: Origin, tree: ModuleTree) -> bool:
    """Whether it is autocast's cast of what one of torch's own layers was given."""
    module = tree.modules.get(origin.site.module or "")
    if origin.site.op != "_to_copy" or origin.backward or not type(module).__module__.startswith("torch.nn."):
        return False
    assert module is not None
    return not any(shape.endswith(str(list(w.shape))) for w in module.parameters() for shape in origin.inputs)


def reason(verdict: Verdict, origin: Origin, tree: ModuleTree, position: Position) -> str:
    failure = verdict.failure
    op = operation(origin)
    match verdict.cause:
        case Cause.ROUNDING if verdict.rounding is not None:
            return _rounding(verdict, verdict.rounding, origin)
        case Cause.PRECISION:
            return _precision(verdict, origin, tree)
        case Cause.KERNEL:
            return f"{op} gives {origin.value} every time, yet its true result is at most {origin.true_peak:.3g}."
        case Cause.TRANSIENT:
            return f"{_first_seen(verdict, origin)}A rerun of the same step was clean."
        case Cause.DATA:
            return _data(verdict, origin, position)
        case Cause.OUTLIER if verdict.outlier is not None:
            return _outlier(verdict.outlier, position)
        case Cause.MATH:
            return f"{op} gives {origin.value} in fp32 too, so no choice of precision helps."
        case Cause.STATE:
            return f"{origin.name} was not finite before the step began."
        case Cause.OPTIMIZER:
            return f"The gradients were finite, but after the update {origin.name} is not."
        case Cause.DIVERGENCE:
            return ""
    if failure.corrupt:
        return f"It corrupted {listing(failure.corrupt)}."
    return f"Bad gradients in {listing(failure.bad_gradients)}." if failure.forward_ok else ""


def _precision(verdict: Verdict, origin: Origin, tree: ModuleTree) -> str:
    op = operation(origin)
    error = verdict.failure.error or ""
    if origin.kind is OriginKind.RAISED:
        what = op.replace(f"{origin.site.op} ", "The code ") if error.startswith(f"{origin.site.op}:") else op
        return f"{what} failed with {error.rstrip('.')}. The same step runs in fp32."
    then = f" The step then raised {error}." if error else ""
    if verdict.pins and not verdict.failure.ok:
        then += " The same step is finite in fp32."
    if origin.true_peak is None or not (origin.overflowed and origin.in_half):
        why = ", since half precision had rounded its input to a value where it is undefined"
        return f"{op} gave {origin.value}{'' if origin.true_peak is None else why}.{then}"
    reached = f"{origin.true_peak:.3g}".replace("e+0", "e").replace("e+", "e")
    limit = f"{origin.dtype}'s {_LIMITS[origin.dtype]}"
    if origin.true_peak < float(_LIMITS[origin.dtype]):
        switch = f" Its partial sums may be kept in {origin.dtype}; {origin.switch} = False stops that."
        return f"{op} passes {limit} on its way to {reached}.{switch if origin.switch else ''}{then}"
    what = f"The input of {path_in_words(origin.site.module or '')}" if is_input_cast(origin, tree) else op
    return f"{what} reaches {reached}, over {limit}.{then}"


def _first_seen(verdict: Verdict, origin: Origin) -> str:
    if verdict.phase != "backward":
        return f"It was first seen in the result of {operation(origin)}. " if origin.site.op else ""
    if origin.site.op:
        return f"The bad gradients all come from {operation(origin)}. "
    return "That is the last module with a bad gradient: the fault lay there or just after it. "


def _data(verdict: Verdict, origin: Origin, position: Position) -> str:
    samples = verdict.failure.bad_fields.get(origin.name or "", ())
    field = f"`{origin.name}`" if origin.name else "an input of the step"
    if len(samples) > 1:
        sentence = f"samples {listing(samples)} of {field} hold "
    else:
        sentence = f"sample {listing(samples)} of {field} holds " if samples else f"{field} holds "
    if where := position_in_words(position):
        sentence = f"{where}: {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}{origin.value if origin.site.op else 'NaN or inf'}."


def _outlier(outlier: Outlier, position: Position) -> str:
    where = position_in_words(position)
    text = (
        f"{where.capitalize() or 'The batch'} overflows, and its true gradient norm is {outlier.norm:.3g}, "
        f"where nine in ten of the recent ones were at most {outlier.level:.3g}."
    )
    if outlier.field is None:
        return f"{text} No value of the batch stands out, so the last update may also have damaged the weights."
    name, sample, size = outlier.field
    return f"{text} Sample {sample} of `{name}` stands out, with a value of size {size:.6g}."


def _rounding(verdict: Verdict, rounding: Rounding, origin: Origin) -> str:
    suspect = rounding.suspect
    error = f"{rounding.suspect.error:.0%}"
    shows = operation(Origin(OriginKind.COMPUTED, suspect.site))
    if suspect.site.module != origin.site.module:
        shows += f" in {suspect.site.module or 'the model'}"
    wrong = f"{error} of the results of {shows} are wrong" if suspect.discrete else f"{shows} is off by {error}"
    if verdict.fields:
        lost = f"The cast of the batch rounds {listing(verdict.fields)} to {origin.dtype}, so that {wrong}"
    elif origin.site == suspect.site:
        lost = f"In {origin.dtype}, {wrong}"
    else:
        lost = f"{operation(origin)} rounds to {origin.dtype}, so that {wrong}"
    cured = "" if rounding.left is None else f" ({percent(rounding.left)} with the cure)"
    return f"{lost}{cured}. Every value is finite, but {rounding.effect}."
