"""Where the names in the pickles of earlier releases lead today."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_CALLBACKS = ("AmpGuard", "Fp32Fallback", "LossScaling", "MasterWeights", "NonFiniteCheck")
_PINNED = {
    "Role": "precision.pins.wrapped_classes:PinMode",
    "_rebuild": "precision.pins.wrapped_classes:_rebuild",
    "_call": "precision.pins.wrapped_classes:_call",
}
_OLD_NAMES: dict[str, dict[str, str]] = {
    "callbacks": {},
    "callbacks.cpu_fp16": {"CpuFp16": "integrations.lightning.cpu_fp16:CpuFp16"},
    "callbacks.guards": {name: f"integrations.lightning.callbacks:{name}" for name in _CALLBACKS},
    "callbacks.record": {"Record": "engine.run_state:RunState"},
    "guard": {},
    "guard.record": {"Record": "engine.run_state:RunState"},
    "numerics.divergence": {},
    "numerics.divergence.course": {
        "Course": "divergence.loss_history:LossHistory",
        "Rise": "divergence.loss_history:Spike",
    },
    "numerics.divergence.rate_limit": {"RateLimit": "divergence.lr_cap:LrCap"},
    "numerics.divergence.rule": {"Rule": "divergence.rollback_rule:RollbackRule"},
    "numerics.half_kernels": {"fast_half_kernels": "numerics.cpu.half_kernels:fast_half_kernels"},
    "numerics.incident": {
        name: f"incident:{name}" for name in ("Action", "Cause", "Incident", "NumericsError", "Status")
    },
    "numerics.loss_trend": {"LossTrend": "_stored:LossTrend"},
    "numerics.masters": {"Masters": "precision.masters.masters:Masters"},
    "numerics.precision": {},
    "numerics.precision.wrapped_classes": _PINNED,
    "numerics.wrapped_classes": _PINNED,
}


class LossTrend:
    """The losses, as format 1 kept them."""

    first: float | None
    latest: list[float]


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        names = _OLD_NAMES[self.__name__.removeprefix("amp_recipes.")]
        if name not in names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, attribute = names[name].partition(":")
        return getattr(importlib.import_module(f"amp_recipes.{module}"), attribute)


def register_old_modules() -> None:
    """pickle imports the package first, and then finds these in ``sys.modules``."""
    for path in _OLD_NAMES:
        sys.modules[f"amp_recipes.{path}"] = _OldModule(f"amp_recipes.{path}")
