"""An import path of the first release."""

from amp_recipes.integrations.lightning.loggers import TrainerReporter as Reporter
from amp_recipes.reporting import read_incidents

__all__ = ["Reporter", "read_incidents"]
