"""Find, explain and cure non-finite values in half-precision training."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from amp_recipes.guard.diagnose import diagnose
from amp_recipes.numerics.incident import Action, Cause, Incident, NumericsError
from amp_recipes.numerics.precision.pins import keep_in_fp32

if TYPE_CHECKING:
    from amp_recipes.integrations.lightning.callbacks import (
        AmpGuard,
        Fp32Fallback,
        LossScaling,
        MasterWeights,
        NonFiniteCheck,
    )
    from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16

__all__ = [
    "Action",
    "AmpGuard",
    "Cause",
    "CpuFp16",
    "Fp32Fallback",
    "Incident",
    "LossScaling",
    "MasterWeights",
    "NonFiniteCheck",
    "NumericsError",
    "diagnose",
    "keep_in_fp32",
]


def __getattr__(name: str) -> Any:
    """Import the callbacks on first use: serving a pinned model needs no Lightning, which is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "cpu_fp16" if name == "CpuFp16" else "callbacks"
    return getattr(importlib.import_module(f"{__name__}.integrations.lightning.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
