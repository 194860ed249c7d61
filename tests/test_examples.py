import math
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_half_precision_adam_loop_learns_where_the_unguarded_one_is_nan(capsys):
    found = runpy.run_path(str(EXAMPLES / "half_adam.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 0.7 * losses[0] and found["guard"].incidents == []

    model, x, y = found["model"], found["x"], found["y"]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()
    assert math.isnan(loss.item())


@pytest.mark.hub
def test_resnet18_inference_is_cured_of_the_simulated_fault():
    found = runpy.run_path(str(EXAMPLES / "resnet18_inference.py"))
    assert [(incident.cause, incident.module) for incident in found["guard"].incidents] == [("kernel", "conv1")]
    in_fp32 = found["model"](found["images"])
    torch.testing.assert_close(found["logits"].float(), in_fp32, rtol=0, atol=0.1)
