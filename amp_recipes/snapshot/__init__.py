"""The state from before one batch, and the way back to it."""
