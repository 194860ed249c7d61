"""Follow a non-finite value to the op that made it."""
