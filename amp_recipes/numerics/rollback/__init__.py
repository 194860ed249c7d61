"""Snapshots of a model and a batch, and the way back to them."""
