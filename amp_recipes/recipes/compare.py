"""Runs a recipe's variants side by side."""

from __future__ import annotations

import logging
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf, open_dict

from amp_recipes.recipes.run import Result, run
from amp_recipes.recipes.settings import Settings

log = logging.getLogger(__name__)


def compare(config: DictConfig, directory: Path) -> dict[str, list[Result]]:
    """Each variant's results, one for each seed. Every run logs into a subdirectory of its own."""
    base = Settings.from_config(config)
    plan = [  # all checked before the first is run
        (name, _variant(config, name, seed))
        for seed in range(base.seed, base.seed + base.seeds)
        for name, changes in base.variants.items()
        if changes is not None
    ]
    results: dict[str, list[Result]] = {name: [] for name, _ in plan}
    for number, (name, settings) in enumerate(plan, start=1):
        rank_zero_only(log.info)(f"\nRun {number} of {len(plan)}: {name}, seed {settings.seed}")
        results[name].append(run(settings, directory / name / f"seed_{settings.seed}"))
    return results


def _variant(config: DictConfig, name: str, seed: int) -> Settings:
    variant = config.copy()
    with open_dict(variant):
        variant.seed = seed
        for key, value in config.variants[name].items():
            if key in ("guard", "fault"):  # another callback takes other options
                variant[key] = value
            else:
                OmegaConf.update(variant, key, value)
    return Settings.from_config(variant)
