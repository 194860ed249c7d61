"""Pins, master weights and the loss scale."""
