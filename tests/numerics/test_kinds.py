import math

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from amp_recipes import Guard, keep_in_fp32, remove_pins
from amp_recipes.numerics import finite, kinds

pytestmark = pytest.mark.cpu_only("bitsandbytes and torchao have no kernels for the simulated device")


def four_bit_layer(*, bad=False, **options):
    import bitsandbytes

    torch.manual_seed(0)
    layer = bitsandbytes.nn.Linear4bit(256, 64, compute_dtype=torch.float16, quant_type="nf4", **options)
    if bad:
        layer.weight.data[3, 5] = math.inf
    return layer.to("cpu")


@pytest.mark.parametrize("dtype", finite.FLOAT8_DTYPES)
def test_float8_values_are_checked(dtype):
    values = torch.tensor([1.0, -2.0, math.nan]).to(dtype)
    assert (finite.peak(values[:2]), finite.non_finite_kinds(values)) == (2.0, {"NaN"})
    assert not sum(finite.finite_probes([values])).isfinite()


@pytest.mark.parametrize("double", [False, True])
def test_a_quantized_weight_is_checked_by_its_scales_and_not_by_its_bytes(double):
    options = {"quant_storage": torch.bfloat16, "compress_statistics": double}
    weight = four_bit_layer(**options).weight
    assert weight.data.isnan().any()
    assert finite.is_finite(weight)
    assert not finite.is_finite(four_bit_layer(bad=True, **options).weight)


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float16])
def test_a_pin_makes_a_4_bit_layer_compute_in_fp32_and_leaves_its_bytes(storage):
    model = nn.Sequential(four_bit_layer(quant_storage=storage))
    before = model[0].weight.data.view(torch.uint8).clone()
    large = torch.full((2, 256), 1e5)
    with torch.autocast("cpu", torch.float16):
        assert keep_in_fp32(model, ["0"])(large).isfinite().all()
    assert not remove_pins(model)(large).isfinite().any()
    assert model[0].weight.dtype == storage
    assert model[0].weight.data.view(torch.uint8).equal(before)


def test_a_weight_of_an_unknown_kind_is_named_and_never_cast():
    model = nn.Sequential(nn.Linear(2, 2, bias=False))
    values = model[0].weight.detach().bfloat16()
    model[0].weight = nn.Parameter(TwoTensor(values, values.clone()), requires_grad=False)
    assert kinds.kind_of(model[0].weight) is kinds.UNKNOWN
    with pytest.warns(UserWarning, match=r"TwoTensor, so it does not check, restore or widen 0\.weight"):
        Guard(model, dtype=torch.bfloat16, fp32_modules=["0"]).close()
    assert model[0].weight.dtype == torch.bfloat16
