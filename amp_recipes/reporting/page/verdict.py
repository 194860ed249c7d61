"""What a run came to, and the one thing to do about it."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from amp_recipes.incident import Action, Cause, Incident
from amp_recipes.reporting.console import LOW_HEADROOM
from amp_recipes.reporting.history import MODEL, History, full_name
from amp_recipes.reporting.incident_log import FILE_NAME
from amp_recipes.reporting.messages.phrases import counted, path_in_words, percent, pins_as_code
from amp_recipes.reporting.page.folder import Run
from amp_recipes.reporting.summary import Skips

Tone = Literal["good", "warning", "bad"]

DONE = {
    Action.STOPPED: "stopped the run",
    Action.REPORTED: "only reported",
    Action.PINNED: "cured",
    Action.ROLLED_BACK: "rolled back",
    Action.SKIPPED: "skipped",
    Action.RETRIED: "run again",
}
_OPENINGS: dict[Action, tuple[Tone, str]] = {  # the most urgent first
    Action.STOPPED: ("bad", "Stopped"),
    Action.REPORTED: ("bad", "Not cured"),
    Action.PINNED: ("good", "Cured"),
    Action.ROLLED_BACK: ("warning", "Rolled back"),
    Action.SKIPPED: ("warning", "Skipped"),
    Action.RETRIED: ("good", "Recovered"),
}
_WHEN = re.compile(r"((?:step|Call|rank) \d+[^:]*): ")
_INTERRUPTS = (None, "KeyboardInterrupt", "SystemExit", "SIGTERMException", "NumericsError")
_MUCH_UNDERFLOW = 0.5
_KEEP_PINS = "Apply the pins wherever this model runs in half precision without the guard."
_OUTSIDE = 'The pin "" then covers only the model\'s own methods: compute a loss outside them in fp32 yourself.'
_LOCATE = "Save the batch with save_batches=1, and give it to amp_recipes.diagnose."


@dataclass(frozen=True)
class Verdict:
    """``code`` belongs to ``to_do``."""

    tone: Tone
    headline: str
    reason: str
    to_do: str
    code: str = ""


def verdict_on(run: Run) -> Verdict:
    if run.lost_incidents and not run.incidents:
        reason = f"The run had {counted(run.lost_incidents, 'incident')}, but its log is missing or damaged."
        to_do = f"Put the run's {FILE_NAME} into this folder, or read the messages in the run's own output."
        return Verdict("bad", "Unknown: the incidents cannot be read", reason, to_do)
    incident = _leading(run)
    error = next((part.error for part in run.parts[-1:] if part.error not in _INTERRUPTS), None)
    if error is not None and (incident is None or incident.action is not Action.STOPPED):
        return _after_error(run, error)
    if incident is None:
        return _without_incidents(run)
    tone, opening = _OPENINGS[_outcome_of(incident)]
    if incident.action is Action.SKIPPED and skips_of(run).are_many:
        tone = "bad"
    headline, *lines = [line.strip() for line in incident.message.split("\n")]
    reason = " ".join(lines[: 2 if incident.action is Action.STOPPED else 1])  # the second says why it stopped
    if when := _WHEN.match(headline):
        headline = headline[when.end() :]
        reason = f"{when[1][0].upper()}{when[1][1:]} · {reason}"
    return Verdict(tone, f"{opening}: {headline}", reason, *_to_do(run, incident, lines))


def tally(run: Run) -> str:
    counts = Counter(incident.action for incident in run.incidents)
    kinds = ", ".join(f"{counts[action]:,} {words}" for action, words in DONE.items() if counts[action])
    if not kinds:
        return ""
    lost = f" The log lacks {run.lost_incidents:,} more." if run.lost_incidents else ""
    return f"{counted(len(run.incidents), 'incident')}: {kinds}.{lost}"


def skips_of(run: Run) -> Skips:
    """A guard's totals include those from before a resume."""
    part = max(run.parts, key=lambda each: each.batches, default=History())
    return Skips(part.skipped_batches, part.batches)


def pins_of(run: Run) -> dict[str, dict[str, str]]:
    """Return the pins at the end of the run, by the name of their model."""
    pins: dict[str, dict[str, str]] = {}
    recorded = {part.run for part in run.parts}
    for incident in run.incidents:
        if incident.action is Action.PINNED and incident.run not in recorded:
            pins.setdefault(MODEL, {}).update(incident.pins or _pins_in_words(incident))
    for part in run.parts:
        for name, own in part.pins.items():  # each rank of a launched program finds its own
            pins[name] = (pins.get(name, {}) if part.launch else {}) | own
        for path, scope in part.companion_pins.items():
            name, _, inner = path.partition(".")
            pins.setdefault(name, {})[inner] = scope
    return {name: own for name, own in pins.items() if own}


def _pins_in_words(incident: Incident) -> dict[str, str]:
    """A log of format 1 has them only in the message, as a list or a dict of JSON."""
    _, _, code = incident.message.partition("keep_in_fp32(model, ")
    return {path: scope or "all" for path, scope in re.findall(r'"([^"]*)"(?:: "(own|all)")?', code.partition("\n")[0])}


def _outcome_of(incident: Incident) -> Action:
    """A repair of the optimizer's state is logged as reported, since it neither pins nor runs anything again."""
    is_repair = incident.phase == "update" and incident.cause is Cause.ROUNDING and incident.module is None
    return Action.RETRIED if is_repair and incident.action is Action.REPORTED else incident.action


def _leading(run: Run) -> Incident | None:
    """Return the incident that matters most: the first of the commonest kind, among those of the most urgent action."""
    trained = [part for part in run.parts if part.last_step is not None]
    resumed_at = trained[-1].started if trained and trained[-1].continues else None
    incidents = [
        incident
        for incident in run.incidents
        if not (incident.action is Action.STOPPED and resumed_at and (incident.time or "") < resumed_at)
    ]
    order = list(_OPENINGS)
    if skips_of(run).are_many:
        order.insert(1, Action.SKIPPED)
    for action in order:
        if found := [incident for incident in incidents if _outcome_of(incident) is action]:
            causes = Counter(incident.cause for incident in found)
            if len(causes) > 1:
                del causes[Cause.UNKNOWN]  # another may explain it
            cause = Cause.DIVERGENCE if Cause.DIVERGENCE in causes else causes.most_common(1)[0][0]
            return next(incident for incident in found if incident.cause is cause)
    return None


def _to_do(run: Run, incident: Incident, lines: list[str]) -> tuple[str, str]:
    if incident.action is Action.PINNED and (pins := pins_of(run)):
        return _keeping(pins)
    if incident.pins:
        return "Run this in fp32:", _as_code({MODEL: dict(incident.pins)})
    if incident.advice:
        return incident.advice, ""
    if incident.cause is Cause.UNKNOWN and incident.stage == "train":
        return _LOCATE, ""
    if incident.action in (Action.PINNED, Action.RETRIED) and incident.time:
        return "Keep the guard on this run: without it the fault comes back.", ""
    return (lines[-1] if lines else _LOCATE), ""  # a message ends with its advice, or with why there is none


def _keeping(pins: dict[str, dict[str, str]]) -> tuple[str, str]:
    outside = _OUTSIDE if any("" in own for own in pins.values()) else ""
    return f"{_KEEP_PINS} {outside}".strip(), _as_code(pins)


def _as_code(pins: dict[str, dict[str, str]]) -> str:
    return "\n".join(f"amp_recipes.keep_in_fp32({name}, {pins_as_code(own)})" for name, own in pins.items())


def _after_error(run: Run, error: str) -> Verdict:
    """An incident may be its cause, as when the program asserts that its loss is finite."""
    reason = "The guard had recorded no incident."
    if run.incidents:
        last = run.incidents[-1].message.partition("\n")[0]
        reason = f'The last incident before it was "{last}".'
    return Verdict("bad", f"The run ended with {error}", reason, "Read its traceback, in the run's own output.")


def _without_incidents(run: Run) -> Verdict:
    if skips_of(run).are_many:
        to_do = "Leave replay on, so that such a batch runs again at a lower scale; or train in bf16."
        return Verdict("bad", "Many batches were lost to the loss scale", f"{skips_of(run)}.", to_do)
    lost = next((part.grad_underflow for part in reversed(run.parts) if part.grad_underflow is not None), 0.0)
    if lost >= _MUCH_UNDERFLOW:
        reason = f"At the latest audit, fp16 rounded {percent(lost)} of the gradient values to zero."
        return Verdict("warning", "No NaN, but the gradients underflow", reason, "Raise the loss scale, or use bf16.")
    pinned = {full_name(name, path) for name, own in pins_of(run).items() for path in own}
    rooms = [
        (bits, column.last_step, module)
        for part in run.parts
        for column in part.columns
        for module, bits in zip(part.modules, column.headroom, strict=False)
        if bits is not None and module not in pinned
    ]
    bits, step, module = min(rooms, default=(None, 0, ""))
    if bits is not None and 2.0 ** min(bits, 64) < LOW_HEADROOM:
        reason = f"By step {step} its values had reached {2.0**-bits:.0%} of the largest number that its dtype holds."
        to_do = "Keep the guard on, which pins it if it overflows. To run without the guard, give it to keep_in_fp32."
        return Verdict("warning", f"No incident, but {path_in_words(module)} is near overflow", reason, to_do)
    reason = "The guard found no NaN, no inf and no divergence."
    if any(part.launch for part in run.parts):
        reason = "The guard found no NaN and no inf. The launcher notices a diverging loss only in a Trainer."
    if pins := pins_of(run):
        return Verdict("good", "Healthy, with its pins", reason, *_keeping(pins))
    return Verdict("good", "Healthy: no incident", reason, "Nothing.")
