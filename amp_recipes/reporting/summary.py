"""What a run that had incidents says at its end: what happened, every pin, and the lines that keep them."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from amp_recipes.incident import Action, Cause, Incident, Status
from amp_recipes.numerics.module_tree import Scope, as_scopes
from amp_recipes.precision.pins.serving import pins_after_merge
from amp_recipes.reporting.messages.phrases import as_text, counted, message_of, path_in_words, percent, pins_as_code

Kind = tuple[str, Cause, str | None, Action]  # stage, cause, module, action

CAUSE_TITLES = {
    Cause.PRECISION: "fails only in half precision",
    Cause.DATA: "NaN or inf in the batch",
    Cause.OUTLIER: "a gradient far beyond the recent ones",
    Cause.MATH: "fails in fp32 too",
    Cause.TRANSIENT: "a fault that did not repeat",
    Cause.KERNEL: "the device computed it wrongly",
    Cause.STATE: "the weights were already corrupt",
    Cause.OPTIMIZER: "the update corrupted the weights",
    Cause.ROUNDING: "finite, but rounded to a wrong result",
    Cause.DIVERGENCE: "the loss left its course",
    Cause.UNKNOWN: "not diagnosed",
}
_STAGES = {"train": "training", "validate": "validation", "sanity_check": "validation", "predict": "prediction"}
_MOST_KINDS = 8
_LARGE_SHARE = 0.1
_FEWEST_FOR_A_SHARE = 10  # so that one bad batch at the start is no alarm


@dataclass(frozen=True)
class Skips:
    """``skipped`` of ``total`` training batches. Both count each rank's batch as one."""

    skipped: int = 0
    total: int = 0

    @property
    def share(self) -> float:
        return self.skipped / self.total if self.total else 0.0

    @property
    def are_many(self) -> bool:
        return self.skipped >= _FEWEST_FOR_A_SHARE and self.share >= _LARGE_SHARE

    def __str__(self) -> str:
        were = "was" if self.skipped == 1 else "were"
        return f"{self.skipped} of {counted(self.total, 'training batch', 'es')} ({percent(self.share)}) {were} skipped"


@dataclass
class Usage:
    """How this run uses its guard.

    Attributes:
        call: The line that makes the guard, with ``{}`` in the place of further options.
        model: What the script calls the model that the paths are within.
        dtype: The name of the half-precision dtype in torch.
        half_weights: Whether the weights are held in it, or autocast brings it.
        pins_end: When the pins come off.
    """

    call: str = "AmpGuard({})"
    model: str = "model"
    device: str = "cuda"
    dtype: str = "float16"
    half_weights: bool = False
    pins_end: str = "now"


def kind_of(incident: Incident) -> Kind:
    return incident.stage, incident.cause, incident.module, incident.action


def describe_kind(kind: Kind, count: int) -> str:
    stage, cause, module, action = kind
    batches = counted(count, f"{_STAGES.get(stage, stage)} batch", "es")
    done = {
        Action.PINNED: f"{batches} cured by a pin",
        Action.RETRIED: f"{batches} run again",
        Action.SKIPPED: f"{batches} skipped",
        Action.REPORTED: f"{counted(count, 'report')} in {_STAGES.get(stage, stage)}",
        Action.STOPPED: "the run was stopped",
        Action.ROLLED_BACK: counted(count, "rollback"),
    }
    where = "" if module is None or cause is Cause.DATA else f", in {path_in_words(module)}"
    return f"{done[action]}: {CAUSE_TITLES[cause]}{where}"


def summarise(kinds: Counter[Kind], status: Status, skips: Skips, usage: Usage, log: str) -> str:
    lines = [describe_kind(*pair) for pair in kinds.most_common(_MOST_KINDS)]
    if len(kinds) > _MOST_KINDS:
        lines.append(f"and {len(kinds) - _MOST_KINDS} more kinds")
    heading = f"The run had {counted(kinds.total(), 'incident')}, kept in {log}:"
    notes = []
    if skips.share > 0:
        notes.append(f"{skips}.")
    if status.fp32_fields:
        fields = as_text(", ".join(status.fp32_fields))
        notes.append(f"The cast of the batch must leave {fields} in fp32, in serving too.")
    notes += _way_to_keep(as_scopes(status.fp32_modules), status.fp32_share, usage)
    return "\n".join([message_of(heading, *lines), *notes])


def _way_to_keep(pins: Mapping[str, Scope], share: float, usage: Usage) -> list[str]:
    if not pins:
        return []
    code = pins_as_code(pins)
    dtype = f"torch.{usage.dtype}"
    autocast = f"with torch.autocast({json.dumps(usage.device)}, {dtype}): ..."
    size = f" They hold {percent(share)} of its weights." if share > 0 else ""
    lines = [
        f"The pins come off the model {usage.pins_end}.{size}",
        "To train with them from the first step:",
        f"    {usage.call.format(f'fp32_modules={code}')}",
        "To serve the model in half precision:",
        "    from amp_recipes import keep_in_fp32",
        f"    keep_in_fp32({usage.model}, {code})",
        f"    {f'{usage.model}.to({dtype})' if usage.half_weights else autocast}",
    ]
    if merged := pins_after_merge(pins):
        lines += ["After PEFT's merge_and_unload(), pin it with:", f"    keep_in_fp32(merged, {pins_as_code(merged)})"]
    lines.append("For a part or a copy of that model, guard.fp32_modules_in(module) gives the paths.")
    if "own" in pins.values():
        lines.append('"own" pins the code of that module alone, and leaves its children in half precision.')
    if "" in pins:
        lines.append('"" is the model itself. If that pin was for code outside it, such as a loss, run that in fp32.')
    return lines
