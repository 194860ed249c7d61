"""The composed config as checked, plain data."""

from __future__ import annotations

from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from omegaconf import DictConfig, OmegaConf

from amp_recipes.recipes.errors import RecipeError, did_you_mean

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
