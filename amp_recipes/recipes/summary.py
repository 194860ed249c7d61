"""Say how a run went, or how the runs of a comparison did."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from amp_recipes.recipes.run import Result
from amp_recipes.reporting.history import FILE_PATTERN
from amp_recipes.reporting.messages.phrases import shortened

LONGEST_LIST = 4


def summary(result: Result) -> str:
    lost = f"{result.lost_steps} of {result.steps}"
    if result.first_bad_loss is not None:
        lost += f"; the loss was first non-finite at step {result.first_bad_loss}"
    kinds = Counter(f"{incident.action.replace('_', ' ')} ({incident.cause})" for incident in result.incidents)
    rows = {
        result.metric or "metric": _score([result]),
        "steps lost": lost,
        "incidents": ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "none recorded",
        "modules pinned": _pinned([result]),
        "time": _time([result]),
        "dashboard": f"tensorboard --logdir {shlex.quote(str(result.directory))}",
    }
    if any(result.directory.glob(FILE_PATTERN)):
        rows["report"] = f"amp-recipes report {shlex.quote(str(result.directory))}"
    width = max(map(len, rows))
    lines = [f"  {name:<{width}}  {value}" for name, value in rows.items()]
    return "\n".join(["", "Summary", *lines, *_fault_note([result]), _ending(result)])


def table(results: Mapping[str, Sequence[Result]]) -> str:
    """Markdown, which reads well in a terminal too. Several seeds give a mean, and the range in brackets."""
    everything = [result for runs in results.values() for result in runs]
    metric = next((result.metric for result in everything if result.metric), "metric")
    rows = [["run", metric, "steps lost", "modules pinned", "time", "ended"]]
    for name, runs in results.items():
        lost = f"{fmean(run.lost_steps for run in runs):.0f} of {fmean(run.steps for run in runs):.0f}"
        rows.append([name, _score(runs), lost, _pinned(runs), _time(runs), _endings(runs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join(["", *lines, *_fault_note(everything)])


def _score(runs: Sequence[Result]) -> str:
    if not any(run.has_score for run in runs):
        return "not measured"
    scores = [run.score for run in runs]
    mean = fmean(scores)
    if len(scores) == 1 or not math.isfinite(mean):
        return f"{mean:#.4g}"
    return f"{mean:#.4g} ({min(scores):#.4g} to {max(scores):#.4g})"


def _pinned(runs: Sequence[Result]) -> str:
    paths = list(dict.fromkeys(path or '""' for run in runs for path in run.fp32_modules))
    return ", ".join(shortened(paths, LONGEST_LIST)) or "none"


def _time(runs: Sequence[Result]) -> str:
    return f"{fmean(run.seconds for run in runs):.0f} s ({fmean(run.cpu_seconds for run in runs):.0f} s of CPU)"


def _endings(runs: Sequence[Result]) -> str:
    counts = Counter(run.ending for run in runs)
    return next(iter(counts)) if len(counts) == 1 else ", ".join(f"{n} {ending}" for ending, n in counts.items())


def _ending(result: Result) -> str:
    if result.stop:
        return f"The guard stopped the run. {result.stop.message.splitlines()[0]}"
    if result.non_finite:
        return f"The run ended with NaN or inf in {', '.join(result.non_finite)}."
    return "No NaN or inf."


def _fault_note(runs: Sequence[Result]) -> list[str]:
    faults = [run.fault for run in runs if run.fault is not None]
    if not faults:
        return []
    struck = any(getattr(fault, "strikes", None) or getattr(fault, "hits", None) for fault in faults)
    return [f"{faults[0]} {'fault=none removes it.' if struck else 'It never struck in this process.'}"]
