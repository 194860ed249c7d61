"""What a run that had incidents says at its end: what happened, and at most one thing to do."""

import os
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from torch import nn

from amp_recipes.incident import Action, Cause, Incident, Status
from amp_recipes.reporting.messages.phrases import as_text, counted, message_of, path_in_words, percent, pins_as_code

Kind = tuple[str, Cause, str | None, Action]  # stage, cause, module, action
Saves = Literal["pretrained", "adapter", "state_dict"]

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
    Cause.DIVERGENCE: "the loss diverged",
    Cause.UNKNOWN: "not diagnosed",
}
_STAGES = {"train": "training", "validate": "validation", "sanity_check": "validation", "predict": "prediction"}
_MOST_KINDS = 8
_LARGE_SHARE = 0.1
_FEWEST_FOR_A_SHARE = 10  # so that one bad batch at the start is no alarm
_LOAD = "call amp_recipes.load_pins(model, folder)"
_AFTER_SAVING = {
    "pretrained": "save_pretrained saves a model that loads in fp32, which needs no pins. A bare state_dict has none. "
    f"To run a loaded model in half precision, {_LOAD}.",
    "adapter": "A merged model is saved to load in fp32, which needs no pins. An adapter or a bare state_dict loads "
    f"without them: in half precision, {_LOAD}.",
    "checkpoint": "Weights that are loaded without a guard have no pins. To run them in half precision, "
    f"{_LOAD} with the checkpoint's folder.",
    "state_dict": "A state_dict has no pins. Beside it, call amp_recipes.save_pins(model, folder), for load_pins.",
}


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
    """How this run's model is saved.

    Attributes:
        saves: What the model's own way of saving writes.
        host_writes_pins: Whether the host's checkpoints get the pins' file.
    """

    saves: Saves = "state_dict"
    host_writes_pins: bool = False


def how_it_saves(model: nn.Module) -> Saves:
    if not hasattr(type(model), "save_pretrained"):
        return "state_dict"
    return "adapter" if hasattr(model, "peft_config") else "pretrained"


def kind_of(incident: Incident) -> Kind:
    is_of_no_batch = incident.phase == "update" and incident.cause is Cause.ROUNDING
    return "update" if is_of_no_batch else incident.stage, incident.cause, incident.module, incident.action


def describe_kind(kind: Kind, count: int) -> str:
    stage, cause, module, action = kind
    if stage == "update" and action is not Action.STOPPED:
        if module is None:
            return f"{counted(count, 'repair')} of the optimizer's state"
        done_to_it = counted(count, "cure" if action is Action.PINNED else "report")
        return f"{done_to_it}: updates were rounded away, in {path_in_words(module)}"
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


def summarise(kinds: Counter[Kind], status: Status, skips: Skips, usage: Usage, log: str | None) -> str:
    """``log`` is the path of the incident log, if that holds all the incidents."""
    lines = [describe_kind(*pair) for pair in kinds.most_common(_MOST_KINDS)]
    if len(kinds) > _MOST_KINDS:
        lines.append(f"and {len(kinds) - _MOST_KINDS} more kinds")
    heading = f"The run had {counted(kinds.total(), 'incident')}, kept in {log or 'guard.incidents'}:"
    notes = []
    if skips.share > 0:
        notes.append(f"{skips}.")
    if status.fp32_fields:
        fields = as_text(", ".join(status.fp32_fields))
        notes.append(f"Only the guard keeps {fields} from the cast of the batch to half precision.")
    if status.fp32_modules:
        notes += _about_pins(status, usage)
    if log is not None:
        notes.append(way_to_report(os.path.dirname(log)))
    return "\n".join([message_of(heading, *lines), *notes])


def way_to_report(directory: str) -> str:
    return as_text(f"For a page to look at or send on: amp-recipes report {shlex.quote(directory)}")


def _about_pins(status: Status, usage: Usage) -> list[str]:
    size = f", {percent(status.fp32_share)} of its weights" if status.fp32_share > 0 else ""
    saved_as = "checkpoint" if usage.saves == "state_dict" and usage.host_writes_pins else usage.saves
    kept = f"The pins stay on the model: {pins_as_code(status.fp32_modules)}{size}."
    if "" in status.fp32_modules:
        kept += ' Without the guard, "" covers only the model\'s own methods.'
    return [kept, _AFTER_SAVING[saved_as]]
