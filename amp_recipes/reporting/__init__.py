"""Renders the guard's incidents, totals and audits. Nothing here decides anything."""

from amp_recipes.reporting.incident_log import read_incidents
from amp_recipes.reporting.reporter import Reporter

__all__ = ["Reporter", "read_incidents"]
