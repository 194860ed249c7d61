"""What all the parts of the engine work on."""

from dataclasses import dataclass

from amp_recipes.distributed.parallel import Parallel
from amp_recipes.run.host import Host
from amp_recipes.run.journal import Journal
from amp_recipes.run.options import Options
from amp_recipes.run.precision import Precision
from amp_recipes.run.run_state import RunState
from amp_recipes.snapshot.model_state import ModelState


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A run with its model in place. If a host moves, casts or wraps the model again, there is a new one."""

    host: Host
    options: Options
    record: RunState
    journal: Journal
    precision: Precision
    parallel: Parallel
    state: ModelState
