"""Whether other threads may be using what a restore would set back."""

import threading
import traceback
from contextlib import suppress
from types import FrameType

from amp_recipes.snapshot.holders import is_guards_module, is_library_file
from amp_recipes.torch_hooks import private_threads

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


def pool_times() -> dict[int, int]:
    """Return the CPU time of each thread of a pool."""
    times = {}
    for thread in threading.enumerate():
        if private_threads.module_of_target(thread) in _POOLS and thread.native_id is not None:
            with suppress(OSError):  # it has just ended
                times[thread.native_id] = private_threads.cpu_time(thread.native_id)
    return times


def run_users_code() -> bool:
    """Return whether another thread is inside the user's own code, as a library's service thread never is."""
    for top in private_threads.frames_of_others():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        is_joining = any(frame.f_code is threading.Thread.join.__code__ for frame in frames)
        if not is_joining and any(map(_is_users, frames)):
            return True
    return False


def _is_users(frame: FrameType) -> bool:
    return not (is_library_file(frame.f_code.co_filename) or is_guards_module(frame.f_globals.get("__name__") or ""))
