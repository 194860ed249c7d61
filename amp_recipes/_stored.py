"""The one module of this package that pickles name, and the migrations of what earlier releases stored.

A pickle holds a format version, a key of `_PLACES` and plain data. So code may move freely, but the keys, this module's
public functions and the attributes of a `Stored` object change only with a new version and a migration.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

FORMAT_VERSION = 3

_Function = TypeVar("_Function", bound=Callable[..., Any])
_CALLBACKS = ("AmpGuard", "Fp32Fallback", "LossScaling", "MasterWeights", "NonFiniteCheck")
_PLACES = {
    **dict.fromkeys(_CALLBACKS, "integrations.lightning.callbacks"),
    **dict.fromkeys(("Action", "Cause", "Incident", "NumericsError", "Status"), "incident"),
    "CpuFp16": "integrations.lightning.cpu_fp16",
    "RunState": "run.run_state",
    "blank_module": "precision.pins.lasting",
    "call_in_mode": "precision.pins.wrapped_classes",
}


def __getattr__(name: str) -> Any:
    """Import a stored name from its place. Only then, since a pinned model needs no guard and no Lightning."""
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"amp_recipes.{_PLACES[name]}"), name)


class Stored:
    """A base class whose instances are pickled as a stored name and their attributes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return blank, (FORMAT_VERSION, _key_of(type(self))), self.__getstate__()


def call_of(maker: str | type, *args: Any) -> tuple[Any, ...]:
    """Return what ``__reduce__`` returns for an object that ``maker(*args)`` makes."""
    return call, (FORMAT_VERSION, _key_of(maker), *args)


def pickled_by_name(function: _Function) -> _Function:
    """Have pickle look for ``function`` in this module."""
    function.__module__ = __name__
    return function


def blank(version: int, key: str | type) -> Any:
    return object.__new__(_find(version, key))


def call(version: int, key: str | type, *args: Any) -> Any:
    return _find(version, key)(*args)


def _key_of(maker: str | type) -> str | type:
    """A user's subclass has no key, and stands for itself."""
    if isinstance(maker, type) and maker.__module__ == f"amp_recipes.{_PLACES.get(maker.__name__)}":
        return maker.__name__
    return maker


def _find(version: int, key: str | type) -> Any:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This pickle has format version {version}, and this amp-recipes reads versions 1 to {FORMAT_VERSION}. "
            "Upgrade amp-recipes."
        )
    return __getattr__(key) if isinstance(key, str) else key


def upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a run's state in today's format. What is damaged stays so, for the check to name."""
    if state["format_version"] == 1:
        state = _from_format_1(dict(state))
    return _from_format_2(dict(state)) if state["format_version"] < 3 else state


def _from_format_2(state: dict[str, Any]) -> dict[str, Any]:
    _add_to_incidents(state, {"time": None, "run": None, "advice": "", "figures": {}})
    if isinstance(course := state.get("course"), dict):
        state["course"] = {"latest": [], "best": None} | course
        if isinstance(course.get("rise"), dict):
            state["course"]["rise"] = {"jumped": False, "first": []} | course["rise"]
    if isinstance(state.get("rate_limit"), dict):
        state["rate_limit"] = {"most_growth": None} | state["rate_limit"]
    state |= {"lean_updates": 0, "nudged": [], "companion_pins": {}}
    return state | {"gradients": {"norms": [], "outliers": []}, "without_tf32": bool(state.get("fp32_modules"))}


def _add_to_incidents(state: dict[str, Any], added: dict[str, Any]) -> None:
    if isinstance(state.get("incidents"), list | tuple):
        state["incidents"] = [added | each if isinstance(each, dict) else each for each in state["incidents"]]


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    _add_to_incidents(state, {"epoch": None, "batch_index": None, "pins": {}})
    recent = list(state["losses"]["latest"])
    first = [state["losses"]["first"]] if recent else []
    rule: dict[str, Any] = {name: [] for name in ("first", "losses", "highest", "before_point", "probes")}
    return state | {
        "fp32_fields": [],
        "batches": 0,
        "rollbacks": 0,
        "course": {"first": first, "recent": recent, "gradient": None, "rise": None},
        "rule": rule | {"best": None, "point_rate": 0.0, "since_point": 0, "since_outlier": 20, "high_for": 0},
        "rate_limit": {"caps": [], "since": 0, "doubling": 0, "warm_up": 0},
    }


# Formats 1 and 2 pickled objects under the paths of their classes. These stand in for those, and become today's.


class _OldFields(dict[str, Any]):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class _OldIncident:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"pins": {}, "figures": {}} | state)
        self.__class__ = __getattr__("Incident")


class _OldRecord:
    def __setstate__(self, state: dict[str, Any]) -> None:
        state["incidents"] = [incident.to_dict() for incident in state["incidents"]]
        state["format_version"] = 1 if "trend" in state else 2
        state["losses"] = state.get("trend")
        self.__class__ = __getattr__("RunState")
        self.__setstate__(state)


class _OldRole(NamedTuple):
    kind: str | None
    weights: Any = None
    lasting: bool = False


def _old_module(plain: type, role: _OldRole | None) -> Any:
    return call(2, "blank_module", plain, *(role or _OldRole(None)))


_OLD_PINS = {"Role": _OldRole, "_rebuild": _old_module, "_call": "call_in_mode"}
_OLD_NAMES: dict[str, dict[str, Any]] = {  # by module and name: a stand-in, or a key of `_PLACES`
    **{package: {} for package in ("callbacks", "guard", "numerics.divergence", "numerics.precision")},
    "callbacks.cpu_fp16": {"CpuFp16": "CpuFp16"},
    "callbacks.guards": {name: name for name in _CALLBACKS},
    "callbacks.record": {"Record": _OldRecord},
    "guard.record": {"Record": _OldRecord},
    "numerics.divergence.course": {"Course": _OldFields, "Rise": _OldFields},
    "numerics.divergence.rate_limit": {"RateLimit": _OldFields},
    "numerics.divergence.rule": {"Rule": _OldFields},
    "numerics.incident": {name: name for name in ("Action", "Cause", "NumericsError", "Status")}
    | {"Incident": _OldIncident},
    "numerics.loss_trend": {"LossTrend": _OldFields},
    "numerics.masters": {"Masters": _OldFields},
    "numerics.precision.wrapped_classes": _OLD_PINS,
    "numerics.wrapped_classes": _OLD_PINS,
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        names = _OLD_NAMES[self.__name__.removeprefix("amp_recipes.")]
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return _find(FORMAT_VERSION, names[name])


# pickle imports the package first, and then finds these.
sys.modules.update({f"amp_recipes.{path}": _OldModule(f"amp_recipes.{path}") for path in _OLD_NAMES})
