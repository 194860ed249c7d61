import pytest

from amp_recipes.guard import api


@pytest.fixture(autouse=True)
def guards_are_closed():
    """One that a test leaves open would keep its fp16 kernels for the tests that follow."""
    yield
    for guard in list(api._open.values()):
        guard.__exit__(None, KeyboardInterrupt(), None)
