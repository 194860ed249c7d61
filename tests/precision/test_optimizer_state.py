"""An optimizer's state that was stored in fp16."""

import copy

import pytest
import torch
from torch import nn

from amp_recipes import Guard, NumericsError
from amp_recipes.reporting.page.folder import read_folder
from amp_recipes.reporting.page.verdict import verdict_on
from tests.toys import DEVICE, summary

RATE = 1e-3


def resume(stored_as, slope, make=torch.optim.AdamW, **options):
    """Return the guard, and how far the first update moves each weight. The last one never has a gradient."""
    torch.manual_seed(0)
    model = nn.Linear(64, 1, bias=False).to(DEVICE)
    used = (torch.arange(64) < 63).to(DEVICE)
    optimizer = make(model.parameters(), lr=RATE, weight_decay=0)
    for noise in torch.randn(100, 64):
        model.weight.grad = slope * used * noise.to(DEVICE)[None]
        optimizer.step()
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0] = {key: value.to(stored_as) if value.dim() else value for key, value in state["state"][0].items()}
    optimizer.load_state_dict(state)
    optimizer.zero_grad()
    before = model.weight.detach().clone()
    with Guard(model, dtype=torch.float32, **options) as guard:
        guard.run(lambda x: model(x).sum().backward(), 1e-3 * slope * used)
        guard.scaler.step(optimizer)
    return guard, (model.weight.detach() - before).abs().cpu()


@pytest.mark.parametrize("slope", [1e-4, 1e4], ids=["zero", "inf"])
def test_second_moments_that_fp16_has_lost_are_mended_before_the_first_update(slope):
    guard, moved = resume(torch.float16, slope)
    assert summary(guard) == [(0, "rounding", None, "reported")]
    assert "63 second moments in the state of AdamW" in guard.incidents[0].message
    assert 0.5 < moved.norm() / resume(torch.float32, slope)[1].norm() < 1.5


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("slope", [1e-4, 1e-30])
def test_a_sound_state_is_no_incident(stored_as, slope):
    assert resume(stored_as, slope)[0].incidents == []


def test_the_report_does_not_call_a_repair_uncured(tmp_path):
    resume(torch.float16, 1e-4, log_dir=tmp_path)
    (run,), _ = read_folder(str(tmp_path))
    assert verdict_on(run).headline.startswith("Recovered: 63 second moments")


def test_stop_on_incident_refuses_the_state():
    with pytest.raises(NumericsError, match="second moments"):
        resume(torch.float16, 1e-4, stop_on_incident=True)
