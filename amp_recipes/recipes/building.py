"""Build the model, the data, the callbacks and the Trainer that the settings name."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16
from amp_recipes.recipes.errors import RecipeError, did_you_mean, quoted
from amp_recipes.recipes.settings import Settings

T = TypeVar("T")
NUMBER_ANNOTATIONS = (int, float, int | None, float | None, "int", "float", "int | None", "float | None")
BOOL_ANNOTATIONS = (bool, bool | None, "bool", "bool | None")


def build(key: str, config: dict[str, Any] | None, kind: type[T]) -> T | None:
    """The object that ``config`` names by ``_target_``, or None if that is null."""
    options = {name: value for name, value in (config or {}).items() if name != "_target_"}
    if not config or config.get("_target_") is None:
        if options:
            raise RecipeError(f"{key} has no _target_, so nothing would use {', '.join(options)}")
        return None
    target = config["_target_"]
    try:
        _check_keys(key, options, instantiate({"_target_": target, "_partial_": True}).func)
        built = instantiate(config, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__ or error
        if isinstance(cause, RecipeError):
            raise cause from cause.__cause__
        raise RecipeError(f"{key} ({target}): {quoted(cause)}") from error
    if not isinstance(built, kind):
        raise RecipeError(f"{key}._target_ must give a lightning.pytorch.{kind.__name__}, and {target} does not")
    return built


def build_model_and_data(settings: Settings) -> tuple[LightningModule, LightningDataModule | None]:
    data = build("data", settings.data, LightningDataModule)
    config = settings.model
    if config.get("num_classes", 0) is None and hasattr(data, "num_classes"):
        config = {**config, "num_classes": data.num_classes}  # type: ignore[union-attr]
    model = build("model", config, LightningModule)
    assert model is not None  # the settings have checked its target
    return model, data


def build_trainer(settings: Settings, directory: Path, precision: str, callbacks: list[Callback | None]) -> Trainer:
    """A Trainer that logs straight into ``directory``, and on a CPU runs real fp16."""
    _check_keys("trainer", settings.trainer, Trainer)
    options = dict(instantiate(settings.trainer, _convert_="all"))
    if options.get("accelerator", "auto") == "auto":  # Lightning would also pick MPS, which is untested
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    on_cpu = options["accelerator"] == "cpu"
    if on_cpu and options.get("devices") == "auto":
        options["devices"] = 2
    if on_cpu and precision == "16-mixed":
        options["plugins"] = [*options.get("plugins", []), CpuFp16()]
    else:
        options["precision"] = precision

    if "callbacks" in options:
        raise RecipeError("name further callbacks under the top-level key callbacks, not under trainer")
    configured = [build(f"callbacks.{name}", config, Callback) for name, config in settings.callbacks.items()]
    present = [callback for callback in (*callbacks, *configured) if callback is not None]
    if not options.setdefault("enable_checkpointing", any(isinstance(each, ModelCheckpoint) for each in present)):
        present = [callback for callback in present if not isinstance(callback, ModelCheckpoint)]
    options.setdefault("logger", TensorBoardLogger(directory, name="", version="", default_hp_metric=False))
    options.setdefault("default_root_dir", directory)
    return Trainer(**options, callbacks=present)


def _check_keys(key: str, options: dict[str, Any], target: Callable[..., Any]) -> None:
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in options.items():
        if name in parameters:
            if isinstance(value, str) and parameters[name].annotation in NUMBER_ANNOTATIONS:
                raise RecipeError(f"{key}.{name} must be a number, without quotes, not {value!r}")
            if isinstance(value, str) and parameters[name].annotation in BOOL_ANNOTATIONS:  # "false" would be true
                raise RecipeError(f"{key}.{name} must be true or false, without quotes, not {value!r}")
        elif not takes_any and not name.startswith("_"):
            hint = did_you_mean(name, parameters) if parameters else "It takes no options."
            raise RecipeError(f"unknown key {key}.{name}. {hint}")
