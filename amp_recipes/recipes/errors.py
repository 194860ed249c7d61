"""What the recipes tell the user: notes, warnings, and mistakes that need no traceback."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches

from lightning.pytorch.utilities import rank_zero_only

TRACEBACK_VARIABLE = "AMP_RECIPES_TRACEBACK"
LONGEST_MESSAGE = 600

_log = logging.getLogger("amp_recipes.recipes")
inform = rank_zero_only(_log.info)
warn = rank_zero_only(_log.warning)


class RecipeError(Exception):
    """The message is complete: it names the cause and the remedy."""


def quoted(error: BaseException) -> str:
    """Another library's error, or the user's own, cut to a readable length."""
    text = str(error)
    if len(text) > LONGEST_MESSAGE:
        text = f"{text[:LONGEST_MESSAGE]} ..."
    return f"{type(error).__name__}: {text}\nSet {TRACEBACK_VARIABLE}=1 for the traceback."


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid names, or all of them if none is near."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names):
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from: {', '.join(names)}."
