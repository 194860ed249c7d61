"""Python imports this file as it starts, in every process under ``amp-recipes run``, whose PYTHONPATH leads here.

That Python may be an old one, and need not have this package installed.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_BESIDE_THE_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_OLDEST_PYTHON = (3, 11)


def _load(name: str, search_path: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, search_path)
    if spec is not None and spec.loader is not None:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _start() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        sys.stderr.write("amp-recipes: " + sys.executable + " is older than Python 3.11, so it runs unguarded.\n")
        return
    _load("amp_recipes", [_BESIDE_THE_PACKAGE])  # alone: the packages beside it may not be the program's
    from amp_recipes.launch.start import guard_once_torch_is_imported

    guard_once_torch_is_imported(json.loads(os.environ["AMP_RECIPES_RUN"]))


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if "AMP_RECIPES_RUN" in os.environ:
    _start()
_load("sitecustomize", sys.path)  # the one that this file hides
