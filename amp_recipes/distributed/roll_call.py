"""Let a rank that has raised find out where the others wait, without a collective.

The guard's own collectives are its *checks*. A rank that raises may go on to the next check only if all the others
come there too, after just the collectives that it has made itself. They cannot tell it, since they may be blocked in
one that it left out. So a thread of theirs answers for them, through the process group's store.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from amp_recipes.torch_hooks.private_ddp import collectives_by_group

_IDLE_SECONDS = 0.2  # a rank looks for a call only once it has been between the same two checks for this long
_ALERT_SECONDS = 0.005  # between looks, for the rest of a step in which there was a call
_PATIENCE_SECONDS = 120.0  # for a rank that neither arrives nor is seen to communicate
_GONE = "gone"
_CALL_KEY = "amp_recipes/call/{}"  # by the number of checks passed
_POSITION_KEY = "amp_recipes/position/{}"  # by rank

Counts = dict[str, int]  # of collectives, by the name of their process group


@dataclass(frozen=True)
class Position:
    """How far a rank has come.

    Attributes:
        checks: How many it has passed.
        counts: Its collectives since the last.
        joinable: The collectives of a wrapper among them: the counts before each, and what the wrapper calls it.
        stop: The kind of check at which it waits, if it does.
    """

    checks: int
    counts: Counts = field(default_factory=dict)
    joinable: list[tuple[Counts, Any]] = field(default_factory=list)
    stop: str | None = None


@dataclass
class _Stretch:
    """From one check to the next. All counts in it are the process's totals."""

    checks: int
    start: Counts
    joinable: list[tuple[Counts, Any]] = field(default_factory=list)
    at_check: tuple[Counts, str] | None = None


class RollCall:
    """One for each default process group. A healthy step only notes counts in it, and writes nothing to the store."""

    def __init__(self) -> None:
        self._stretch = _Stretch(0, {})
        self._lock = threading.Lock()  # for the store, which the thread must not use once the step is over
        self._posted: Position | None = None
        self._in_step = False
        self._listening = False
        self._alert = False
        self._in_checks = 0  # collectives

    def collectives_outside_checks(self) -> int:
        return sum(collectives_by_group().values()) - self._in_checks

    def begin_step(self) -> None:
        """Answer calls until :meth:`end_step`."""
        with self._lock:
            self._in_step = True
            if self._posted is not None and self._posted.stop == _GONE:  # the program has caught the error
                self._post(self._position())
            if not self._listening:
                self._listening = True
                threading.Thread(target=self._listen, name="amp-recipes roll call", daemon=True).start()

    def end_step(self) -> None:
        with self._lock:
            self._in_step = self._alert = False
        self._stretch.joinable.clear()  # an evaluation may make no check

    def note_joinable(self, name: Any) -> None:
        """Note that a wrapper is about to make a collective that another rank can join by ``name``, which is JSON."""
        if self._in_step:
            self._stretch.joinable.append((collectives_by_group(), name))

    @contextmanager
    def checking(self, kind: str) -> Iterator[None]:
        """Wrap a check, so that a rank that calls can learn that this one waits in it."""
        stretch = self._stretch
        before = collectives_by_group()
        stretch.at_check = (before, kind)
        try:
            yield
        finally:
            self._stretch = _Stretch(stretch.checks + 1, collectives_by_group())
            self._in_checks += sum(self._stretch.start.values()) - sum(before.values())

    def all_arrive(self, kind: str, join: Callable[[Any], None]) -> bool:
        """Return, after an exception, whether it is certain that all ranks make a check of this ``kind`` next.

        Args:
            join: Makes the collectives that another rank noted under a name, and in which it now waits.
        """
        self._alert = True
        with suppress(dist.DistError):  # the rank that holds the store may have left
            _store().set(_CALL_KEY.format(self._stretch.checks), "")
            if self._follow_others(kind, join):
                return True
        self.leave()
        return False

    def leave(self) -> None:
        """Post that this rank raises, so that another that has raised too does not wait for it."""
        with self._lock:
            self._in_step = False
            self._stretch.at_check = None
            self._post(Position(self._stretch.checks, stop=_GONE))

    def _follow_others(self, kind: str, join: Callable[[Any], None]) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with self._lock:
                self._stretch.at_check = (collectives_by_group(), kind)
                mine = self._position()
                self._post(mine)
            others = _positions_of_others(mine.checks)
            if any(other.stop not in (None, kind) for other in others):
                return False
            if leader := next((other for other in others if _is_ahead(other.counts, mine.counts)), None):
                if not self._catch_up(leader, mine, join):
                    return False
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif all(other.stop == kind and _is_level(other.counts, mine.counts) for other in others):
                return True
            else:
                time.sleep(_ALERT_SECONDS)
        return False

    def _catch_up(self, leader: Position, mine: Position, join: Callable[[Any], None]) -> bool:
        """Make the next collective that ``leader`` made, unless that is one of the step's own."""
        before = collectives_by_group()
        for counts, name in leader.joinable:
            if _is_level(counts, mine.counts):
                join(name)
                if collectives_by_group() != before:
                    return True
        return False

    def _position(self) -> Position:
        totals = collectives_by_group()  # first, so that what explains them has been noted by the time it is read
        stretch = self._stretch
        totals, stop = stretch.at_check or (totals, None)
        joinable = [(_since(stretch.start, counts), name) for counts, name in list(stretch.joinable)]
        return Position(stretch.checks, _since(stretch.start, totals), joinable, stop)

    def _post(self, position: Position) -> None:
        if position != self._posted and dist.is_initialized():
            with suppress(dist.DistError):
                _store().set(_POSITION_KEY.format(dist.get_rank()), json.dumps(asdict(position)))
                self._posted = position

    def _listen(self) -> None:
        last_seen = None
        while True:
            time.sleep(_ALERT_SECONDS if self._alert else _IDLE_SECONDS)
            with self._lock:
                if not self._in_step:
                    self._listening = False
                    return
                checks = self._stretch.checks
                with suppress(RuntimeError):  # the store is gone, or a new process group is being made
                    if (self._alert or checks == last_seen) and _store().check([_CALL_KEY.format(checks)]):
                        self._alert = True
                        self._post(self._position())
                last_seen = checks


_roll_calls: WeakKeyDictionary[Any, RollCall] = WeakKeyDictionary()


def roll_call() -> RollCall:
    """Return the roll call of the default process group, which all its guards share."""
    group = dist.group.WORLD
    if group not in _roll_calls:
        _roll_calls[group] = RollCall()
    return _roll_calls[group]


def _store() -> Any:
    group: Any = dist.group.WORLD
    return group.get_group_store()


def _positions_of_others(checks: int) -> list[Position]:
    """Read the other ranks' positions. One that has not answered since that many ``checks`` has done nothing more."""
    store = _store()
    unknown = Position(checks)
    positions = []
    for key in (_POSITION_KEY.format(rank) for rank in range(dist.get_world_size()) if rank != dist.get_rank()):
        position = Position(**json.loads(store.get(key))) if store.check([key]) else unknown
        positions.append(position if position.checks == checks or position.stop == _GONE else unknown)
    return positions


def _since(start: Counts, totals: Counts) -> Counts:
    return {group: total - start.get(group, 0) for group, total in totals.items()}


def _is_ahead(theirs: Counts, ours: Counts) -> bool:
    """Return whether they have made more collectives in a process group to which both ranks belong."""
    return any(theirs[group] > ours[group] for group in theirs.keys() & ours.keys())


def _is_level(theirs: Counts, ours: Counts) -> bool:
    return not (_is_ahead(theirs, ours) or _is_ahead(ours, theirs))
