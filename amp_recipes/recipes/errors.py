"""Mistakes that the user can mend, told without a traceback."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


class RecipeError(Exception):
    """The message is complete: it names the cause and the remedy."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid names, or all of them if none is near."""
    names = sorted(valid)
    if nearest := get_close_matches(name, names):
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from: {', '.join(names)}."
