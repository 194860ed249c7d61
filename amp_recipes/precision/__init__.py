"""The dtypes of a run: pins, master weights and the loss scale."""
