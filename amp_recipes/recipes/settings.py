"""The composed config as checked, plain data, and the model, data and Trainer that are built from it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar
from zipfile import is_zipfile

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from omegaconf import DictConfig, OmegaConf

from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16
from amp_recipes.recipes.errors import RecipeError, did_you_mean, quoted

PRECISIONS = ("16-mixed", "16-true", "bf16-mixed", "bf16-true", "32-true")
NEEDS_EXTRA = ("amp_recipes.recipes.models.", "amp_recipes.recipes.data.")
EXTRA_PACKAGES = {  # module -> distribution
    "torchvision": "torchvision",
    "sklearn": "scikit-learn",
    "PIL": "pillow",
    "pycocotools": "pycocotools",
    "huggingface_hub": "huggingface-hub",
    "safetensors": "safetensors",
}
T = TypeVar("T")

NUMBER_ANNOTATIONS = (int, float, int | None, float | None, "int", "float", "int | None", "float | None")
BOOL_ANNOTATIONS = (bool, bool | None, "bool", "bool | None")


@dataclass
class Settings:
    """The top-level keys; conf/config.yaml explains them."""

    description: str | None
    seed: int
    precision: str
    fit_in_fp32: bool
    resume: str | None
    model: dict[str, Any]
    data: dict[str, Any] | None
    metric: str | None
    trainer: dict[str, Any]
    guard: dict[str, Any] | None
    fault: dict[str, Any] | None
    callbacks: dict[str, dict[str, Any] | None]
    compare: bool
    seeds: int
    variants: dict[str, dict[str, Any] | None]
    fault_on_own_data: bool = True

    @classmethod
    def from_config(cls, config: DictConfig) -> Settings:
        known = [field.name for field in fields(cls)]
        for key in map(str, config):
            if key not in known:  # Hydra refuses a mistyped key on the command line, but not in a file
                raise RecipeError(f"unknown key {key}. {did_you_mean(key, [*known, 'recipe'])}")
        for key in ("model", "data", "trainer", "guard", "fault"):
            if isinstance(value := config.get(key), str):
                raise RecipeError(
                    f"{key} must be a mapping, not {value!r}. A recipe file names a class with `_target_`, and picks "
                    "a guard, fault or trainer under `defaults:`, as in `- override /guard: none`."
                )
        resolved = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(cls), resolved))
        assert isinstance(settings, cls)
        return settings

    @property
    def fault_is_withheld(self) -> bool:
        """A recipe's simulated fault is a demonstration, and must not harm a run on real data unasked."""
        data = self.data or {}
        own_data = data.get("images") is not None or not str(data.get("_target_")).startswith(NEEDS_EXTRA)
        return own_data and not self.fault_on_own_data and (self.fault or {}).get("_target_") is not None

    def __post_init__(self) -> None:
        if not self.model.get("_target_"):
            raise RecipeError("there is no model. Add +recipe=NAME, or name your own: model._target_=module.Class")
        if self.precision not in PRECISIONS:
            raise RecipeError(f"unknown precision {self.precision}. Choose from: {', '.join(PRECISIONS)}.")
        if "precision" in self.trainer:
            raise RecipeError(f"use precision={self.trainer['precision']}, not trainer.precision")
        if any(start in str(self.trainer.get("strategy")) for start in ("spawn", "fork", "notebook")):
            raise RecipeError("that strategy spawns processes whose results a recipe cannot read. Use trainer=ddp.")
        if self.seeds < 1:
            raise RecipeError(f"seeds must be 1 or more, not {self.seeds}")
        if self.seeds > 1 and not self.compare:
            raise RecipeError("seeds is for compare=true. To repeat a single run, use --multirun seed=0,1,2")
        if self.resume is not None:
            if self.compare:
                raise RecipeError("compare=true trains each variant from the start, so it cannot take resume")
            self.resume = _checkpoint(self.resume)
        if any(str(part.get("_target_")).startswith(NEEDS_EXTRA) for part in (self.model, self.data or {})):
            _require_extra()


def _checkpoint(resume: str) -> str:
    path = Path(resume).expanduser()
    if path.is_dir():
        path = path / "checkpoints" / "last.ckpt"
    if not path.is_file():
        raise RecipeError(f"resume: there is no checkpoint {path.absolute()}")
    if not is_zipfile(path):
        raise RecipeError(f"resume: {path} is not a checkpoint, or was cut short")
    return str(path)


def _require_extra() -> None:
    if missing := [package for module, package in EXTRA_PACKAGES.items() if find_spec(module) is None]:
        raise RecipeError(
            f"the recipes need the extra `recipes`, and {', '.join(missing)} is not installed. Run\n"
            '  pip install ".[recipes]"\n'
            "in the checkout, or anywhere:\n"
            f"  pip install {' '.join(missing)}"
        )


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
