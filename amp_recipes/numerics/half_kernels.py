"""An import path of the first release."""

from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels

__all__ = ["fast_half_kernels"]
