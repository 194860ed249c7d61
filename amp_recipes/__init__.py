"""Find, explain and cure non-finite values in half-precision training."""
