import inspect
import re
import sys
import tomllib

import pytest
from lightning.pytorch import Callback
from omegaconf import OmegaConf

import amp_recipes
from amp_recipes.recipes.building import build
from amp_recipes.recipes.conf_files import CONF_DIR
from amp_recipes.recipes.errors import RecipeError
from amp_recipes.recipes.run import run
from amp_recipes.recipes.settings import EXTRA_PACKAGES, Settings
from tests.recipes.conftest import QUIET_CPU, composed

GUARDS = {
    "amp_guard": "AmpGuard",
    "non_finite_check": "NonFiniteCheck",
    "fp32_fallback": "Fp32Fallback",
    "loss_scaling": "LossScaling",
    "master_weights": "MasterWeights",
}


@pytest.mark.parametrize(("choice", "name"), GUARDS.items())
def test_every_option_of_a_callback_is_a_key_with_the_same_default(choice, name):
    callback = getattr(amp_recipes, name)
    guard = Settings.from_config(composed("+recipe=pure_half", f"guard={choice}")).guard
    defaults = {
        option: list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        for option, parameter in inspect.signature(callback).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }

    assert guard == {"_target_": f"amp_recipes.{name}", **defaults}
    assert type(build("guard", guard, Callback)) is callback


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model": {"_target_": None}}, "Add +recipe=NAME"),
        ({"model": {"_target_": "nowhere.Model"}}, "nowhere.Model"),
        ({"model": {"_target_": "torch.nn.ReLU"}}, "must give a lightning.pytorch.LightningModule"),
        ({"guard.patience": -1}, "patience"),
        ({"guard": {"_target_": "amp_recipes.recipes.float_step.FloatStep"}}, "Add precision=16-true"),
        ({"trainer.max_epoch": 3}, "trainer.max_epoch. Did you mean max_epochs"),
        ({"precision": "fp16"}, "Choose from: 16-mixed"),
        ({"data.batch_size": "4"}, "data.batch_size must be a number"),
        ({"trainer.max_epochs": "two"}, "trainer.max_epochs must be a number"),
        ({"trainer.strategy": "ddp_spawn"}, "Use trainer=ddp"),
        ({"seeds": 3}, "compare=true"),
        ({"resume": "nowhere.ckpt"}, "nowhere.ckpt"),
        ({"resume": __file__}, "test_settings.py is not a checkpoint"),
        ({"metric": "val/los", "guard": None}, "Did you mean val/loss?"),
        ({"model.heads": 3}, "a multiple of twice the heads"),
        ({"data.period": 32}, "data.period must lie between 0 and data.length"),
    ],
)
def test_a_wrong_setting_gets_a_short_message(changes, expected, tmp_path):
    config = composed("+recipe=loss_spike", *QUIET_CPU, "trainer.max_steps=1", "trainer.limit_val_batches=1")
    for key, value in changes.items():
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    with pytest.raises(RecipeError, match=re.escape(expected)) as raised:
        run(Settings.from_config(config), tmp_path)
    assert len(str(raised.value).splitlines()) <= 4


def test_a_config_saved_by_the_first_release_keeps_its_fault():
    config = OmegaConf.to_container(composed("+recipe=vgg_frcnn", "data.images=photos"))
    assert Settings.from_config(OmegaConf.create(config)).fault_is_withheld
    del config["fault_on_own_data"]
    assert not Settings.from_config(OmegaConf.create(config)).fault_is_withheld


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(RecipeError, match=r'(?s)pip install "\.\[recipes\]".*pip install scikit-learn$'):
        Settings.from_config(composed("+recipe=vgg_frcnn"))
    assert Settings.from_config(composed("model._target_=own.Model")).model == {"_target_": "own.Model"}


def test_the_packages_that_are_checked_for_are_the_extra():
    project = tomllib.loads((CONF_DIR.parent / "pyproject.toml").read_text())["project"]
    assert set(EXTRA_PACKAGES.values()) == set(project["optional-dependencies"]["recipes"])
