"""What a merge into half-precision weights would lose of an adapter's update."""

import re
import warnings

import pytest
import torch
from torch import nn

from amp_recipes import Guard

pytestmark = pytest.mark.cpu_only("it adds nothing on a device")


def fine_tune(size, dtype=torch.bfloat16):
    """Return what is said, and the share of the update that PEFT's own merge then loses."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(32, 32, bias=False)).to(dtype)
    before = base[0].weight.detach().double()
    model = get_peft_model(base, LoraConfig(r=2, lora_alpha=2, target_modules=["0"]))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=size)
    with warnings.catch_warnings(record=True) as said, Guard(model, dtype=torch.bfloat16) as guard:
        warnings.simplefilter("always")
        guard.run(lambda x: model(x).float().square().mean().backward(), torch.randn(8, 32, dtype=dtype))
        guard.scaler.step(optimizer)
    update = base[0].get_delta_weight("default").detach()
    error = model.merge_and_unload()[0].weight - before - update
    return [str(each.message) for each in said], float(error.square().sum() / update.square().sum())


@pytest.mark.parametrize("size", [1e-5, 2e-3])
def test_the_end_of_a_run_says_how_much_and_how_to_merge(size):
    (said,), lost = fine_tune(size)
    assert float(re.search(r"([\d.]+)%", said)[1]) == pytest.approx(100 * lost, abs=1.5)
    assert "model.float().merge_and_unload()" in said


@pytest.mark.parametrize(("size", "dtype"), [(0.1, torch.bfloat16), (1e-5, torch.float32)])
def test_a_merge_that_keeps_the_update_goes_unsaid(size, dtype):
    said, lost = fine_tune(size, dtype)
    assert said == [] and lost < 0.01
