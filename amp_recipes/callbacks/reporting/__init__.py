"""Renders the guard's incidents, totals and audits. Nothing here decides anything."""

from amp_recipes.callbacks.reporting.incident_log import read_incidents
from amp_recipes.callbacks.reporting.reporter import Reporter

__all__ = ["Reporter", "read_incidents"]
