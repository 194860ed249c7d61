"""The command line of ``amp-recipes run``. It imports no torch, and ends by becoming the program."""

import argparse
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

SETTINGS_VARIABLE = "AMP_RECIPES_RUN"
_BOOT = str(Path(__file__).with_name("boot"))
_NOT_FOUND_STATUS = 127  # as from a shell

_USAGE = """amp-recipes run [options] train.py [its arguments]
       amp-recipes run [options] -m module [its arguments]
       amp-recipes run [options] -- torchrun --nproc-per-node 2 train.py"""
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FOR_ALL: dict[str, dict[str, Any]] = {
    "stop_on_incident": {"action": "store_true", "help": "raise at the first fault"},
    "fp32_modules": {"action": "append", "metavar": "PATH", "help": "pin this path or glob from the start; repeatable"},
    "max_fp32_share": {"type": float, "metavar": "SHARE", "help": "the most that pins may hold of a model's weights"},
    "audit_every": {"type": int, "metavar": "N", "help": "calls between two audits for rounding errors; 0 for none"},
    "save_batches": {"type": int, "metavar": "N", "help": "keep the inputs of that many failed calls"},
    "replay": {**_SWITCH, "help": "whether a failed call may run again"},
    "master_weights": {**_SWITCH, "help": "whether half-precision weights may get fp32 masters"},
}
FOR_TRAINERS: dict[str, dict[str, Any]] = {
    "patience": {"type": int, "metavar": "N", "help": "stop after that many skipped batches in a row"},
    "on_divergence": {"choices": ["warn", "stop", "roll_back"]},
    "max_rollbacks": {"type": int, "metavar": "N"},
    "restore_point_dir": {"metavar": "FOLDER"},
    "growth_interval": {"type": int, "metavar": "N"},
    **{name: {"type": float, "metavar": "X"} for name in ("init_scale", "min_scale", "max_scale")},
    **{name: {"type": float, "metavar": "X"} for name in ("growth_factor", "backoff_factor")},
}


def place_for_logs(log_dir: Any) -> dict[str, Any]:
    """Return the settings that say where this launch keeps its files. A default folder waits for an incident."""
    default = os.path.join("_amp_recipes", time.strftime("%Y-%m-%d_%H-%M-%S"))  # uploads to a hub leave out "_*"
    folder = os.path.abspath(log_dir or default)
    return {"logs": {"folder": folder, "only_incidents": not log_dir, "launch": os.urandom(6).hex()}}


def main(arguments: Sequence[str]) -> NoReturn:
    parser = _parser()
    settings = vars(parser.parse_args(arguments))
    command = _command(parser, settings.pop("program"), settings.pop("module", None))
    settings |= place_for_logs(settings.pop("log_dir", None))
    if options := {name: value for name, value in settings.items() if name in _FOR_ALL | FOR_TRAINERS}:
        from amp_recipes.run.options import with_every_ability  # it imports torch

        try:
            with_every_ability("run", options)
        except ValueError as error:
            parser.error(str(error))
    search_path = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, SETTINGS_VARIABLE: json.dumps(settings)}
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores them, which the program would inherit
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        parser.exit(_NOT_FOUND_STATUS, f"amp-recipes: cannot start {command[0]!r}: {error.strerror}.\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "amp-recipes run",
        _USAGE,
        "Run a PyTorch program as it is, and cure what half precision spoils in it.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, default=[], help="a script, or any command after --")
    parser.add_argument("--explain", action="store_true", help="change nothing, and only report")
    parser.add_argument("--log-dir", metavar="FOLDER", help="for the logs and pins; by default in ./_amp_recipes")
    trainers = parser.add_argument_group("for a Lightning or transformers Trainer, as in AmpGuard")
    for group, flags in ((parser, _FOR_ALL), (trainers, FOR_TRAINERS)):
        for name, details in flags.items():
            group.add_argument(f"--{name.replace('_', '-')}", **details)
    return parser


def _command(parser: argparse.ArgumentParser, program: list[str], module: list[str] | None) -> list[str]:
    if module:
        return [sys.executable, "-m", *module, *program]
    if program[:1] == ["--"]:
        program = program[1:]
    if not program:
        parser.error("name the program to run, as in: amp-recipes run train.py")
    is_script = program[0].endswith(".py") or (os.path.exists(program[0]) and shutil.which(program[0]) is None)
    return [sys.executable, *program] if is_script else program
