"""The Lightning adapters."""
