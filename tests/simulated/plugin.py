"""``pytest --simulated``: a second pass, since the device changes the whole process and cannot be unloaded."""

import os

import pytest

from tests import simulated
from tests.simulated.build import BuildError, NoCompilerError

# Both passes run the tests under these paths, except those marked `cpu_only`.
IN_BOTH_PASSES = [
    "tests/audit",
    "tests/checkpoints",
    "tests/distributed",
    "tests/divergence",
    "tests/engine",
    "tests/hosts",
    "tests/inference",
    "tests/integrations",
    "tests/launch",
    "tests/loop",
    "tests/numerics/test_foreach.py",
    "tests/precision",
    "tests/reporting",
    "tests/run",
    "tests/snapshot",
    "tests/torch_hooks/test_device_asserts.py",
]

_WHY_NOT_LOADED = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run the pass on the simulated accelerator")


def pytest_load_initial_conftests(early_config):
    """The last hook before a conftest.py may import amp_recipes."""
    if early_config.known_args_namespace.simulated:
        try:
            simulated.load()
        except BuildError as error:
            in_ci = os.environ.get("CI", "").lower() in ("true", "1")
            if in_ci or not isinstance(error, NoCompilerError):
                raise pytest.UsageError(str(error)) from None
            early_config.stash[_WHY_NOT_LOADED] = str(error)


def pytest_configure(config):
    if simulated.is_loaded():  # mse_loss's CPU kernel resizes the result that the device has made for it
        config.addinivalue_line("filterwarnings", "ignore:An output with one or more elements was resized")


def _is_in_this_pass(item):
    on_device = item.config.getoption("simulated")
    if item.get_closest_marker("simulated"):
        return on_device
    shared = any(item.path.is_relative_to(item.config.rootpath / path) for path in IN_BOTH_PASSES)
    return not on_device or (shared and not item.get_closest_marker("cpu_only") and not item.get_closest_marker("cuda"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_in_this_pass(item)])
    items[:] = filter(_is_in_this_pass, items)
    if reason := config.stash.get(_WHY_NOT_LOADED, None):
        for item in items:
            item.add_marker(pytest.mark.skip(reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown():
    if simulated.is_loaded():
        simulated.restore_device()
