"""Put a verdict into words: what happened, where, why, what was done, and what to change for good."""

from __future__ import annotations

import torch

from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.incident import Action, Cause, Incident, Position
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.pins.tf32 import allows_tf32
from amp_recipes.reporting.messages.phrases import message_of, module_in_words, pins_as_code
from amp_recipes.reporting.messages.reasons import is_input_cast, reason
from amp_recipes.tracing.origin import Origin, OriginKind, Site

_WITHOUT_TF32 = "That was with TF32 off, which rounds as fp16 does. Without the guard, turn it off yourself."
_ADVICE = {
    Cause.TRANSIENT: "If it keeps happening, suspect the device, its memory or its driver.",
    Cause.DATA: "Repair or filter out those samples where the data is loaded.",
    Cause.OUTLIER: "Look for a wrong value or unit in that batch. If more like it follow, they are trained on.",
    Cause.MATH: "Guard that op: clamp its input, add an epsilon, or handle an empty selection.",
    Cause.STATE: "Check how it is initialised and loaded; a non-persistent buffer is not in a checkpoint.",
    Cause.OPTIMIZER: "Lower the learning rate, or clip the gradients.",
    Cause.ROUNDING: "No pin reaches it: the code picks the dtype itself. Keep that line in fp32, outside autocast.",
}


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
) -> Incident:
    """Make the incident. ``done`` says what was done about it; ``advice`` replaces the usual one."""
    assert verdict.cause is not None
    origin = verdict.origin or Origin(OriginKind.COMPUTED, Site())
    site = origin.site
    rank = verdict.ranks[0] if verdict.ranks else 0
    when = [] if stage == "diagnose" else [f"step {step}"]
    if stage not in ("train", "diagnose"):
        when.append(stage)
    if several_ranks:
        when.append(f"rank {rank}")
    headline = _headline(verdict, origin, tree)
    device = next((weight.device.type for weight in tree.root.parameters()), "cpu")
    lines = [
        f"{', '.join(when)}: {headline}" if when else headline,
        " ".join(filter(None, [reason(verdict, origin, tree, position), verdict.remark])),
        _bug_report(origin) if verdict.cause is Cause.KERNEL else "",
        done,
        _usual_remedy(verdict, origin, tree),
        advice or _advice(verdict, action),
        _WITHOUT_TF32 if verdict.pins and (verdict.rounding or not origin.overflowed) and allows_tf32(device) else "",
    ]
    message = message_of(*lines)
    where = site.module, site.op, site.source
    return Incident(
        step, stage, verdict.phase, verdict.cause, *where, action, message, rank, *position, dict(verdict.pins)
    )


def _headline(verdict: Verdict, origin: Origin, tree: ModuleTree) -> str:
    half = origin.dtype if origin.in_half else "half-precision"
    gradient = " gradient" if verdict.phase == "backward" else ""
    where = "" if origin.site.module is None else f" in {module_in_words(origin.site, tree)}"
    if verdict.cause is Cause.PRECISION and origin.kind is OriginKind.RAISED:
        return f"an exception that only half precision causes{where}"
    if verdict.cause is Cause.PRECISION and origin.overflowed:
        return f"{half}{gradient} overflow{where}"
    headlines = {
        Cause.PRECISION: f"{origin.value}{gradient} from {half} rounding{where}",
        Cause.ROUNDING: f"a wrong result from {half} rounding{where}",
        Cause.KERNEL: f"the device computed {origin.dtype} wrongly{where}",
        Cause.TRANSIENT: f"a one-off {origin.value}{gradient}{where}",
        Cause.DATA: "non-finite data in the batch",
        Cause.OUTLIER: "an outlier among the batches",
        Cause.MATH: f"{origin.value}{gradient}{where}, in fp32 too",
        Cause.STATE: f"a non-finite weight or buffer{where}",
        Cause.DIVERGENCE: "the run has diverged",
        Cause.OPTIMIZER: f"the optimizer wrote non-finite values{where}",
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
    return "To fix it, normalise that input." if is_input_cast(origin, tree) and origin.overflowed else ""


def _advice(verdict: Verdict, action: Action) -> str:
    if verdict.pins:
        aim = "To make the pin permanent" if action is Action.PINNED else "To cure it"
        return f"{aim}: keep_in_fp32(model, {pins_as_code(verdict.pins)})"
    if verdict.fields:
        return "To fix it, use mixed precision, which does not cast the batch, or pass that field as integers."
    return _ADVICE.get(verdict.cause or Cause.UNKNOWN, "")
