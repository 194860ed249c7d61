"""Peak memory with Python's collector off, in bytes counted on the simulated device."""

from functools import partial

import pytest
import torch
from torch import nn

from amp_recipes.numerics import finite
from tests import simulated
from tests.toys import DEVICE, Apply

pytestmark = pytest.mark.simulated


@pytest.fixture(params=["language", "convolutional"])
def case(request):
    """The benchmark, a small one of its models, and a layer of that."""
    from benchmarks import peak_memory  # which loads the device

    if request.param == "language":
        return peak_memory, partial(peak_memory.LanguageModel, 4096, 32, 1, (4, 32)), "blocks.layers.0.linear2"
    return peak_memory, partial(peak_memory.Segmenter, 16, (2, 64, 64)), "middle"


def test_audits_add_little(case):
    benchmark, make, _ = case
    assert benchmark.audited_peak(make) <= 1.15 * benchmark.peak_bytes(make)


def test_a_diagnosis_adds_little_to_what_its_pin_needs(case):
    benchmark, make, path = case
    peak, pins = benchmark.diagnosed_peak(make, path)
    assert list(pins) == [f"net.{path}"]
    assert peak <= 1.1 * benchmark.pinned_peak(make, path, pins)


def test_a_failed_attempt_that_raised_is_freed_before_the_replays(case):
    benchmark, make, path = case

    def check(output):
        if not output.detach().amax().isfinite():
            raise ValueError("not finite")
        return output

    def checked():
        net = make()
        net.head = nn.Sequential(net.head, Apply(check))
        return net

    peak, pins = benchmark.diagnosed_peak(checked, path)
    assert peak <= 1.1 * benchmark.pinned_peak(make, path, pins)


def test_looking_at_a_large_tensor_takes_a_small_share_of_its_size():
    tensor = torch.full((1024, 1024), torch.nan).half().to(DEVICE).t()
    tensor[-1, -1] = -torch.inf
    with simulated.counting() as usage:
        assert finite.non_finite_kinds(tensor) == {"NaN", "-inf"}
        assert finite.count_non_finite(tensor) == tensor.numel()
    assert usage.peak_bytes < 0.2 * tensor.nbytes
