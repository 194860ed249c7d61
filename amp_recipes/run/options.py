"""The options of every guard, checked; and merged, where one Trainer has several callbacks."""

import difflib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

from amp_recipes.numerics.module_tree import Scope, as_scopes, merge_pins
from amp_recipes.precision.loss_scale import ScaleSettings
from amp_recipes.run.policy import Policy

# An option's type, the test of its value, and both in words. Not by pydantic, which a guard must run without.
_Rule = tuple[Any, Callable[[Any], bool], str]
_COUNT: _Rule = (Integral, lambda n: n >= 0, "a whole number, 0 or more")
_POSITIVE_COUNT: _Rule = (Integral, lambda n: n >= 1, "a whole number, 1 or more")
_SCALE: _Rule = (Real, lambda x: 2.0**-126 <= x <= 2.0**126, "a positive number within fp32's range")
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("stop_on_incident", "replay"), (bool, lambda _: True, "True or False")),
    **dict.fromkeys(("save_batches", "audit_every", "max_rollbacks"), _COUNT),
    **dict.fromkeys(("patience", "growth_interval"), _POSITIVE_COUNT),
    **dict.fromkeys(("init_scale", "max_scale", "min_scale"), _SCALE),
    "master_weights": (bool | str, lambda x: x in (True, False, "auto"), "'auto', True or False"),
    "max_fp32_share": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "on_divergence": (str, lambda x: x in ("warn", "stop", "roll_back"), "'warn', 'stop' or 'roll_back'"),
    "restore_point_dir": (str | os.PathLike, lambda x: "://" not in os.fspath(x), "a directory on this machine"),
    "growth_factor": (Real, lambda x: 1 < x < math.inf, "a number above 1"),
    "backoff_factor": (Real, lambda x: 0 < x < 1, "a number between 0 and 1"),
}
_USER_OPTIONS = (*_RULES, "fp32_modules")


@dataclass(frozen=True)
class Options(Policy, ScaleSettings):
    """What the user asks for, and what comes with the guard's class."""

    save_batches: int = 0
    audit_every: int | None = None
    fp32_modules: Mapping[str, Scope] = field(default_factory=dict)
    master_weights: bool | Literal["auto"] = False
    restore_point_dir: str | None = None
    audits: bool = False
    scales_half_weights: bool = False

    def __post_init__(self) -> None:
        if self.on_divergence == "roll_back" and not self.replay:
            raise ValueError(
                "on_divergence='roll_back' runs batches again with the old weights, so it needs replay=True."
            )
        bounds = [(name, getattr(self, name)) for name in ("min_scale", "init_scale", "max_scale")]
        given = [(name, value) for name, value in bounds if value is not None]
        for (low_name, low), (high_name, high) in itertools.pairwise(given):
            if low > high:
                raise ValueError(f"{low_name}={low:g} is above {high_name}={high:g}. Lower the one or raise the other.")

    @property
    def scale_settings(self) -> ScaleSettings:
        return ScaleSettings(**{item.name: getattr(self, item.name) for item in fields(ScaleSettings)})


def checked(callback: str, given: Mapping[str, Any], unknown: Iterable[str]) -> dict[str, Any]:
    """Return the options of one callback that differ from the defaults, or raise if one is wrong."""
    for name in unknown:
        raise TypeError(f"{callback} has no option {name!r}. {_hint(callback, name, list(given))}")
    defaults = Options()
    chosen = {}
    for name, value in given.items():
        default = getattr(defaults, name)
        if name == "fp32_modules":
            value = as_scopes(() if value is None else value)
        elif value is not None or default is not None:
            value = _valid(callback, name, value)
        if value != default:
            chosen[name] = value
    Options(**chosen)
    return chosen


def _valid(callback: str, name: str, value: Any) -> Any:
    """Return an option's value as a built-in type."""
    kind, allowed, description = _RULES[name]
    problem = f"{callback}({name}=...) must be {description}; got {value!r}."
    if not isinstance(value, kind) or (isinstance(value, bool) and kind in (Integral, Real)):
        raise TypeError(problem)
    if not allowed(value):
        raise ValueError(problem)
    return value if isinstance(value, bool) else {Integral: int, Real: float}.get(kind, os.fspath)(value)


def _hint(callback: str, name: str, known: list[str]) -> str:
    listed = ", ".join(known) or "none"
    if name in _USER_OPTIONS:
        return f"AmpGuard has it. {callback} takes {listed}."
    nearest = difflib.get_close_matches(name, known, n=3)
    return f"Did you mean {' or '.join(nearest)}?" if nearest else f"It takes {listed}."


def merged(choices: Iterable[Mapping[str, Any]]) -> Options:
    options: dict[str, Any] = {}
    for chosen in choices:
        for name, value in chosen.items():
            if name == "fp32_modules":
                value = merge_pins(options.get(name, {}), value)
            elif name == "master_weights" and options.get(name, value) != value:
                value = True  # MasterWeights beside an AmpGuard
            elif options.get(name, value) != value:
                raise ValueError(f"Two callbacks set {name}, to {options[name]!r} and {value!r}. Set it on one alone.")
            options[name] = value
    return Options(**options)


def with_every_ability(guard: str, keywords: Mapping[str, Any]) -> Options:
    """Return the options of a guard that does all that ``AmpGuard`` does."""
    usual = Options(master_weights="auto")
    given = {name: keywords.get(name, getattr(usual, name)) for name in _USER_OPTIONS}
    chosen = checked(guard, given, keywords.keys() - given)
    return Options(**chosen, audits=True, may_pin=True, scales_half_weights=True)
