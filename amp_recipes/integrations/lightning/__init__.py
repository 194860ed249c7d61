"""The callbacks. `attachment.py` lists every method of Lightning's that they replace."""

from amp_recipes.integrations.lightning import package  # noqa: F401  (before any other file imports Lightning)
