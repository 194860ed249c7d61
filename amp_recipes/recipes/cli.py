"""The command line behind ``python train.py`` and ``amp-recipes``."""

import argparse
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core import rank_zero
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from amp_recipes.recipes.conf_files import CONF_DIR, recipe_descriptions, with_package
from amp_recipes.recipes.errors import TRACEBACK_VARIABLE, RecipeError, inform
from amp_recipes.recipes.overrides import check_arguments, explain, is_override, keep_paths_as_typed, key_of
from amp_recipes.recipes.run import compare, run
from amp_recipes.recipes.settings import Settings
from amp_recipes.recipes.summary import summary, table

NON_FINITE_STATUS = 1
MISTAKE_STATUS = 2

USAGE = """
  {command} +recipe=vgg_frcnn                 the cure
  {command} +recipe=vgg_frcnn guard=none      the failure
  {command} +recipe=vgg_frcnn compare=true    fp32, unguarded and guarded, in one table
  {command} +recipe=vgg_frcnn --help          every key that can be set

To check half precision on this device: amp-recipes doctor"""


class EndedNonFinite(Exception):
    """Raised by a job of a sweep: Hydra runs the remaining jobs before it passes this on."""


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", action="append", default=[])
    # If the parser knew the short form -cd, it would take Hydra's -c for an abbreviation of it.
    known, others = parser.parse_known_args([re.sub(r"^-cd(?==|$)", "--config-dir", each) for each in sys.argv[1:]])
    # Hydra wants the overrides in one piece, and DDP appends some of its own for the other ranks.
    sys.argv[1:] = [f"--config-dir={folder}" for folder in known.config_dir] + sorted(others, key=is_override)
    # So that _target_ finds the user's own modules, as it would for a script beside them.
    sys.path += [os.path.abspath(folder) for folder in (".", *known.config_dir)]

    with _mistakes_in_short():
        if not others and all(map(os.path.isdir, known.config_dir)):
            print(_listing(known.config_dir))
            return
        check_arguments(others)
        sys.argv[1:] = [with_package(each, known.config_dir) for each in sys.argv[1:]]
        _quieten_lightning()
        try:
            hydra.main(str(CONF_DIR), "config", version_base="1.3")(_job)()
        except EndedNonFinite:
            print("At least one run of the sweep was stopped, or ended with NaN or inf.", file=sys.stderr)
            sys.exit(NON_FINITE_STATUS)
        except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
            if any(frame.f_code is _job.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
                raise
            if not isinstance(error, OSError):
                raise RecipeError(f"a file under `defaults:` is not YAML in UTF-8. Save it so. {error}") from error
            if error.filename is None:  # Hydra's error for a missing config is an OSError too
                raise
            raise RecipeError(f"cannot make the run's directory ({error}). Name another: hydra.run.dir=PATH") from error


def _job(config: DictConfig) -> float | None:
    """Run one composed config, and return its metric, which a sweeper can optimize."""
    hydra_config = HydraConfig.get()
    directory = Path(hydra_config.runtime.output_dir)
    sweeping = hydra_config.mode == RunMode.MULTIRUN
    if sweeping:  # DDP starts the other ranks with these arguments, and their clocks would name another directory
        sys.argv.append(f'hydra.sweep.dir="{hydra_config.sweep.dir}"')

    keys = {key_of(override).partition(".")[0] for override in hydra_config.overrides.task}
    if "fault" in keys and "fault_on_own_data" not in keys:
        with open_dict(config):
            config.fault_on_own_data = True

    with _mistakes_in_short():
        keep_paths_as_typed(config, hydra_config.overrides.task)
        settings = Settings.from_config(config)
        if settings.fault_is_withheld:
            inform("No fault is simulated on your own data. fault_on_own_data=true turns it on.")
        if settings.compare:
            results = compare(config, directory)
            report = table(results)
            score = None
            failed = any(result.failed for name, runs in results.items() for result in runs if name != "unguarded")
        else:
            result = run(settings, directory)
            report = summary(result)
            score = result.score
            failed = result.failed

    if rank_zero_only.rank == 0:  # type: ignore[attr-defined]  # another rank's failure would get rank zero killed
        inform("%s", report)
        if failed:
            raise EndedNonFinite if sweeping else SystemExit(NON_FINITE_STATUS)
    return score


def _listing(config_dirs: list[str]) -> str:
    recipes = recipe_descriptions(*config_dirs)
    width = max(map(len, recipes))
    lines = [f"  {name:<{width}}  {description}" for name, description in recipes.items()]
    program = Path(sys.argv[0]).name
    return "\n".join(
        ["Recipes:", *lines, USAGE.format(command=f"python {program}" if program.endswith(".py") else program)]
    )


def _quieten_lightning() -> None:
    """Leave the console to the progress bar, the incidents and real warnings."""
    rank_zero.log.addFilter(_is_not_chatter)  # the one logger that both of Lightning's packages speak through
    for message in (".*does not have many workers", ".*in eval mode at the start of training", ".*LeafSpec"):
        warnings.filterwarnings("ignore", message)


def _is_not_chatter(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in ("TPU available", "Tip: ", "to estimate number of"))


@contextmanager
def _mistakes_in_short() -> Iterator[None]:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to us
    try:
        yield
    except (RecipeError, CompactHydraException, OmegaConfBaseException) as error:
        if os.environ.get(TRACEBACK_VARIABLE) == "1":
            raise
        print(f"Error: {explain(error, sys.argv[1:])}", file=sys.stderr)
        sys.exit(MISTAKE_STATUS)
