"""What a line of the incident log may hold. Only readers import this, since pydantic is slow to load."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, Strict, ValidationError

from amp_recipes.incident import Action, Cause, Incident, Phase
from amp_recipes.numerics.module_tree import Scope


class _Line(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    format_version: PositiveInt
    step: NonNegativeInt
    stage: str
    phase: Phase
    cause: Annotated[Cause, Strict(False)]
    module: str | None
    op: str | None
    source: str | None
    action: Annotated[Action, Strict(False)]
    message: str
    rank: NonNegativeInt = 0
    # Format 1 lacks the rest.
    epoch: NonNegativeInt | None = None
    batch_index: NonNegativeInt | None = None
    pins: dict[str, Scope] = {}
    # Format 2 lacks the rest.
    time: str | None = None
    run: str | None = None
    advice: str = ""
    figures: dict[str, float] = {}


def incident_from(fields: dict[str, Any]) -> Incident:
    """Return the incident that a line's fields describe, or raise a ValueError that names the first wrong one."""
    try:
        line = dict(_Line.model_validate(fields))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise ValueError(f"{'.'.join(map(str, first['loc'])):.80}: {first['msg']}") from None
    del line["format_version"]
    return Incident(**line)
