"""An import path of the first release."""

from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16

__all__ = ["CpuFp16"]
