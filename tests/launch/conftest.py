from weakref import WeakSet

import pytest

from amp_recipes import guard_process
from amp_recipes.engine import session


@pytest.fixture
def launched(tmp_path, monkeypatch):
    """Runs a function as `amp-recipes run` would a program, and returns its result and the incidents."""
    monkeypatch.setattr(session, "_training", WeakSet())  # other tests may have left their guards open

    def launched(program, **options):
        with guard_process(**{"log_dir": tmp_path / "log", **options}) as guard:
            return program(), guard.incidents

    return launched
