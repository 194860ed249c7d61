"""An import path of the first release."""

from amp_recipes.guard.diagnose import diagnose

__all__ = ["diagnose"]
