"""The file that carries a model's pins beside its weights, and the ``save_pretrained`` that writes it."""

import functools
import json
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from torch import nn

from amp_recipes.numerics.module_tree import Scope, as_scopes
from amp_recipes.precision.pins.modes import mode_of, pins_of

FILE_NAME = "fp32_pins.json"
_VERSION = 1

Folder = str | os.PathLike[str]


class SavedPins(NamedTuple):
    """What the file holds.

    Attributes:
        parts: Those of a pipeline that ``keep_in_fp32`` has been given, also if only to take another part's fp32.
    """

    fp32_modules: Mapping[str, Scope]
    parts: Sequence[str] = ()


def write(folder: Folder, saved: SavedPins) -> str:
    """Write the file, and return its path."""
    filesystem, location = url_to_fs(os.fspath(folder))
    text = json.dumps({"format_version": _VERSION, **saved._asdict()}, indent=2)
    filesystem.makedirs(location, exist_ok=True)
    filesystem.pipe_file(posixpath.join(location, FILE_NAME), f"{text}\n".encode())
    return os.path.join(folder, FILE_NAME)


def write_beside_weights(folder: Folder, pins: Mapping[str, Scope]) -> None:
    """Add the file to a host's save, if there are pins. The weights are saved, so a failure does not end the run."""
    if pins:
        try:
            write(folder, SavedPins(pins))
        except Exception as error:  # a remote file system has errors of its own
            warnings.warn(f"The pins could not be saved in {folder}: {error!r}. Call save_pins yourself.", stacklevel=2)


def read(folder: Folder) -> SavedPins | None:
    """Return None if ``folder`` has no such file, and raise a ValueError if it cannot be understood."""
    path = os.path.join(folder, FILE_NAME)
    filesystem, location = url_to_fs(path)
    if not filesystem.isfile(location):
        return None
    try:
        content = json.loads(filesystem.cat_file(location))
        version = content["format_version"]
        if 1 <= version <= _VERSION:
            return SavedPins(as_scopes(dict(content["fp32_modules"].items())), list(map(str, content["parts"])))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"{error} is missing." if isinstance(error, KeyError) else f"{str(error).rstrip('.')}."
        raise ValueError(f"{path} is damaged: {problem} Repair it, or write it again with save_pins.") from None
    raise ValueError(
        f"{path} has format version {version}, and this amp-recipes reads up to {_VERSION}. Upgrade amp-recipes."
    )


def saving_pins_too(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the method of transformers, PEFT and diffusers, so that what it saves works with or without the pins."""

    @functools.wraps(save_pretrained)
    def wrapper(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        pins = pins_of(self)
        mode = mode_of(self)
        # While a guard is open, a merge takes the pin of an adapter away, but not the need for it.
        if not pins and (mode is None or mode.on_cast is not None):
            return save_pretrained(self, *args, **kwargs)
        with _claiming_fp32(self):
            result = save_pretrained(self, *args, **kwargs)
        folder = args[0] if args else kwargs.get("save_directory")
        if isinstance(folder, str | os.PathLike) and kwargs.get("is_main_process", True):
            write_beside_weights(folder, pins)
        return result

    return wrapper


@contextmanager
def _claiming_fp32(model: nn.Module) -> Iterator[None]:
    """``from_pretrained`` loads in the config's dtype, which a save takes from ``model.dtype``. fp32 needs no pin."""
    configs: Iterator[Any] = (vars(module).get("config") for module in model.modules())
    with ExitStack() as stack:
        for config in {id(each): each for each in configs if hasattr(each, "sub_configs")}.values():
            stack.callback(setattr, config, "dtype", config.dtype)
            config.dtype = torch.float32
        kind: Any = type(model)
        if isinstance(getattr(kind, "dtype", None), property):
            stack.callback(object.__setattr__, model, "__class__", kind)
            object.__setattr__(model, "__class__", _with_fp32_dtype(kind))
        yield


@functools.cache
def _with_fp32_dtype(kind: Any) -> type:
    metaclass: Any = type(kind)
    return metaclass(kind.__name__, (kind,), {"__module__": kind.__module__, "dtype": torch.float32})
