"""Put a verdict into words: what happened, where, why, what was done, and what to change for good."""

import math

import torch

from amp_recipes.diagnosis.verdict import Outlier, Rounding, Verdict
from amp_recipes.incident import CALL, Action, Cause, Incident, Position
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.pins.tf32 import allows_tf32
from amp_recipes.reporting.messages.phrases import (
    as_text,
    listing,
    message_of,
    method_of_root,
    module_in_words,
    operation,
    path_in_words,
    percent,
    pins_as_code,
    position_in_words,
)
from amp_recipes.tracing.meter import LARGEST
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_WITHOUT_TF32 = "That was with TF32 off, which rounds as fp16 does. Without the guard, turn it off yourself."
_OUTSIDE_THE_MODEL = (
    "Without the guard, no pin reaches code outside the model, such as a loss. Run that code under "
    "torch.autocast(device_type, enabled=False), and call .float() on its inputs."
)
_ADVICE = {
    Cause.TRANSIENT: "If it keeps happening, suspect the device, its memory or its driver.",
    Cause.DATA: "Repair or filter out those samples where the data is loaded.",
    Cause.OUTLIER: "Look for a wrong value or unit in that batch. If more like it follow, they are trained on.",
    Cause.MATH: "Guard that op: clamp its input, add an epsilon, or handle an empty selection.",
    Cause.STATE: "Check how it is initialised and loaded; a non-persistent buffer is not in a checkpoint.",
    Cause.OPTIMIZER: "Lower the learning rate, or clip the gradients.",
    Cause.ROUNDING: "No pin reaches it: the code picks the dtype itself. Keep that line in fp32, outside autocast.",
}
_LIMITS = {"fp16": "65504", "bf16": "3.4e38"}


def write_incident(
    verdict: Verdict,
    action: Action,
    tree: ModuleTree,
    *,
    step: int,
    stage: str,
    position: Position,
    done: str,
    several_ranks: bool = False,
    advice: str | None = None,
    label: str | None = None,
) -> Incident:
    """Make the incident. ``done`` says what was done about it; ``advice`` replaces the usual one.

    A ``label`` stands in the message in place of the step and the stage.
    """
    assert verdict.cause is not None
    origin = verdict.origin or Origin(OriginKind.COMPUTED, Site())
    site = origin.site
    rank = verdict.ranks[0] if verdict.ranks else 0
    when = [] if stage == "diagnose" else [f"step {step}"]
    if stage not in ("train", "diagnose"):
        when.append(stage)
    if label is not None:
        when = [label]
    if several_ranks:
        when.append(f"rank {rank}")
    noun = "call" if stage == CALL else "step"
    headline = _headline(verdict, origin, tree, noun)
    if stage == CALL and advice is None:
        advice = _advice_on_call(verdict, action)
    device = next((weight.device.type for weight in tree.root.parameters()), "cpu")
    to_do = [_usual_remedy(verdict, origin, tree), advice or _advice(verdict, action, tree)]
    lines = [
        f"{', '.join(when)}: {headline}" if when else headline,
        " ".join(filter(None, [_reason(verdict, origin, tree, position, noun), verdict.remark])),
        _bug_report(origin) if verdict.cause is Cause.KERNEL else "",
        done,
        *to_do,
        _OUTSIDE_THE_MODEL if advice is None and _may_pin_outside(verdict, site, tree) else "",
        _WITHOUT_TF32 if verdict.pins and (verdict.rounding or not origin.overflowed) and allows_tf32(device) else "",
    ]
    return Incident(
        step=step,
        stage=stage,
        phase=verdict.phase,
        cause=verdict.cause,
        module=site.module,
        op=site.op,
        source=site.source,
        action=action,
        message=message_of(*lines),
        rank=rank,
        epoch=position.epoch,
        batch_index=position.batch_index,
        pins=tree.by_owner(verdict.pins).get(None, {}),
        advice=as_text(" ".join(filter(None, to_do))),
        figures=_figures(verdict, origin),
    )


def _figures(verdict: Verdict, origin: Origin) -> dict[str, float]:
    found = {**verdict.figures, "peak": origin.true_peak, "loss_scale": verdict.scale}
    if origin.true_peak is not None:
        found["limit"] = LARGEST.get(origin.dtype)
    if (rounding := verdict.rounding) is not None:
        suspect = rounding.suspect
        found |= {"error": suspect.error, "error_with_cure": rounding.left, "wrong_share": suspect.share}
    if (outlier := verdict.outlier) is not None:
        found |= {"gradient_norm": outlier.norm, "usual_gradient_norm": outlier.level}
    return {name: float(value) for name, value in found.items() if value is not None and math.isfinite(value)}


def _headline(verdict: Verdict, origin: Origin, tree: ModuleTree, noun: str) -> str:
    half = origin.dtype if origin.in_half or origin.dtype == "float8" else "half-precision"
    gradient = " gradient" if verdict.phase == "backward" else ""
    where = "" if origin.site.module is None else f" in {module_in_words(origin.site, tree, noun)}"
    holder = where if origin.site.module else ""  # a weight lies in no code
    if verdict.cause is Cause.PRECISION and origin.kind is OriginKind.RAISED:
        return f"an exception that only half precision causes{where}"
    if verdict.cause is Cause.PRECISION and origin.overflowed:
        return f"{half}{gradient} overflow{where}"
    if verdict.cause is Cause.MATH and origin.ignores_all_labels:
        return "a batch with no label to learn from"
    headlines = {
        Cause.PRECISION: f"{origin.value}{gradient} from {half} rounding{where}",
        Cause.ROUNDING: f"a wrong{gradient or ' result'} from {half} rounding{where}",
        Cause.KERNEL: f"the device computed {origin.dtype} wrongly{where}",
        Cause.TRANSIENT: f"a one-off {origin.value}{gradient}{where}",
        Cause.DATA: "a non-finite input" if noun == "call" else "non-finite data in the batch",
        Cause.OUTLIER: "an outlier among the batches",
        Cause.MATH: f"{origin.value}{gradient}{where}, in fp32 too",
        Cause.STATE: f"a non-finite weight or buffer{holder}",
        Cause.DIVERGENCE: "the run has diverged",
        Cause.OPTIMIZER: f"the optimizer wrote non-finite values{holder}",
    }
    return headlines.get(verdict.cause or Cause.UNKNOWN, f"a non-finite{gradient or ' result'}{where}")


def _bug_report(origin: Origin) -> str:
    device = origin.device
    if device.startswith("cuda"):
        device = f"{torch.cuda.get_device_name(device)} ({device})"
    cudnn = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return (
        f"For a bug report: device {device}, torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, "
        f"cuDNN {cudnn or 'not in use'}, op {origin.site.op}, inputs {', '.join(origin.inputs)}."
    )


def _usual_remedy(verdict: Verdict, origin: Origin, tree: ModuleTree) -> str:
    """Return what the field does about it, where that is better than a pin or a skip."""
    if verdict.cause is Cause.DATA and (origin.dtype, origin.value) == ("fp16", "inf"):
        return "If your code casts it to fp16, that makes inf of any value over 65504: leave it in fp32."
    if verdict.cause is not Cause.PRECISION:
        return ""
    if "binary_cross_entropy" in f"{origin.site.op} {verdict.failure.error}" and "logits" not in (origin.site.op or ""):
        return "To fix it, drop the sigmoid and use binary_cross_entropy_with_logits, or nn.BCEWithLogitsLoss."
    if origin.site.in_backward and origin.kind is OriginKind.RAISED:
        return (
            "To fix it, decorate that autograd.Function's forward and backward with torch.amp.custom_fwd and "
            "custom_bwd. For activation checkpointing, use torch.utils.checkpoint, which keeps autocast."
        )
    return "To fix it, normalise that input." if _is_input_cast(origin, tree) and origin.overflowed else ""


def _may_pin_outside(verdict: Verdict, site: Site, tree: ModuleTree) -> bool:
    """A LightningModule's whole step is its own code."""
    return "" in verdict.pins and not hasattr(tree.root, "training_step") and method_of_root(site, tree) is None


def _advice(verdict: Verdict, action: Action, tree: ModuleTree) -> str:
    sentences = []
    if verdict.pins:
        aim = "To start a new model with this pin" if action is Action.PINNED else "To cure it"
        owners = tree.by_owner(verdict.pins).items()
        calls = (f"keep_in_fp32({name or 'model'}, {pins_as_code(pins)})" for name, pins in owners)
        sentences.append(f"{aim}: {'; '.join(calls)}")
    if verdict.fields and verdict.rounding is None:
        sentences.insert(0, "To fix it, pass those numbers as integers.")
    elif verdict.fields:
        sentences.insert(0, "To fix the cast of the batch, use mixed precision, which makes none.")
    if sentences:
        return " ".join(sentences)
    if verdict.cause is Cause.MATH and verdict.origin is not None and verdict.origin.ignores_all_labels:
        return "Filter out such samples. If there are many, check whether truncation or masking removes their labels."
    return _ADVICE.get(verdict.cause or Cause.UNKNOWN, "")


def _advice_on_call(verdict: Verdict, action: Action) -> str | None:
    if action is Action.PINNED:
        return "The pins stay on the model. save_pins and load_pins take them to another process."
    return "Check the code that made that input." if verdict.cause is Cause.DATA else None


def _is_input_cast(origin: Origin, tree: ModuleTree) -> bool:
    """Whether it is autocast's cast of what one of torch's own layers was given."""
    module = tree.modules.get(origin.site.module or "")
    if origin.site.op != "_to_copy" or origin.backward or not type(module).__module__.startswith("torch.nn."):
        return False
    assert module is not None
    return not any(shape.endswith(str(list(w.shape))) for w in module.parameters() for shape in origin.inputs)


def _reason(verdict: Verdict, origin: Origin, tree: ModuleTree, position: Position, noun: str) -> str:
    failure = verdict.failure
    op = operation(origin)
    match verdict.cause:
        case Cause.ROUNDING if verdict.rounding is not None:
            return _rounding(verdict, verdict.rounding, origin)
        case Cause.PRECISION:
            return _precision(verdict, origin, tree, noun)
        case Cause.KERNEL:
            return f"{op} gives {origin.value} every time, yet its true result is at most {origin.true_peak:.3g}."
        case Cause.TRANSIENT:
            return f"{_first_seen(verdict, origin)}A rerun of the same {noun} was clean."
        case Cause.DATA:
            return _data(verdict, origin, position)
        case Cause.OUTLIER if verdict.outlier is not None:
            return _outlier(verdict.outlier, position)
        case Cause.MATH if origin.ignores_all_labels:
            return f"Every label of this batch is ignored, so its mean loss is 0 / 0, in {op}."
        case Cause.MATH:
            return f"{op} gives {origin.value} in fp32 too, so no choice of precision helps."
        case Cause.STATE:
            return f"{origin.name} was not finite before the {noun} began."
        case Cause.OPTIMIZER:
            return f"The gradients were finite, but after the update {origin.name} is not."
        case Cause.DIVERGENCE | Cause.ROUNDING:
            return ""
    if failure.corrupt:
        return f"It corrupted {listing(failure.corrupt)}."
    return f"Bad gradients in {listing(failure.bad_gradients)}." if failure.forward_ok else ""


def _precision(verdict: Verdict, origin: Origin, tree: ModuleTree, noun: str) -> str:
    op = operation(origin)
    error = verdict.failure.error or ""
    if origin.kind is OriginKind.RAISED:
        what = op.replace(f"{origin.site.op} ", "The code ") if error.startswith(f"{origin.site.op}:") else op
        return f"{what} failed with {error.rstrip('.')}. The same {noun} runs in fp32."
    then = f" The {noun} then raised {error}." if error else ""
    if verdict.pins and not verdict.failure.ok:
        then += f" The same {noun} is finite in fp32."
    if origin.true_peak is None or not (origin.overflowed and origin.in_half):
        why = ", since half precision had rounded its input to a value where it is undefined"
        return f"{op} gave {origin.value}{'' if origin.true_peak is None else why}.{then}"
    reached = f"{origin.true_peak:.3g}".replace("e+0", "e").replace("e+", "e")
    limit = f"{origin.dtype}'s {_LIMITS[origin.dtype]}"
    if origin.true_peak < float(_LIMITS[origin.dtype]):
        switch = f" Its partial sums may be kept in {origin.dtype}; {origin.switch} = False stops that."
        return f"{op} passes {limit} on its way to {reached}.{switch if origin.switch else ''}{then}"
    what = f"The input of {path_in_words(origin.site.module or '')}" if _is_input_cast(origin, tree) else op
    return f"{what} reaches {reached}, over {limit}.{then}"


def _first_seen(verdict: Verdict, origin: Origin) -> str:
    if verdict.phase != "backward":
        return f"It was first seen in the result of {operation(origin)}. " if origin.site.op else ""
    if origin.site.op:
        return f"The bad gradients all come from {operation(origin)}. "
    return "That is the last module with a bad gradient: the fault lay there or just after it. "


def _data(verdict: Verdict, origin: Origin, position: Position) -> str:
    samples = verdict.failure.bad_fields.get(origin.name or "", ())
    field = f"`{origin.name}`" if origin.name else "an input"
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
    shows = operation(Origin(OriginKind.COMPUTED, suspect.site, backward=suspect.backward))
    if suspect.site.module != origin.site.module:
        shows += f" in {path_in_words(suspect.site.module or '')}"
    if suspect.share is not None:
        wrong = f"{percent(suspect.share)} of the results of {shows} are wrong"
    elif rounding.left is None:
        wrong = f"{shows} is off by {suspect.error:.0%}"
    else:
        wrong = f"{shows} is off by {suspect.error:.0%} ({percent(rounding.left)} with the cure)"
    if verdict.fields:
        lost = f"The cast of the batch rounds {listing(verdict.fields)} to {origin.dtype}, so that {wrong}"
    elif (origin.site, origin.backward) == (suspect.site, suspect.backward):
        lost = f"In {origin.dtype}, {wrong}"
    else:
        lost = f"{operation(origin)} rounds to {origin.dtype}, so that {wrong}"
    return f"{lost}. Every value is finite, but {rounding.effect}."
