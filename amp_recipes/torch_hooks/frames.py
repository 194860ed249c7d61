"""Keep stack frames from holding a step's tensors. Before Python 3.13, `f_locals` is a copy that stays in its frame."""

import dis
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def id_of_self(frame: FrameType) -> int:
    found = id(frame.f_locals.get("self"))
    _drop_copy(frame)
    return found


def name_of(value: object) -> str | None:
    """Return the variable that holds ``value``, in the nearest caller outside the guard that has one."""
    for variables in callers_variables():
        if names := [name for name, held in variables.items() if held is value]:
            return names[-1]
    return None


def callers_variables() -> Iterator[dict[str, Any]]:
    """Yield the variables that each caller outside the guard and torch sees, the nearest caller's first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("amp_recipes", "torch", "contextlib"):
            variables = frame.f_globals | dict(frame.f_locals)
            _drop_copy(frame)
            yield variables


def _drop_copy(frame: FrameType) -> None:
    variables = frame.f_locals
    # A fourth reference means that the code itself holds the copy, from locals().
    if type(variables) is dict and sys.getrefcount(variables) <= 3:
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars:
            variables.pop(name, None)


def is_from_raise_statement(error: BaseException) -> bool:
    """Whether Python code has raised it, by ``raise`` or ``assert``, and not an op."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def release_variables(error: BaseException) -> None:
    """Free what the traceback of ``error`` holds. It prints as before, but a debugger finds no variables in it."""
    traceback.clear_frames(error.__traceback__)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables := frame.f_locals) is dict:
            variables.clear()
