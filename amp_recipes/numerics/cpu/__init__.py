"""A GPU's fp16 arithmetic, on a CPU."""
