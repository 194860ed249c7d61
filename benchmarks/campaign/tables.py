"""The campaign's results as Markdown tables, aligned so that they read in a terminal too."""

from collections import Counter
from collections.abc import Sequence

from benchmarks.campaign.hardships import KINDS
from benchmarks.campaign.judge import APART, HARMLESS, HEALTHY, Judgement
from benchmarks.campaign.twins import Comparison

_MISHANDLED = ("non-finite state", "wrong state", "wrong handling", "hang", "crash")
_MISSES = {  # each column, and the findings that keep a run out of it
    "cause": {"wrong cause"},
    "and place": {"wrong cause", "wrong module", "wrong rank"},
    "or listed": {"wrong cause", "module not listed"},
}


def _markdown(rows: Sequence[Sequence[object]]) -> str:
    """The first row holds the headings, and the first column the names."""
    cells = [[str(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fault_row(name: str, runs: Sequence[Judgement]) -> list[object]:
    row: list[object] = [name, len(runs), sum(not run.findings.keys().isdisjoint(_MISHANDLED) for run in runs)]
    for misses in _MISSES.values():
        right = sum(run.findings.keys().isdisjoint({*misses, "hang", "crash"}) for run in runs)
        row.append("-" if name in (HARMLESS, HEALTHY) else f"{right / len(runs):.1%}")
    return row


def fault_table(runs: Sequence[Judgement]) -> str:
    locatable = sorted({run.row for run in runs} - {HEALTHY, HARMLESS, *APART})
    groups = {
        **{row: [row] for row in locatable},
        "**all of the above**": locatable,
        **{row: [row] for row in APART},
        "**all faults that do harm**": [*locatable, *APART],
        HARMLESS: [HARMLESS],
        HEALTHY: [HEALTHY],
    }
    rows: list[Sequence[object]] = [["simulated fault", "runs", "mishandled", *_MISSES]]
    for name, members in groups.items():
        if found := [run for run in runs if run.row in members]:
            rows.append(_fault_row(name, found))
    counts = Counter(finding for run in runs for finding in run.findings)
    lines = [
        _markdown(rows),
        "",
        f"Mishandled: {', '.join(f'{finding} {counts[finding]}' for finding in _MISHANDLED)}.",
        f"Runs on several ranks: {sum(run.setup.ranks > 1 for run in runs)}.",
        f"Healthy runs with an incident: {counts['false incident']}.",
    ]
    return "\n".join(lines)


def _twin_row(name: str, comparisons: Sequence[Comparison]) -> list[object]:
    ended = [(each.guarded, each.unguarded) for each in comparisons if each.guarded and each.unguarded]
    return [
        name,
        len(comparisons),
        sum(unguarded.is_ruined for _, unguarded in ended),
        sum(guarded.is_ruined for guarded, _ in ended),
        sum(guarded.stop is not None for guarded, _ in ended),
        sum(unguarded.is_clearly_worse_than(guarded) for guarded, unguarded in ended),
        sum("worse" in each.findings for each in comparisons),
    ]


def twin_table(comparisons: Sequence[Comparison]) -> str:
    headings = ["simulated data", "pairs", "ruined unguarded", "ruined guarded", "stopped", "better", "worse"]
    rows: list[Sequence[object]] = [headings]
    for kind in KINDS:
        if found := [each for each in comparisons if each.hardship.kind == kind]:
            rows.append(_twin_row(kind, found))
    rows.append(_twin_row("**all**", comparisons))
    counts = Counter(finding for each in comparisons for finding in each.findings)
    lines = [
        _markdown(rows),
        "",
        f"Guarded runs that went on with a non-finite weight: {counts['non-finite weight']}.",
        f"Hangs: {counts['hang']}. Crashes: {counts['crash']}.",
    ]
    return "\n".join(lines)
