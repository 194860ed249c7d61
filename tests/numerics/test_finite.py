import math

import pytest
import torch

from amp_recipes.numerics import finite

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def alarms(tensors):
    return not math.isfinite(sum(float(probe) for probe in finite.finite_probes(tensors)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_bad_value_anywhere_is_seen(device, dtype, value):
    generator = torch.Generator().manual_seed(0)
    for size in (1, 7, 64, 1000, 70_001):
        tensors = [torch.full((size,), 6e4, dtype=dtype, device=device) for _ in range(3)]
        assert not alarms(tensors)
        tensors[size % 3][torch.randint(size, (), generator=generator)] = value
        assert alarms(tensors)
        assert [finite.is_finite(tensor) for tensor in tensors] == [index != size % 3 for index in range(3)]


def test_tensors_of_every_other_sort_can_be_checked():
    sound = [torch.arange(3), torch.zeros(0), torch.empty(2, device="meta"), torch.eye(2).to_sparse()]
    assert not alarms(sound)
    assert alarms([torch.tensor([0, math.nan]).to_sparse()])
