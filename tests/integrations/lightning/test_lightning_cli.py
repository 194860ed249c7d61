"""LightningCLI makes the callbacks and the plugin from their signatures, in either package."""

import importlib
import inspect

import pytest
import yaml
from jsonargparse import ArgumentParser

import amp_recipes
from tests.integrations.lightning.test_both_lightnings import CURED_AND_SKIPPED, Automatic
from tests.toys import loader, regression, summary

pytest.importorskip("jsonargparse")
pytestmark = pytest.mark.cpu_only("it configures CpuFp16")


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def configured(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["train.py"])

    class Model(Automatic, importlib.import_module(request.param).LightningModule):
        def __init__(self):
            super().__init__()

    def configured(callbacks):
        plugins = [{"class_path": "amp_recipes.CpuFp16"}]
        trainer = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "callbacks": callbacks, "plugins": plugins}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump({"trainer": trainer, "seed_everything": False}))
        return importlib.import_module(f"{request.param}.cli").LightningCLI(Model, args=["-c", "run.yaml"], run=False)

    return configured


def test_a_guard_from_a_config_file_guards_with_its_options(configured):
    options = {"init_scale": 256, "fp32_modules": ["net.3"], "patience": 3}
    cli = configured([{"class_path": "amp_recipes.AmpGuard", "init_args": options}])
    cli.trainer.fit(cli.model, loader(regression(nan_in=[2])))
    guard = cli.trainer.callbacks[0]
    assert summary(guard) == CURED_AND_SKIPPED
    assert (guard.status.loss_scale, guard.fp32_modules) == (256, {"net.0": "all", "net.3": "all"})


@pytest.mark.parametrize("name", ["Fp32Fallback", "LossScaling", "MasterWeights", "NonFiniteCheck"])
def test_each_other_callback_is_made_by_its_name(configured, name):
    assert type(configured([{"class_path": f"amp_recipes.{name}"}]).trainer.callbacks[0]).__name__ == name


@pytest.mark.parametrize("name", ["AmpGuard", "Fp32Fallback", "LossScaling", "NonFiniteCheck", "CpuFp16"])
def test_the_help_describes_every_option(name):
    kind, parser = getattr(amp_recipes, name), ArgumentParser()
    parser.add_class_arguments(kind, "guard")
    described = {action.dest for action in parser._actions if action.help and action.help != "_EMPTY_HELP_"}
    assert {f"guard.{option}" for option in inspect.signature(kind).parameters if option != "unknown"} <= described
