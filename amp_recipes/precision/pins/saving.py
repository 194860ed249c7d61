"""Store a model's pins beside its weights, and put them on the model that is loaded from there."""

import os
import warnings
from typing import TypeVar

from fsspec.core import url_to_fs
from torch import nn

from amp_recipes.numerics.module_tree import ModuleTree, Scope, is_within, without_fabric
from amp_recipes.precision.pins import pin_file
from amp_recipes.precision.pins.lasting import keep_in_fp32
from amp_recipes.precision.pins.modes import mode_of, pins_of
from amp_recipes.precision.pins.pin_file import FILE_NAME, Folder, SavedPins
from amp_recipes.precision.pins.pipelines import parts_of
from amp_recipes.precision.pins.serving import follow_pins

Model = TypeVar("Model")


def save_pins(model: object, folder: Folder) -> str:
    """Write the pins of ``model`` to ``fp32_pins.json`` in ``folder``, and return that file's path.

    Example:
        >>> import tempfile
        >>> trained = keep_in_fp32(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), ["1"])
        >>> served = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = save_pins(trained, folder)
        ...     _ = load_pins(served, folder)
        >>> [layer.weight.dtype for layer in served.half()]
        [torch.float16, torch.float32]

    Args:
        model: A module, or a pipeline: an object or a mapping that holds several.
        folder: Where the weights are. It is made if need be, and may be an fsspec URL.
    """
    parts = parts_of(model)
    pins = {_joined(name, path): scope for name, part in parts.items() for path, scope in pins_of(part).items()}
    prepared = [name for name, part in parts.items() if name and mode_of(_tree_of(part).root)]
    return pin_file.write(folder, SavedPins(pins, prepared))


def load_pins(model: Model, folder: Folder) -> Model:
    """Put the pins that were saved in ``folder`` on ``model``, as :func:`keep_in_fp32` does, and return the model.

    Call it before ``model.half()`` if you can, so that the pinned weights are never rounded. The pins of a PEFT model
    also fit the merged one. The save of a model that needed no pin has no file, which gives only a warning.

    Args:
        model: A module, or a pipeline: an object or a mapping that holds several.
        folder: One that :func:`save_pins`, ``save_pretrained`` or a guarded run has saved to.

    Raises:
        FileNotFoundError: There is no such folder, or it is empty.
        ValueError: The file is damaged, or names a module that the model lacks. The model is then unchanged.
    """
    parts = parts_of(model)
    saved = pin_file.read(folder) or _read_subfolders(folder, list(parts))
    found: dict[str, dict[str, Scope]] = {}
    lost = [path for path in saved.fp32_modules if not any(is_within(path, name) for name in parts)]
    for name, part in parts.items():
        inner = {_within(name, path): scope for path, scope in saved.fp32_modules.items() if is_within(path, name)}
        found[name], missing = follow_pins(inner, _tree_of(part))
        lost += [_joined(name, path) for path in missing]
    if lost:
        raise ValueError(
            f"The pins in {folder} do not fit this {type(model).__name__}: it has no module {lost[0]!r}. "
            "Pass a model that is built like the one that was saved, neither a part of it nor a wrapper around it."
        )
    for name, pins in found.items():
        if pins or name in saved.parts:
            keep_in_fp32(parts[name], pins)
    return model


def _read_subfolders(folder: Folder, names: list[str]) -> SavedPins:
    """A diffusers pipeline has each of its parts save itself, in a folder of that part's name."""
    filesystem, location = url_to_fs(os.fspath(folder))
    if not filesystem.isdir(location) or not filesystem.ls(location):
        raise FileNotFoundError(
            f"Nothing is saved in the folder {folder}. Pass the folder that holds the weights and {FILE_NAME}; "
            "for a model on a hub, download it first."
        )
    pins: dict[str, Scope] = {}
    for name in filter(None, names):
        if saved := pin_file.read(os.path.join(folder, name)):
            pins.update({_joined(name, path): scope for path, scope in saved.fp32_modules.items()})
    if not pins:
        inside = sorted(filesystem.ls(location, detail=False))
        others = [os.path.basename(path) for path in inside if filesystem.exists(f"{path}/{FILE_NAME}")]
        why = "That is right only for a model that was saved without pins."
        if others:
            why = f"If this model's are in {os.path.join(folder, others[-1])}, pass that folder."
        warnings.warn(f"{folder} has no {FILE_NAME}, so nothing is pinned. {why}", stacklevel=3)
    return SavedPins(pins)


def _tree_of(part: nn.Module) -> ModuleTree:
    return ModuleTree(without_fabric(part))


def _joined(part: str, path: str) -> str:
    return ".".join(filter(None, [part, path]))


def _within(part: str, path: str) -> str:
    return path.removeprefix(part).removeprefix(".")
