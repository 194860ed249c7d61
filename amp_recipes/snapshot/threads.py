"""Whether other threads may be using what a restore would set back."""

import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType

from amp_recipes.snapshot.holders import is_guards_module, is_library_file

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


def pool_times() -> dict[int, int]:
    """Return the CPU time of each thread of a pool. Only Linux tells it; elsewhere they always seem to have run."""
    times = {}
    for thread in threading.enumerate():
        if getattr(getattr(thread, "_target", None), "__module__", None) in _POOLS and thread.native_id is not None:
            clock = ~thread.native_id << 3 | 6 if sys.platform == "linux" else None  # as pthread_getcpuclockid makes it
            with suppress(OSError):  # it has just ended
                times[thread.native_id] = time.perf_counter_ns() if clock is None else time.clock_gettime_ns(clock)
    return times


def run_users_code() -> bool:
    """Return whether another thread is inside the user's own code, as a library's service thread never is."""
    others = sys._current_frames()
    del others[threading.get_ident()]
    for top in others.values():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        is_joining = any(frame.f_code is threading.Thread.join.__code__ for frame in frames)
        if not is_joining and any(map(_is_users, frames)):
            return True
    return False


def _is_users(frame: FrameType) -> bool:
    return not (is_library_file(frame.f_code.co_filename) or is_guards_module(frame.f_globals.get("__name__") or ""))
