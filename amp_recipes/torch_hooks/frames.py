"""Keep stack frames from holding a step's tensors. Before Python 3.13, `f_locals` is a copy that stays in its frame."""

import inspect
import sys
import traceback
from types import FrameType


def id_of_self(frame: FrameType) -> int:
    variables = frame.f_locals
    found = id(variables.get("self"))
    # A fourth reference means that the code itself holds the copy, from locals().
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars:
            variables.pop(name, None)
    return found


def release_variables(error: BaseException) -> None:
    """Free what the traceback of ``error`` holds. It prints as before, but a debugger finds no variables in it."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables := frame.f_locals) is dict:
            variables.clear()
