"""fp32 master copies of half-precision weights."""
