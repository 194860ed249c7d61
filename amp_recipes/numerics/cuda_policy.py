"""An import path of the first release."""

from amp_recipes.numerics.cpu.cuda_policy import cpu_fp16, cuda_autocast_policy

__all__ = ["cpu_fp16", "cuda_autocast_policy"]
