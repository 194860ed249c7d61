"""Find, explain and cure non-finite values in half-precision training."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from amp_recipes.incident import Action, Cause, Incident, NumericsError, UsageError

if TYPE_CHECKING:
    from amp_recipes.inference.cure import cure
    from amp_recipes.integrations.attach import attach
    from amp_recipes.integrations.lightning.callbacks import (
        AmpGuard,
        Fp32Fallback,
        LossScaling,
        MasterWeights,
        NonFiniteCheck,
    )
    from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16
    from amp_recipes.launch.start import guard_process
    from amp_recipes.loop.diagnose import diagnose
    from amp_recipes.loop.guard import Guard
    from amp_recipes.precision.pins.lasting import keep_in_fp32, remove_pins
    from amp_recipes.precision.pins.saving import load_pins, save_pins

__all__ = [
    "Action",
    "AmpGuard",
    "Cause",
    "CpuFp16",
    "Fp32Fallback",
    "Guard",
    "Incident",
    "LossScaling",
    "MasterWeights",
    "NonFiniteCheck",
    "NumericsError",
    "UsageError",
    "attach",
    "cure",
    "diagnose",
    "guard_process",
    "keep_in_fp32",
    "load_pins",
    "remove_pins",
    "save_pins",
]
_MODULES = {
    "Guard": "loop.guard",
    "attach": "integrations.attach",
    "cure": "inference.cure",
    "diagnose": "loop.diagnose",
    "guard_process": "launch.start",
    "keep_in_fp32": "precision.pins.lasting",
    "remove_pins": "precision.pins.lasting",
    "load_pins": "precision.pins.saving",
    "save_pins": "precision.pins.saving",
    "CpuFp16": "integrations.lightning.cpu_fp16",
}


def __getattr__(name: str) -> Any:
    """Import each name on first use: the launcher starts without torch, and only the callbacks need Lightning."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "integrations.lightning.callbacks")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
