"""Renders the guard's incidents, totals and audits. Nothing here decides anything."""

from amp_recipes.reporting.incident_log import read_incidents

__all__ = ["read_incidents"]
