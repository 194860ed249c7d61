import gc
import os
import sys

import pytest
import torch

from amp_recipes.torch_hooks import private_compile
from tests.combinations import mark_further_combinations_slow
from tests.distributed.pair import Pair

# accelerate imports DeepSpeed to unwrap any model, and that prints a line if it has to find out that there is no GPU.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
# The user's own choice is kept in a second variable, since worker processes inherit the one that is set below.
_ALWAYS_OFFLINE = os.environ.setdefault("AMP_RECIPES_TESTS_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0")) == "1"


def set_hub_offline(offline):
    """bitsandbytes asks the hub for a kernel at its import, and transformers whenever it loads a model."""
    os.environ["HF_HUB_OFFLINE"] = str(int(offline))
    if constants := sys.modules.get("huggingface_hub.constants"):
        constants.HF_HUB_OFFLINE = offline


set_hub_offline(True)  # for what the test files import


def pytest_runtest_setup(item):
    set_hub_offline(_ALWAYS_OFFLINE or not item.get_closest_marker("hub"))
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns it off for the process
    if private_compile.has_compiled_anything():  # a guard then leaves some hooks out
        torch.compiler.reset()
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Spare the collector the libraries' millions of objects. accelerate runs it in every Trainer, as many tests do."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def pair():
    with Pair() as processes:
        yield processes


@pytest.fixture(scope="module")
def fp16_as_on_cuda():
    from tests.hosts.hugging_face import like_cuda  # which imports transformers

    with like_cuda():
        yield


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    mark_further_combinations_slow(items)


def pytest_itemcollected(item):
    if "pair" in item.fixturenames:
        item.add_marker(pytest.mark.cpu_only("the simulated device has no collectives"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a Trainer writes incidents.jsonl to the working directory
