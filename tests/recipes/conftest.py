import json
import logging
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from PIL import Image

from amp_recipes.recipes.cli import main
from amp_recipes.recipes.conf_files import CONF_DIR
from amp_recipes.recipes.overrides import key_of
from amp_recipes.recipes.run import run
from amp_recipes.recipes.settings import Settings

QUIET_CPU = ["trainer.accelerator=cpu", "trainer.enable_progress_bar=false"]


@cache
def _composed_files(choices):
    with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        return compose("config", list(choices))


def composed(*overrides):
    """Composing takes longer than a short run, so it is done once for each choice of files."""
    choices = [each for each in overrides if (CONF_DIR / key_of(each)).is_dir()]
    config = _composed_files(tuple(choices)).copy()
    config.merge_with_dotlist([each for each in overrides if each not in choices])
    return config


def logged_incidents(directory):
    return [json.loads(line) for line in Path(directory, "incidents.jsonl").read_text().splitlines()]


def save_image(path, size=(40, 32), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return path


@pytest.fixture(autouse=True)
def _environment():
    with mock.patch.dict(os.environ):  # seed_everything writes to it
        yield


@pytest.fixture
def run_recipe(tmp_path_factory):
    def run_recipe(name, *overrides, checkpoint=False):
        saving = [] if checkpoint else ["callbacks.checkpoint=null"]
        config = composed(f"+recipe={name}", *QUIET_CPU, *saving, *overrides)
        return run(Settings.from_config(config), tmp_path_factory.mktemp(name))

    return run_recipe


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process, in an empty directory. An exception that escapes fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    root = logging.getLogger()
    level = root.level
    monkeypatch.setattr(root, "handlers", [])

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *map(str, arguments)])
        status = 0
        try:
            main()
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capsys.readouterr())

    yield command
    for handler in root.handlers:
        handler.close()
    root.setLevel(level)
