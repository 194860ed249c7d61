"""Keep Ctrl-C from landing in the middle of a change to the model."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

LONGEST_WAIT = 3.0  # seconds


@contextmanager
def deferred() -> Iterator[None]:
    """Deliver a Ctrl-C when the block has ended, after a few seconds, or with a second one: whichever comes first."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    timers: list[threading.Timer] = []

    def wait(number: int, frame: FrameType | None) -> None:
        if timers:
            timers.pop().cancel()
            handler(number, frame)
        else:
            timers.append(threading.Timer(LONGEST_WAIT, signal.raise_signal, [number]))
            timers[0].start()

    signal.signal(signal.SIGINT, wait)
    try:
        yield
    finally:
        replaced_by = signal.signal(signal.SIGINT, handler)
        if replaced_by is not wait:  # the block has set a handler of its own
            signal.signal(signal.SIGINT, replaced_by)
        if timers:
            wait(signal.SIGINT, None)
