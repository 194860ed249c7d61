"""Change a setting of the whole process for a while, safely beside other threads that do the same."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch


class ProcessSetting:
    """Undoes the changes of one setting in the reverse of their order, whichever thread finishes first.

    A change that ends below a later one lasts until that one ends too, since the later one has saved its value.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open: dict[object, list[ExitStack]] = {}  # for each change, oldest first, what its end must undo

    @contextmanager
    def changed_by(self, change: AbstractContextManager[Any]) -> Iterator[None]:
        key = object()
        undo = ExitStack()
        with self._lock:
            undo.enter_context(change)
            self._open[key] = [undo]
        try:
            yield
        finally:
            with self._lock:
                self._end(key)

    def _end(self, key: object) -> None:
        keys = list(self._open)
        later = keys[keys.index(key) + 1 :]
        due = self._open.pop(key)
        if later:
            self._open[later[0]].extend(due)
            return
        for undo in due:
            undo.close()


_STANCE = ProcessSetting()


def without_compiling() -> AbstractContextManager[None]:
    """Run compiled code eagerly. torch has one such switch for all threads."""
    return _STANCE.changed_by(_eager_stance())


@contextmanager
def _eager_stance() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):  # which takes effect when it is called, not when it is entered
        yield


_this_thread = threading.local()  # .is_quiet


class _MatchesInQuietThread(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_this_thread, "is_quiet", False)


class _WarningOfQuietThread(Warning, metaclass=_MatchesInQuietThread):
    """A filter's category that matches every warning of a thread inside `without_warnings`, and no other."""


@contextmanager
def without_warnings() -> Iterator[None]:
    """Ignore this thread's warnings. With ``catch_warnings``, two threads can leave all warnings off for good."""
    entry = ("ignore", None, _WarningOfQuietThread, None, 0)
    filters: Any = warnings.filters
    was_quiet = getattr(_this_thread, "is_quiet", False)
    filters.insert(0, entry)  # `simplefilter` would merge it with another thread's
    _this_thread.is_quiet = True
    try:
        yield
    finally:
        _this_thread.is_quiet = was_quiet
        with suppress(ValueError):  # the code inside has reset the filters
            filters.remove(entry)
