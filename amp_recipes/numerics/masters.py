"""Pickles of the first release name this module."""

from amp_recipes.numerics.precision.masters import Masters

__all__ = ["Masters"]
