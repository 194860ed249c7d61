"""Messages for the person who watches the run."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from amp_recipes.incident import Action, AuditReport, Incident, Status
from amp_recipes.reporting.messages.phrases import as_text, message_of, path_in_words, shortened
from amp_recipes.reporting.summary import Kind, Skips, Usage, describe_kind, kind_of, summarise

log = logging.getLogger("amp_recipes")

LOW_HEADROOM = 2.0
SHOWN_OF_A_KIND = 5
SHOWN_IN_ALL = 20
LONGEST_LIST = 8


class Console:
    """Shows incidents in full until they become a flood, and counts them from then on."""

    def __init__(self, *, name_ranks: bool) -> None:
        self._name_ranks = name_ranks
        self._all: Counter[Kind] = Counter()
        self._has_earlier = False  # incidents from before a resume, which this run's log may lack
        self._shown: Counter[Kind] = Counter()
        self._held_back: Counter[Kind] = Counter()
        self._next_reminder = 1  # incidents held back; grows tenfold, so a flood costs a handful of lines
        self._warned_modules: set[str] = set()
        self._share_told = 0.0  # of skipped batches, since the last summary

    def say(self, text: str) -> None:
        """Show a message, in which a newline is the only control character that keeps its meaning."""
        with _clear_of_progress_bars():
            log.warning("%s", "\n".join(map(as_text, text.split("\n"))))

    def skips(self, step: int, skips: Skips) -> None:
        """Give the share of skipped batches once it is large, and again whenever it has doubled."""
        if skips.are_many and skips.share >= 2 * self._share_told:
            self._share_told = skips.share
            self.say(message_of(f"step {step}: {skips} so far.", "The model learns nothing from those batches."))

    def resume(self, incidents: Iterable[Incident]) -> None:
        self._all = Counter(map(kind_of, incidents))
        self._has_earlier = bool(self._all)

    def incident(self, incident: Incident) -> None:
        kind = kind_of(incident)
        self._all[kind] += 1
        new_cause = all(cause != incident.cause for _, cause, _, _ in self._shown)
        if incident.action in (Action.PINNED, Action.STOPPED, Action.ROLLED_BACK):  # these change the run
            self._show(incident)
        elif new_cause or (self._shown[kind] < SHOWN_OF_A_KIND and self._shown.total() < SHOWN_IN_ALL):
            self._shown[kind] += 1
            self._show(incident)
        else:
            self._hold_back(kind, incident.step)

    def summarise(self, status: Status, skips: Skips, usage: Usage, log_path: str | None) -> None:
        """Sum up the incidents so far, if there were any, and start afresh."""
        if self._all:
            self.say(summarise(self._all, status, skips, usage, None if self._has_earlier else log_path))
        elif self._share_told:  # a batch that is lost to the loss scale is no incident
            self.say(f"{skips}.")
        self._share_told = 0.0
        self._all = Counter()
        self._shown = Counter()
        self._held_back = Counter()
        self._next_reminder = 1

    def audit(self, step: int, report: AuditReport) -> None:
        near = [path for path, room in report.headroom.items() if room < LOW_HEADROOM]
        new = sorted((path for path in near if path not in self._warned_modules), key=report.headroom.__getitem__)
        if not new:
            return
        self._warned_modules.update(new)
        lines = [f"{path_in_words(path)} {_nearness(report.headroom[path])}" for path in new]
        heading = f"step {step}: values are near the largest number that half precision holds"
        advice = "Nothing was changed. To keep a module in fp32 from the start, name it in fp32_modules."
        self.say(message_of(heading, *shortened(lines, LONGEST_LIST), advice))

    def _show(self, incident: Incident) -> None:
        needs_rank = self._name_ranks and f"rank {incident.rank}" not in incident.message
        self.say(f"rank {incident.rank}, {incident.message}" if needs_rank else incident.message)

    def _hold_back(self, kind: Kind, step: int) -> None:
        self._held_back[kind] += 1
        count = self._held_back.total()
        if count < self._next_reminder:
            return
        self._next_reminder *= 10
        if count == 1:
            self.say(
                f"step {step}: incidents keep coming. Repeats are still handled and logged, but only counted here."
            )
        else:
            most = describe_kind(*self._held_back.most_common(1)[0])
            self.say(f"step {step}: {count} more incidents so far, among them {most}")


def _nearness(headroom: float) -> str:
    return f"reached {1 / headroom:.0%} of it" if headroom >= 1 else "went past it"


@contextmanager
def _clear_of_progress_bars() -> Iterator[None]:
    """Make what is logged inside appear above a tqdm or Rich bar, not through it."""
    with ExitStack() as stack:
        if (tqdm := sys.modules.get("tqdm")) is not None:  # a launched program need not have it
            stack.enter_context(tqdm.tqdm.external_write_mode())
        # Rich makes room only for writes to its stand-ins for sys.stdout and sys.stderr. A handler made
        # earlier (Hydra's, basicConfig's) still holds the real stream.
        for handler in (*log.handlers, *logging.getLogger().handlers):
            for stand_in in (sys.stdout, sys.stderr):
                real = getattr(stand_in, "rich_proxied_file", None)
                if real is not None and isinstance(handler, logging.StreamHandler) and handler.stream is real:
                    handler.setStream(stand_in)
                    stack.callback(handler.setStream, real)
        yield
