"""Pickles of the first release name this module."""

from amp_recipes.guard.record import Record

__all__ = ["Record"]
