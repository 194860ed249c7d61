import pytest

from amp_recipes.loop.guard import _open


@pytest.fixture(autouse=True)
def guards_are_closed():
    """One that a test leaves open would keep its fp16 kernels for the tests that follow."""
    yield
    for guard in list(_open.values()):
        guard.__exit__(None, KeyboardInterrupt(), None)
