"""The path at which a released notebook imports `fast_half_kernels`."""

from amp_recipes.numerics.cpu.half_kernels import fast_half_kernels

__all__ = ["fast_half_kernels"]
