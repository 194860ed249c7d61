"""Check the command line's arguments, and answer a mistake with what works."""

import inspect
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from difflib import get_close_matches

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import CompactHydraException, MissingConfigException, OverrideParseException
from hydra.utils import get_object
from lightning.pytorch import Trainer
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from amp_recipes.recipes.conf_files import CONF_DIR, recipe_descriptions
from amp_recipes.recipes.errors import RecipeError, did_you_mean
from amp_recipes.recipes.settings import NEEDS_EXTRA, Settings

PATH_KEYS = ("data.images", "data.masks", "data.annotations", "model.weights")  # of the recipes' own classes


def is_override(argument: str) -> bool:
    return not argument.startswith("-") and ("=" in argument or argument.startswith("~"))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def check_arguments(arguments: Sequence[str]) -> None:
    """Refuse what Hydra would answer with a traceback, or with advice that is meant for a config file."""
    groups = {folder.name: folder for folder in CONF_DIR.iterdir() if folder.is_dir()}
    keys = {"recipe", *(field.name for field in fields(Settings))}
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key.startswith("--") and key[2:].partition(".")[0] in keys:
            plus = "+" if key == "--recipe" else ""
            raise RecipeError(f"a key takes no dashes. Write {plus}{key[2:]}={value or 'VALUE'}")
        if is_override(argument) and (group := key_of(argument)) in groups and not argument.startswith("~"):
            override = OverridesParser.create().parse_overrides([argument])[0]
            if not override.is_sweep_override() and not isinstance(override.value(), str | list | dict):
                choices = ", ".join(sorted(path.stem for path in groups[group].glob("*.yaml")))
                raise RecipeError(f"there is no {group} named {value}. Choose from: {choices}.")


def keep_paths_as_typed(config: DictConfig, overrides: Sequence[str]) -> None:
    """Put back the paths that Hydra has parsed, as it does ``data.images=01`` to 1, and ``[raw]`` to a list."""
    for key, typed in {key_of(override): override.partition("=")[2] for override in overrides}.items():
        if key in PATH_KEYS and not isinstance(OmegaConf.select(config, key), str | None):
            target = OmegaConf.select(config, f"{key.partition('.')[0]}._target_")
            if str(target).startswith(NEEDS_EXTRA):
                OmegaConf.update(config, key, typed, merge=False)


def explain(error: Exception, arguments: Sequence[str]) -> str:
    """One of Hydra's errors, or OmegaConf's, in a line or two."""
    text = str(error)
    cause = error.__cause__
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        missing = f"there is no {group or 'config'} named {name}. {did_you_mean(name, error.options)}"
        return f"{missing} Your own must be {group}/{name}.yaml in the --config-dir." if group == "recipe" else missing
    if isinstance(error, OverrideParseException):
        return _unparsable(error.override)
    if ambiguous := re.match(r"Ambiguous value for argument '(.*)'\n", text):
        return f"a comma begins a sweep. Add --multirun for that, or for a path write: {_with_quotes(ambiguous[1])}"
    twice = re.match(r"Multiple values for (guard|fault|trainer)\.", text)
    if twice and (added := next((each for each in arguments if each.startswith(f"+{twice[1]}=")), None)):
        return f"a {twice[1]} is chosen already. To replace it, leave out the plus: {added[1:]}"
    if text.startswith("Could not override") and isinstance(cause, ConfigAttributeError | ConfigKeyError):
        return _unknown_key(cause, arguments)
    if isinstance(error, OmegaConfBaseException):
        return ": ".join(filter(None, [error.full_key, text.splitlines()[0]]))
    if isinstance(error, CompactHydraException) and isinstance(cause, OmegaConfBaseException):
        return f"{text}\n{str(cause).splitlines()[0]}"
    return text.partition("\n\nConfig search path")[0]


def _unparsable(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not equals:
        commands = {"doctor": "amp-recipes doctor"} | {name: f"+recipe={name}" for name in recipe_descriptions()}
        if nearest := get_close_matches(argument, commands, n=1, cutoff=0.8):
            return f"{argument} is not of the form key=value. Did you mean {commands[nearest[0]]}?"
        example = _with_quotes("data.images=my photos")
        return f"{argument} is not of the form key=value. Put no space around the =, and quote one in a path: {example}"
    if not key.isascii() or len(key.split()) != 1:
        return f"{argument} does not begin with a key. Write key=value, with no space in the key."
    return f"Hydra cannot parse the value {value}. If it is a path or other text, write: {_with_quotes(argument)}"


def _with_quotes(override: str) -> str:
    """Quote the value twice, since the shell takes one pair off before Hydra sees it."""
    key, _, value = override.partition("=")
    text = QuotedString(value, Quote.double).with_quotes()
    return shlex.quote(f"{key}={text}")


def _unknown_key(error: OmegaConfBaseException, arguments: Sequence[str]) -> str:
    """Explain an unknown key. Hydra's own advice is always a plus, which only helps if the key is right."""
    parent = error.parent_node
    name = str(error.key)
    path = str(error.full_key)
    prefix = path.removesuffix(name)
    accepted = _parameters(Trainer if prefix == "trainer." else parent.get("_target_"))
    if name in accepted or prefix == "callbacks." or path == "recipe":
        given = next((each for each in arguments if f"{key_of(each)}.".startswith(f"{path}.")), f"{path}=...")
        return f"{path} is not in the config yet, so it needs a plus: {shlex.quote(f'+{given}')}"

    siblings = {*map(str, parent), *accepted, *([] if prefix else ["recipe"])}
    if nested := [key for key in _dotted_keys(parent) if key.endswith(f".{name}") and "variants." not in key]:
        return f"unknown key {path}. Did you mean {' or '.join(prefix + key for key in nested)}?"
    if nearest := get_close_matches(name, siblings):
        spelt = [f"{'' if each in parent.keys() else '+'}{prefix}{each}" for each in nearest]  # noqa: SIM118
        return f"unknown key {path}. Did you mean {' or '.join(spelt)}?"
    if siblings == {"_target_"}:
        if prefix in ("data.", "model.") and parent.get("_target_") is None:
            return f"unknown key {path}. Choose a recipe first: +recipe=NAME"
        return f"unknown key {path}. The {prefix.rstrip('.')} that is chosen takes no options."
    return f"unknown key {path}. {did_you_mean(name, map(str, parent))}"


def _parameters(target: str | type | None) -> Iterable[str]:
    try:
        return inspect.signature(get_object(target) if isinstance(target, str) else target).parameters  # type: ignore[arg-type]
    except (ImportError, TypeError, ValueError):  # no target, or a wrong one, which gets its own message later
        return ()


def _dotted_keys(config: DictConfig) -> Iterator[str]:
    pending = [("", OmegaConf.to_container(config))]
    for prefix, mapping in pending:
        if isinstance(mapping, dict):
            for key, value in mapping.items():
                if key != "hydra":
                    yield f"{prefix}{key!s}"
                    pending.append((f"{prefix}{key!s}.", value))
