"""An import path of the first release."""

from amp_recipes.integrations.lightning.callbacks import (
    AmpGuard,
    Fp32Fallback,
    LossScaling,
    MasterWeights,
    NonFiniteCheck,
)

__all__ = ["AmpGuard", "Fp32Fallback", "LossScaling", "MasterWeights", "NonFiniteCheck"]
