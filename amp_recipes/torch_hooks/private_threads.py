"""Private API of Python's threads."""

import sys
import threading
import time
from types import FrameType


def module_of_target(thread: threading.Thread) -> str | None:
    """Return the name of the module of the function that ``thread`` runs, if it was given one."""
    return getattr(getattr(thread, "_target", None), "__module__", None)


def cpu_time(native_id: int) -> int:
    """Return a thread's, or raise ``OSError`` if it has ended. Only Linux tells it; elsewhere the time always rises."""
    if sys.platform != "linux":
        return time.perf_counter_ns()
    return time.clock_gettime_ns(~native_id << 3 | 6)  # pthread_getcpuclockid's, which may crash if the thread is gone


def frames_of_others() -> list[FrameType]:
    """Return the innermost frame of each other thread."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return list(frames.values())
