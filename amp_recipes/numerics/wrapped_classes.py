"""Pickles of the first release name this module."""

from amp_recipes.numerics.precision.wrapped_classes import Role, _rebuild

__all__ = ["Role", "_rebuild"]
