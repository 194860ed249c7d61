"""Find and check the YAML files of `conf/`, and the user's own, before Hydra reads them."""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from amp_recipes.recipes.errors import RecipeError

_IN_WHEEL = Path(__file__).resolve().parents[1] / "conf"
CONF_DIR = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_WHEEL.parents[1] / "conf"
_HEADER = "# @package"


def recipe_descriptions(*extra_dirs: str) -> dict[str, str]:
    """Return each recipe's one-line description, by its name."""
    folders = [*map(Path, extra_dirs), CONF_DIR]
    paths = [path for folder in folders for path in sorted(folder.glob("recipe/[!.]*.yaml"))]
    return {path.stem: str(_read(path)[1].get("description") or "") for path in paths}


def with_package(argument: str, extra_dirs: Sequence[str]) -> str:
    """Check the files that ``group=name`` chooses, and return the argument as Hydra needs it.

    Hydra sees a file's ``# @package`` line only at the very top, and not behind a byte-order mark. A recipe always
    belongs in the global package, so the argument can say that in the line's place.
    """
    key, _, names = argument.partition("=")
    folders = [Path(folder, key.lstrip("+")) for folder in (*extra_dirs, str(CONF_DIR))]
    files = [name.removesuffix(".yaml") + ".yaml" for name in names.strip("[]").split(",")]
    paths = [folder / file for folder in filter(os.path.isdir, folders) for file in files]
    for path in filter(os.path.isfile, paths):
        text, _ = _read(path)
        if key == "+recipe" and not text.startswith(_HEADER):
            argument = f"+recipe@_global_={names}"
        elif text.startswith(f"\N{BYTE ORDER MARK}{_HEADER}"):
            raise RecipeError(f"{path} has a byte-order mark that hides its first line. Save it as UTF-8 without one.")
    return argument


def _read(path: Path) -> tuple[str, dict]:
    """Return the file's text and its content. Hydra's own errors would not all name the file."""
    try:
        text = path.read_text(encoding="utf-8")
        content = yaml.safe_load(text) or {}
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise RecipeError(f"{path} is not UTF-8 text, but perhaps UTF-16. Save it as UTF-8.") from error
    except (OSError, yaml.YAMLError) as error:
        raise RecipeError(f"cannot read {path}: {error}".replace('in "<unicode string>", ', "at ")) from error
    if not isinstance(content, dict):
        raise RecipeError(f"{path} must hold lines of the form `key: value`")
    return text, content
