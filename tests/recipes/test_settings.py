import inspect
import sys
import tomllib

import pytest
from lightning.pytorch import Callback

import amp_recipes
from amp_recipes.recipes.assembly import build
from amp_recipes.recipes.config_files import CONF_DIR
from amp_recipes.recipes.errors import RecipeError
from amp_recipes.recipes.settings import EXTRA_PACKAGES, Settings
from tests.recipes.conftest import composed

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


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(RecipeError, match=r'(?s)pip install "\.\[recipes\]".*pip install scikit-learn$'):
        Settings.from_config(composed("+recipe=vgg_frcnn"))
    assert Settings.from_config(composed("model._target_=own.Model")).model == {"_target_": "own.Model"}


def test_the_packages_that_are_checked_for_are_the_extra():
    project = tomllib.loads((CONF_DIR.parent / "pyproject.toml").read_text())["project"]
    assert set(EXTRA_PACKAGES.values()) == set(project["optional-dependencies"]["recipes"])
