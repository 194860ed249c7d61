"""How the processes of a run share their gradients."""

from amp_recipes.parallel.plain import Parallel

__all__ = ["Parallel"]
