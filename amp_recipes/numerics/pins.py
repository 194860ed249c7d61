"""An import path of the first release."""

from amp_recipes.numerics.precision.pins import keep_in_fp32

__all__ = ["keep_in_fp32"]
