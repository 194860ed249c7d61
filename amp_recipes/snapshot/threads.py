"""Whether other threads may be using what a restore would set back."""

import sys
import threading
import traceback
from types import FrameType

from amp_recipes.snapshot.holders import is_guards_module, is_library_file

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


def run_users_code(*, or_wait_for_it: bool = False) -> bool:
    """Return whether another thread is inside the user's own code, as a library's service thread never is.

    Args:
        or_wait_for_it: Whether a pool's idle worker counts, which may just have run some.
    """
    others = sys._current_frames()
    del others[threading.get_ident()]
    for top in others.values():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        if any(frame.f_code is threading.Thread.join.__code__ for frame in frames):
            continue
        if any(map(_is_users, frames)):
            return True
        if or_wait_for_it and any(frame.f_globals.get("__name__") in _POOLS for frame in frames):
            return True
    return False


def _is_users(frame: FrameType) -> bool:
    return not (is_library_file(frame.f_code.co_filename) or is_guards_module(frame.f_globals.get("__name__") or ""))
