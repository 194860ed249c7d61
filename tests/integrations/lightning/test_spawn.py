"""The way back from a spawned worker, without the processes. `tests/distributed/test_launchers.py` starts those."""

import copy
import pickle

from amp_recipes import AmpGuard
from amp_recipes.integrations.lightning.spawn import Parcel
from amp_recipes.run.run_state import RunState


def test_a_copy_of_a_guard_gets_the_results_of_its_own_worker():
    original = AmpGuard()
    copied = copy.deepcopy(original)
    pickle.loads(pickle.dumps(Parcel([copied], RunState(fp32_modules={"net": "all"}))))
    assert (original.fp32_modules, copied.fp32_modules) == ({}, {"net": "all"})
