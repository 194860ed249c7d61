"""Of a test that crosses several lists of parameters, the default run takes each value, not each combination."""

import math
from collections import Counter, defaultdict

import pytest

_FEWEST_THINNED = 6  # cases of one test
_CASES_A_REPEAT = 24  # in a larger product each value comes more than once
_MOST_CASES = 8  # of one test
_MOST_COSTLY_CASES = 2  # on two ranks, where each takes both cores, and in the simulated pass, which repeats the other


def mark_further_combinations_slow(items):
    tests = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec"):
            tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        further = _beyond_cover(cases) if len(cases) >= _FEWEST_THINNED else []
        covering = [item for item in cases if item not in further]
        repeats = cases[0].config.getoption("simulated") and not cases[0].get_closest_marker("simulated")
        most = _MOST_COSTLY_CASES if repeats or "pair" in cases[0].fixturenames else _MOST_CASES
        spread = covering[:: math.ceil(len(covering) / most)]
        for item in cases:
            if item not in spread:
                item.add_marker(pytest.mark.slow)


def _values(item):
    """Its entry in each list: in a `parametrize`, which may set several names, or in a fixture's `params`."""
    lists = [mark.args[0] for mark in item.iter_markers("parametrize")]
    lists = [tuple(names.replace(" ", "").split(",") if isinstance(names, str) else names) for names in lists]
    lists += [(name,) for name in item.callspec.params if not any(name in names for names in lists)]
    return [(names, *(id(item.callspec.params[name]) for name in names)) for names in lists]


def _beyond_cover(cases):
    left = {item: _values(item) for item in cases}
    wanted, taken = 1 + len(cases) // _CASES_A_REPEAT, Counter()
    while any(taken[value] < wanted for values in left.values() for value in values):
        freshest = max(left, key=lambda item: sum(0.1 ** taken[value] for value in left[item]))
        taken.update(left.pop(freshest))
    return list(left)
