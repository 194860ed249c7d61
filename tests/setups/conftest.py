import pytest

from tests.setups.pair import Pair


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a Trainer writes incidents.jsonl to the working directory


@pytest.fixture(scope="session")
def pair():
    with Pair() as processes:
        yield processes


def pytest_itemcollected(item):
    if "pair" in item.fixturenames:
        item.add_marker(pytest.mark.cpu_only("the simulated device has no collectives"))
