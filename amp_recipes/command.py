"""The ``amp-recipes`` command: ``run``, ``report``, ``doctor``, or else a recipe."""

import sys

_HELP = """amp-recipes finds, explains and cures NaN in half precision.

  amp-recipes run train.py ...    run a program as it is, and cure it; also: run -- torchrun ...
  amp-recipes report FOLDER       write FOLDER/report.html, a page about the runs that logged there
  amp-recipes doctor              check half precision, and the guard, on this device
  amp-recipes                     list the recipes, each a reported failure and its cure
  amp-recipes +recipe=NAME        run one

Each takes --help."""


def main() -> None:
    """Each is imported only when it is called for: only the recipes need the recipes' packages."""
    command = sys.argv[1:2]
    if sys.argv[1:] in (["--help"], ["-h"]):
        print(_HELP)
    elif command == ["run"]:
        from amp_recipes.launch.cli import main as run

        run(sys.argv[2:])
    elif command == ["report"]:
        from amp_recipes.reporting.page.cli import main as report

        report(sys.argv[2:])
    elif command == ["doctor"]:
        from amp_recipes.doctor.cli import main as doctor

        sys.exit(doctor(sys.argv[2:]))
    else:
        from amp_recipes.recipes.cli import main as recipes

        recipes()
