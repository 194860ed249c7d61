"""Check a stored state before anything is loaded from it."""

from collections.abc import Mapping
from typing import Any

from amp_recipes._stored import FORMAT_VERSION, upgraded

KEY = "amp_recipes"  # under which a checkpoint or a scaler's state holds the guard's


def checked_record(state: Any, holder: str, remedy: str) -> Mapping[str, Any]:
    """Return ``state`` in today's format. Raise a ValueError unless a run could have stored it.

    Args:
        holder: What to call it in the message.
        remedy: What the user can do without it.
    """
    from amp_recipes.run import schemas

    version = checked_version(state, holder, remedy)
    if version == 1:
        schemas.check(schemas.Format1, state, holder, remedy)
    if version in (1, 2):
        state = upgraded(state)
    schemas.check(schemas.State, state, holder, remedy)
    return state


def checked_version(state: Any, holder: str, remedy: str) -> Any:
    """Return the format version of ``state``. Raise a ValueError if it is one that this release cannot read."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and (version == 0 or version > FORMAT_VERSION):
        raise ValueError(
            f"{holder} has format version {version!r}, and this amp-recipes reads versions 1 to {FORMAT_VERSION}. "
            f"Upgrade amp-recipes, or {remedy}."
        )
    return version


def check_scaler(state: Any) -> None:
    from amp_recipes.run import schemas

    schemas.check(schemas.Scaler, state, "The scaler's state", "leave the state out")
