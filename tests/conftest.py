import pytest
import torch

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
