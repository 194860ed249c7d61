"""Change a setting of the whole process for a while, safely beside other threads that do the same."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any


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
