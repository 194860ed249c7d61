import math
import runpy
from pathlib import Path

import pytest
import torch

from amp_recipes import remove_pins
from tests.hosts.hugging_face import forget_accelerate, logged, story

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


def run_changed(example, *changes):
    source = (EXAMPLES / example).read_text()
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    exec(compile(source, example, "exec"), found := {"__name__": "example"})
    return found


def test_the_fabric_loop_learns_where_the_unguarded_one_is_nan(capsys):
    found = runpy.run_path(str(EXAMPLES / "fabric_loop.py"))
    assert float(capsys.readouterr().out.split()[-1]) < 0.2
    assert [(incident.cause, incident.action) for incident in found["guard"].incidents] == [("data", "skipped")] * 3

    without = [(line, "#") for line in ("guard = attach", "@guard.protect", "guard.close")]
    unguarded = run_changed("fabric_loop.py", *without)
    assert unguarded["model"].module[0].weight.isnan().any()


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_the_trainer_learns_in_either_package_where_the_unguarded_one_is_nan(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    importing = ("import lightning as L", f"import {package} as L")
    found = run_changed("lightning_trainer.py", importing)
    assert found["trainer"].callback_metrics["loss"] < 0.5 and found["guard"].fp32_modules == {"net.0": "all"}
    unguarded = run_changed("lightning_trainer.py", importing, ("[guard]", "[]"), ("max_epochs=5", "max_epochs=1"))
    assert unguarded["trainer"].callback_metrics["loss"].isnan()


@pytest.mark.hub
def test_resnet18_inference_is_cured_of_the_simulated_fault():
    found = runpy.run_path(str(EXAMPLES / "resnet18_inference.py"))
    assert [(incident.cause, incident.module) for incident in found["guard"].incidents] == [("kernel", "conv1")]
    in_fp32 = found["model"](found["images"])
    torch.testing.assert_close(found["logits"].float(), in_fp32, rtol=0, atol=0.1)


@pytest.fixture
def run_with_accelerate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    forget_accelerate()
    yield lambda name: runpy.run_path(str(EXAMPLES / name))
    forget_accelerate()


def test_the_accelerate_loop_skips_its_bad_batch_and_learns(run_with_accelerate, capsys):
    guard = run_with_accelerate("accelerate_loop.py")["guard"]
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 0.5 * losses[0] and story(guard) == [("data", "skipped")] * 3


def test_the_trainer_pins_one_layer_and_learns_where_the_unguarded_one_logs_zero(run_with_accelerate):
    found = run_with_accelerate("transformers_trainer.py")
    with found["guard"] as guard:
        losses = logged(found["trainer"])
    assert 0 < losses[-1] < 0.9 * losses[0] and list(guard.fp32_modules) == ["model.layers.1.mlp.down_proj"]

    unguarded = found["Trainer"](remove_pins(found["model"]), found["arguments"], train_dataset=found["texts"])
    assert unguarded.train().training_loss == 0
