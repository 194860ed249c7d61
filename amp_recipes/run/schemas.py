"""What each stored field may hold. Only reading a stored state imports this, so a guard runs without pydantic."""

import reprlib
from dataclasses import is_dataclass
from numbers import Integral
from types import NoneType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictFloat, StrictStr
from torch import Tensor
from typing_extensions import NotRequired, TypedDict  # noqa: UP035  (pydantic needs these before Python 3.12)

from amp_recipes.divergence.loss_history import LossHistory
from amp_recipes.incident import Cause, Incident
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.run.run_state import HISTORIES, PLAIN_FIELDS, RunState

_FROM_NUMPY = BeforeValidator(lambda n: int(n) if isinstance(n, Integral) and not isinstance(n, int) else n)
_COUNT = Annotated[int, Field(strict=True, ge=0), _FROM_NUMPY]
_SIZE = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
_PINS = dict[StrictStr, Scope]
_FIGURES = dict[StrictStr, StrictFloat]
_TENSORS = dict[StrictStr, pydantic.InstanceOf[Tensor]]
_KEYED_BY_DATA = {
    "fp32_modules",
    "companion_pins",
    "pins",
    "figures",
    "causes",
    "skipped_in_a_row",
    "masters",
    "remainders",
    "optimizer_state",
    "tensors",
}


def _fields(extra: Any = "ignore", /, **fields: Any) -> Any:
    return pydantic.with_config({"extra": extra})(TypedDict("Fields", fields))  # type: ignore[operator]


def _like(kind: Any, **overrides: Any) -> Any:
    """Return the strict form of an annotation. A dataclass is stored as a dict with all its fields."""
    if is_dataclass(kind):
        return _fields("forbid", **{name: _like(hint) for name, hint in get_type_hints(kind).items()} | overrides)
    if NoneType in get_args(kind):
        return _like(get_args(kind)[0]) | None
    if get_origin(kind) in (list, dict):
        return get_origin(kind)[tuple(map(_like, get_args(kind)))]
    return {int: _COUNT, float: StrictFloat, bool: StrictBool, str: StrictStr}.get(kind, kind)


def _needs(field: str, other: str) -> AfterValidator:
    def validate(losses: dict[str, Any]) -> dict[str, Any]:
        if losses[other] and losses[field] in (None, []):
            raise ValueError(f".{field} must be filled, since {other} is; got {losses[field]}")
        return losses

    return AfterValidator(validate)


_LOSSES = _fields("forbid", first=_SIZE | None, latest=list[_SIZE])
Format1 = _fields(losses=Annotated[_LOSSES, _needs("first", "latest")])
Scaler = _fields(  # a subclass of GradScaler may store more, and factors of 1 make a static scale
    scale=_SIZE,  # zero has collapsed, which a resume mends
    growth_factor=Annotated[_SIZE, Field(ge=1)],
    backoff_factor=Annotated[_SIZE, Field(gt=0, le=1)],
    growth_interval=Annotated[_COUNT, Field(ge=1)],
    _growth_tracker=_COUNT,
)
_HINTS = {name: _like(hint) for name, hint in get_type_hints(RunState).items() if name in (*PLAIN_FIELDS, *HISTORIES)}
_REST = _fields(states=dict, settings=list[list[dict]], step=_COUNT, rates=list[_SIZE])
_STRICTER = {
    "incidents": list[_like(Incident, pins=_PINS, figures=_FIGURES)],  # type: ignore[misc]
    "causes": dict[Cause, _COUNT],
    "loss_scale": Scaler | None,
    "scale_history": list[tuple[_COUNT, _SIZE]],
    "until_audit": Annotated[pydantic.StrictInt, _FROM_NUMPY],  # negative while skipped batches put an audit off
    "course": Annotated[_like(LossHistory), _needs("recent", "first")],
}
State = _fields(
    format_version=_COUNT,
    **_HINTS | _STRICTER,
    restore_point=NotRequired[_fields(tensors=_TENSORS, rest=_REST)],
    step=NotRequired[_COUNT],  # this and the next three are a plain loop's
    masters=NotRequired[_TENSORS],
    remainders=NotRequired[_TENSORS],
    optimizer_state=NotRequired[dict[StrictStr, _TENSORS]],
)


def check(schema: Any, state: Any, holder: str, remedy: str) -> None:
    """Raise a ValueError that names the first wrong field of ``state``, what it holds and what it should hold."""
    try:
        pydantic.TypeAdapter(schema).validate_python(state)
    except pydantic.ValidationError as error:
        problem = _in_words(error.errors()[0])
        raise ValueError(f"{holder} is damaged: {problem}. Repair that field, or {remedy}.") from None


def _in_words(error: Any) -> str:
    path = error["loc"]
    if error["type"] == "missing":
        return f"{_name(path)} is missing"
    if error["type"] == "extra_forbidden":
        return f"{_name(path[:-1])} has the unknown key {path[-1]!r}"
    if error["type"] == "value_error":
        return f"{_name(path)}{error['ctx']['error']}"
    name = f"a key of {_name(path[:-2])}" if "[key]" in path else _name(path)
    return f"{name} must {error['msg'].rpartition('should ')[2]}; got {reprlib.repr(error['input'])}"


def _name(path: tuple[str | int, ...]) -> str:
    """Return a path as in ``incidents[0].pins['net.0']``."""
    name = ""
    for depth, key in enumerate(path):
        is_field = isinstance(key, str) and _KEYED_BY_DATA.isdisjoint(path[:depth])
        name += f".{key}" if is_field else f"[{key!r}]"
    return name.removeprefix(".") or "it"
