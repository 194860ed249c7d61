"""The command line of ``amp-recipes report``."""

import argparse
import os
from collections.abc import Sequence

from fsspec.core import url_to_fs

from amp_recipes.reporting.messages.phrases import as_text

FILE_NAME = "report.html"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "amp-recipes report",
        description=f"Write FOLDER/{FILE_NAME}: one page that opens offline, with no training data and no paths.",
    )
    parser.add_argument("folder", metavar="FOLDER", help="where a run has logged, or a folder above that")
    folder = parser.parse_args(arguments).folder

    from amp_recipes.reporting.page.folder import read_folder  # these are slow to import
    from amp_recipes.reporting.page.render import render
    from amp_recipes.reporting.page.verdict import verdict_on

    path = os.path.join(folder, FILE_NAME)
    try:
        runs, problems = read_folder(folder)
        filesystem, location = url_to_fs(path)
        filesystem.pipe_file(location, render(runs, problems).encode())
    except (OSError, ValueError, ImportError) as error:  # the last for a URL whose store needs a package
        parser.exit(1, f"amp-recipes report: {as_text(str(error))}\n")
    latest = runs[-1]
    which = f"The latest of {len(runs)} runs, in {latest.folder or folder}:" if len(runs) > 1 else ""
    lines = [*problems, which, verdict_on(latest).headline, latest.simulated, f"The report is {path}"]
    print("\n".join(as_text(line) for line in lines if line))
