import accelerate
import lightning as L
import pytest
import torch
import transformers
from lightning.pytorch.cli import LightningCLI
from torch import nn

from amp_recipes import AmpGuard, CpuFp16
from amp_recipes.reporting import read_incidents
from amp_recipes.reporting.page.folder import read_folder
from tests.hosts.hugging_face import LLAMA_PIN, forget_accelerate, llama, make_accelerator
from tests.launch.test_loops import batches, is_finite, network
from tests.toys import Toy, mlp, regression

pytestmark = pytest.mark.cpu_only("the programs choose their own device")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    forget_accelerate()
    yield
    forget_accelerate()


def fit(model, **options):
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, **options)
    trainer.fit(model)
    return trainer


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_lightning_trainer_gets_one_guard(has_its_own, launched, tmp_path):
    model, own = Toy(mlp(), regression(3, nan_in=[1])), [AmpGuard()] * has_its_own
    _, incidents = launched(lambda: fit(model, callbacks=list(own), plugins=[CpuFp16()]))
    (incident,) = [*incidents, *(each for guard in own for each in guard.incidents)]
    assert (incident.stage, incident.cause, incident.action) == ("train", "data", "skipped") and is_finite(model)
    assert (tmp_path / "log").exists() != has_its_own


def test_a_lightning_command_line_gets_its_guard(launched, monkeypatch):
    class Model(Toy):
        def __init__(self):
            super().__init__(mlp(), regression(3, nan_in=[1]))

    flags = "--trainer.accelerator cpu --trainer.max_epochs 1 --trainer.precision bf16-mixed --seed_everything false"
    monkeypatch.setattr("sys.argv", ["train.py", "fit", *flags.split()])
    cli, (incident,) = launched(lambda: LightningCLI(Model))
    assert (incident.stage, incident.cause, incident.action) == ("train", "data", "skipped") and is_finite(cli.model)


def test_a_lightning_trainer_that_the_guard_refuses_runs_without_it(launched, capsys):
    class FSDPLike(L.pytorch.strategies.SingleDeviceStrategy):
        __module__ = "lightning.pytorch.strategies"

    trainer, _ = launched(lambda: fit(Toy(mlp(), regression(3)), strategy=FSDPLike()))
    assert trainer.global_step == 3 and "gets no guard of its own" in capsys.readouterr().err


class Regression(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.net = network(gain)

    def forward(self, x, y):
        with torch.autocast("cpu", torch.float16):
            return {"loss": nn.functional.mse_loss(self.net(x), y)}


def test_a_subclass_of_transformers_trainer_gets_its_guard_and_prints_as_before(launched, tmp_path, capsys):
    class Own(transformers.Trainer):
        runs = 0

        def train(self):
            self.runs += 1
            return super().train()

    def program():
        samples = [{"x": x, "y": y} for batch in batches(2) for x, y in zip(*batch, strict=True)]
        args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, disable_tqdm=True, logging_steps=1)
        trainer = Own(Regression(1e5), args, train_dataset=samples)
        trainer.train()
        return trainer

    trainer, (incident,) = launched(program)
    assert (incident.stage, incident.module, incident.action) == ("train", "net.0", "pinned")
    assert trainer.runs == 1 and is_finite(trainer.model) and "amp/" not in capsys.readouterr().out
    assert read_incidents(tmp_path / "log") == [incident]
    assert (tmp_path / "log" / "trainer_model" / "fp32_pins.json").exists()
    for folder in (tmp_path / "log", tmp_path):  # the second also holds the Trainer's own copy
        (run,), _ = read_folder(str(folder))
        assert [each.time for each in run.incidents] == [incident.time] and len(run.parts) == 1 and run.parts[0].losses


@pytest.mark.parametrize("host", ["accelerate", "fabric"])
def test_a_frameworks_plain_loop_is_cured(host, launched):
    model = Regression(1e5)

    def program():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        framework = (
            make_accelerator("bf16") if host == "accelerate" else L.Fabric(accelerator="cpu", precision="bf16-mixed")
        )
        prepared, optimizer = (framework.prepare if host == "accelerate" else framework.setup)(model, optimizer)
        for x, y in batches(3):
            optimizer.zero_grad()
            framework.backward(prepared(x, y)["loss"])
            optimizer.step()

    _, (incident,) = launched(program)
    assert (incident.module, incident.action) == ("net.0", "pinned") and is_finite(model)
    assert not model.net[3].bias.equal(network()[3].bias)


def test_a_model_whose_weights_are_offloaded_is_cured(launched, tmp_path):
    def generate(model):
        return model.generate(torch.tensor([[3, 4, 5, 6]]), min_new_tokens=2, max_new_tokens=2).tolist()

    expected = generate(llama(overflows=True).eval())
    model = accelerate.disk_offload(llama(overflows=True).half().eval(), tmp_path / "weights", execution_device="cpu")
    assert generate(model) != expected
    tokens, (incident,) = launched(lambda: generate(model))
    assert (tokens, incident.module) == (expected, LLAMA_PIN) and model.get_submodule(LLAMA_PIN).weight.is_meta
