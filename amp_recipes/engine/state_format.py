"""What each field of a stored record may hold."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, is_dataclass
from numbers import Integral, Real
from types import NoneType
from typing import Any, get_args, get_type_hints

from torch import Tensor

from amp_recipes.diagnosis.gradient_history import GradientHistory
from amp_recipes.divergence.loss_history import LossHistory
from amp_recipes.divergence.lr_cap import LrCap
from amp_recipes.divergence.rollback_rule import RollbackRule
from amp_recipes.incident import Action, Cause, Phase
from amp_recipes.numerics.module_tree import Scope

_Check = Callable[[str, Any], None]  # takes a field's name and its value


KEY = "amp_recipes"  # under which a checkpoint or a scaler's state holds the record
FORMAT_VERSION = 3


class DamagedRecord(ValueError):
    """Names the field, what it holds and what it should hold."""


def checked_record(state: Any, holder: str, remedy: str) -> Mapping[str, Any]:
    """Return ``state`` in today's format. Raise a ValueError unless a run could have stored it.

    Args:
        holder: What to call it in the message.
        remedy: What the user can do without it.
    """
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version >= 0 and not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{holder} has format version {version!r}, and this amp-recipes reads versions 1 to {FORMAT_VERSION}. "
            f"Upgrade amp-recipes, or {remedy}."
        )
    try:
        if version == 1:
            state = _from_format_1(state)
        if version in (1, 2):
            state = {**state, "gradients": asdict(GradientHistory())}
        _RECORD("", state)
        if state["course"]["first"] and not state["course"]["recent"]:
            raise DamagedRecord("course.recent must hold a loss, since course.first does; got []")
        for name in state.keys() & _OPTIONAL.keys():
            _OPTIONAL[name](name, state[name])
    except DamagedRecord as error:
        raise ValueError(f"{holder} is damaged: {error}. Repair that field, or {remedy}.") from None
    return state


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    further: dict[str, Any] = {"epoch": None, "batch_index": None, "pins": {}}
    incidents = state.get("incidents")
    if isinstance(incidents, list | tuple):  # what is damaged is left for the check to name
        state = {**state, "incidents": [further | each if isinstance(each, dict) else each for each in incidents]}
    _fields(losses=_fields(closed=True, first=_or_none(_SIZE), latest=_list_of(_SIZE)))("", state)
    first = state["losses"]["first"]
    latest = list(state["losses"]["latest"])
    if latest:
        _SIZE("losses.first", first)
    new: dict[str, Any] = {
        "course": LossHistory([first] if latest else [], latest),
        "rule": RollbackRule(),
        "rate_limit": LrCap(),
    }
    return {**state, "fp32_fields": [], "batches": 0, "rollbacks": 0, **{k: asdict(v) for k, v in new.items()}}


def check_scaler(state: Any) -> None:
    try:
        _SCALER("", state)
    except DamagedRecord as error:
        raise ValueError(
            f"The scaler's state is damaged: {error}. Repair that field, or leave the state out."
        ) from None


def _value(kind: Any, wanted: str, accepts: Callable[[Any], bool] = lambda _: True) -> _Check:
    def check(name: str, value: Any) -> None:
        if isinstance(value, bool) != (kind is bool) or not isinstance(value, kind) or not accepts(value):
            raise DamagedRecord(f"{name or 'it'} must be {wanted}; got {reprlib.repr(value)}")

    return check


def _one_of(choices: Collection[str]) -> _Check:
    return _value(str, f"one of {', '.join(choices)}", lambda value: value in choices)


def _or_none(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


def _list_of(item: _Check) -> _Check:
    def check(name: str, values: Any) -> None:
        _value(list | tuple, "a list")(name, values)
        for index, value in enumerate(values):
            item(f"{name}[{index}]", value)

    return check


def _dict_of(keys: _Check, values: _Check) -> _Check:
    def check(name: str, entries: Any) -> None:
        _DICT(name, entries)
        for key, value in entries.items():
            keys(f"a key of {name}", key)
            values(f"{name}[{key!r}]", value)

    return check


def _fields(*, closed: bool = False, **fields: _Check) -> _Check:
    def check(name: str, entries: Any) -> None:
        _DICT(name, entries)
        for key, field in fields.items():
            path = f"{name}.{key}" if name else key
            if key not in entries:
                raise DamagedRecord(f"{path} is missing")
            field(path, entries[key])
        for key in entries if closed else ():
            _one_of(fields)(f"a key of {name}", key)

    return check


def _like(kind: Any) -> _Check:
    """For a dataclass of numbers, flags and lists, by its annotations."""
    if is_dataclass(kind):
        return _fields(closed=True, **{name: _like(hint) for name, hint in get_type_hints(kind).items()})
    if parts := get_args(kind):
        return (_or_none if NoneType in parts else _list_of)(_like(parts[0]))
    return {int: _COUNT, float: _value(Real, "a number"), bool: _value(bool, "True or False")}[kind]


def _scale_change(name: str, change: Any) -> None:
    _value(list | tuple, "a step and a scale", lambda pair: len(pair) == 2)(name, change)
    _COUNT(f"{name}[0]", change[0])
    _SIZE(f"{name}[1]", change[1])


_DICT = _value(Mapping, "a dict")
_TEXT = _value(str, "a string")
_COUNT = _value(Integral, "a whole number, 0 or more", lambda n: n >= 0)
_SIZE = _value(Real, "a finite number, 0 or more", lambda x: 0 <= x < math.inf)
_CAUSE = _one_of(list(Cause))
_PINS = _dict_of(_TEXT, _one_of(get_args(Scope)))
_INCIDENT = _fields(
    closed=True,
    step=_COUNT,
    stage=_TEXT,
    phase=_one_of(get_args(Phase)),
    cause=_CAUSE,
    module=_or_none(_TEXT),
    op=_or_none(_TEXT),
    source=_or_none(_TEXT),
    action=_one_of(list(Action)),
    message=_TEXT,
    rank=_COUNT,
    epoch=_or_none(_COUNT),
    batch_index=_or_none(_COUNT),
    pins=_PINS,
)
_SCALER = _fields(  # a subclass of GradScaler may store more, and factors of 1 make a static scale
    scale=_SIZE,  # zero has collapsed, which a resume mends
    growth_factor=_value(Real, "a finite number, 1 or more", lambda x: 1 <= x < math.inf),
    backoff_factor=_value(Real, "a number above 0 and at most 1", lambda x: 0 < x <= 1),
    growth_interval=_value(Integral, "a whole number, 1 or more", lambda n: n >= 1),
    _growth_tracker=_COUNT,
)
_RECORD = _fields(
    format_version=_COUNT,
    fp32_modules=_PINS,
    fp32_fields=_list_of(_TEXT),
    batches=_COUNT,
    incidents=_list_of(_INCIDENT),
    causes=_dict_of(_CAUSE, _COUNT),
    skipped_batches=_COUNT,
    retried_steps=_COUNT,
    skipped_in_a_row=_dict_of(_COUNT, _COUNT),
    loss_scale=_or_none(_SCALER),
    scale_history=_list_of(_scale_change),
    until_audit=_value(Integral, "a whole number"),  # negative while skipped batches put an audit off
    course=_like(LossHistory),
    rule=_like(RollbackRule),
    rate_limit=_like(LrCap),
    gradients=_like(GradientHistory),
    rollbacks=_COUNT,
)
_TENSORS = _dict_of(_TEXT, _value(Tensor, "a tensor"))
_OPTIONAL = {
    "step": _COUNT,  # this and the next two are a plain loop's
    "masters": _TENSORS,
    "optimizer_state": _dict_of(_TEXT, _TENSORS),
    "restore_point": _fields(
        tensors=_TENSORS,
        rest=_fields(states=_DICT, settings=_list_of(_list_of(_DICT)), step=_COUNT, rates=_list_of(_SIZE)),
    ),
}
