"""A model's modules by the paths that its author knows, and the way from a stack frame to one of them."""

import difflib
import functools
import itertools
import os
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from types import FrameType
from typing import Literal, cast, get_args

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from amp_recipes.torch_hooks import private_autograd, private_compile, private_deepspeed, private_tensors
from amp_recipes.torch_hooks.frames import id_of_self

Scope = Literal["own", "all", "no_float8"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
ModuleChoice = Mapping[str, str] | Iterable[str]

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_RECIPES = os.path.join(_PACKAGE, "recipes", "")  # their models are blamed like any user's
_FRAMEWORKS = (
    "torch",
    "lightning",
    "lightning_utilities",
    "lightning_fabric",
    "pytorch_lightning",
    "accelerate",
    "deepspeed",
)


@functools.cache
def _is_plumbing(file: str, module_name: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    ours = file.startswith(_PACKAGE) and not file.startswith(_RECIPES)
    return standard or ours or file.startswith("<frozen") or module_name.partition(".")[0] in _FRAMEWORKS


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def ancestors(path: str) -> Iterator[str]:
    """Yield the paths from the parent of ``path`` up to ``""``."""
    while path:
        path = path.rpartition(".")[0]
        yield path


def merge_pins(*mappings: Mapping[str, Scope]) -> dict[str, Scope]:
    """Return the union, without the pins that a pin of scope "all" covers."""
    merged: dict[str, Scope] = {}
    for mapping in mappings:
        merged.update({path: scope for path, scope in mapping.items() if merged.get(path) != "all"})
    return {path: scope for path, scope in merged.items() if all(merged.get(up) != "all" for up in ancestors(path))}


def without_fabric(model: nn.Module) -> nn.Module:
    """Return what was given to ``fabric.setup``, if ``model`` is what it returned."""
    return model.module if hasattr(type(model), "mark_forward_method") else model  # type: ignore[return-value]


def _computes_on(tensor: Tensor) -> torch.device:
    mesh = getattr(tensor, "device_mesh", None)
    if mesh is None or mesh.device_type == tensor.device.type:
        return tensor.device
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


class ModuleTree:
    """The user's own model, without the wrappers of DDP, DeepSpeed and ``torch.compile``.

    A guard adds the step's *companions*: further modules that it runs, such as a teacher. Their paths begin with
    their names, as if they were children of the step's own code, whose path is ``""``.

    Attributes:
        modules: Each module by its path; a shared module stands under its first one.
        compiled: The paths of the parts that are compiled.
        companions: By name.
    """

    def __init__(self, model: nn.Module) -> None:
        self._wholly_compiled = False
        while True:
            if (original := private_compile.compiled_original(model)) is not None:
                model = original
                self._wholly_compiled = True
            elif isinstance(model, DistributedDataParallel | DataParallel) or private_deepspeed.is_engine(model):
                model = model.get_submodule("module")
            else:
                break
        self.root = model
        self.companions: dict[str, nn.Module] = {}
        self.refresh()

    def refresh(self) -> None:
        seen: set[nn.Module] = set()
        named = list(self.root.named_modules(seen))
        self._companion_of: dict[str, str] = {}
        for name, companion in self.companions.items():
            for path, module in companion.named_modules(seen, name):
                named.append((path, module))
                self._companion_of[private_compile.without_compile_wrappers(path)] = name
        # The module inside a compile wrapper comes after the wrapper, and so takes its path.
        self.modules = {private_compile.without_compile_wrappers(path): module for path, module in named}
        self._paths = {id(module): path for path, module in self.modules.items()}
        compiled = [path for path, module in named if private_compile.compiled_callables(module)]
        self.compiled = [""] if self._wholly_compiled else list(map(private_compile.without_compile_wrappers, compiled))

    def set_companion(self, name: str, module: nn.Module | None) -> None:
        """Add a companion, or with None take it away."""
        if module is None:
            del self.companions[name]
        else:
            self.companions[name] = without_fabric(module)
        self.refresh()

    def companion_of(self, path: str) -> str | None:
        """Return the name of the companion that ``path`` lies in, or None for a path of the model."""
        return self._companion_of.get(path)

    def free_name(self, name: str) -> str:
        """Return ``name``, changed if the model has a module of that path."""
        name = private_compile.without_compile_wrappers(name)
        return f"{name} (companion)" if name in self.modules and name not in self._companion_of else name

    def by_owner(self, pins: Mapping[str, Scope]) -> dict[str | None, dict[str, Scope]]:
        """Return the pins of each companion, and under None those of the model, as paths within their owner."""
        split: dict[str | None, dict[str, Scope]] = {}
        for path, scope in pins.items():
            name = self.companion_of(path)
            split.setdefault(name, {})[path[len(name) + 1 :] if name else path] = scope
        return split

    @property
    def device(self) -> torch.device:
        """The first accelerator on which the model computes, or else the CPU."""
        return next(iter(self.accelerators()), torch.device("cpu"))

    def accelerators(self) -> list[torch.device]:
        """Return those that hold a weight or a buffer, or gather one that FSDP keeps in CPU memory."""
        owners = (self.root, *self.companions.values())
        found = dict.fromkeys(_computes_on(t) for m in owners for t in itertools.chain(m.parameters(), m.buffers()))
        return [device for device in found if device.type not in ("cpu", "meta")]

    def path_of(self, module: object) -> str | None:
        return self._paths.get(id(module))

    def subtree(self, path: str) -> list[str]:
        """Return ``path`` and all the paths below it."""
        tops = [self.modules[path], *(module for name, module in self.companions.items() if is_within(name, path))]
        found = (self.path_of(module) for top in tops for module in top.modules())
        return [each for each in dict.fromkeys(found) if each is not None]

    def named_state(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the module's path, the full name and the value of each parameter, buffer and tensor attribute."""
        for path, module in self.modules.items():
            held = {**private_tensors.own_parameters(module), **private_tensors.own_buffers(module), **vars(module)}
            for key, value in held.items():
                if isinstance(value, Tensor):
                    yield path, f"{path}.{key}" if path else key, value

    def locate(
        self, frames: Iterable[tuple[FrameType, int]], beyond: str | None = None
    ) -> tuple[str | None, str | None]:
        """Return the innermost module and the innermost line of the model's code in a stack, given from the inside out.

        A module is known by the ``self`` of its frames. Unlike hooks, that sees methods other than ``forward``.
        The search ends where a backward pass began: the frames beyond did not make the running op.
        The module at the path ``beyond`` is passed over.
        """
        path = None
        source = None
        for frame, line in frames:
            code = frame.f_code
            if code.co_name == private_autograd.BACKWARD_ENTRY:
                break
            if source is None and not _is_plumbing(code.co_filename, frame.f_globals.get("__name__") or ""):
                source = f"{code.co_filename}:{line}"
            if path is None and code.co_argcount and code.co_varnames[0] == "self":
                path = self._paths.get(id_of_self(frame))
                path = None if path == beyond else path
            if path is not None and source is not None:
                break
        return path, source

    def resolve(self, chosen: ModuleChoice) -> dict[str, Scope]:
        """Turn the user's paths and globs into a mapping from path to scope, or say what is wrong with them."""
        known = {
            private_compile.without_compile_wrappers(name): path
            for name, module in self.root.named_modules(remove_duplicate=False)
            if (path := self.path_of(module)) is not None
        }
        resolved: dict[str, Scope] = {}
        for pattern, scope in as_scopes(chosen).items():
            pattern = private_compile.without_compile_wrappers(pattern)
            matches = [pattern] if pattern in known else [name for name in known if fnmatchcase(name, pattern)]
            if not matches:
                endings = [name for name in known if name.endswith("." + pattern)]
                nearest = endings[:3] or difflib.get_close_matches(pattern, known, n=3, cutoff=0.0)
                raise ValueError(
                    f"No module of {type(self.root).__name__} matches {pattern!r}. The nearest paths are "
                    f"{', '.join(map(repr, nearest))}; model.named_modules() lists them all."
                )
            resolved.update({known[name]: scope for name in matches if resolved.get(known[name]) != "all"})
        return resolved


def as_scopes(chosen: ModuleChoice) -> dict[str, Scope]:
    """Check the user's choice of modules, and return it as a mapping. A list of paths has scope ``"all"``."""
    if isinstance(chosen, str):
        chosen = [chosen]
    if not isinstance(chosen, Iterable):
        raise TypeError(f"Modules are a list of paths, or a mapping from path to 'own' or 'all'; got {chosen!r}.")
    scopes: dict[str, Scope] = {}
    for path, scope in chosen.items() if isinstance(chosen, Mapping) else ((path, "all") for path in chosen):
        if not isinstance(path, str):
            raise TypeError(f"A module is named by its path in model.named_modules(); got a {type(path).__name__}.")
        if scope not in SCOPES:
            raise ValueError(f"The scope of {path!r} must be 'own' or 'all', or 'no_float8'; got {scope!r}.")
        scopes[path] = cast(Scope, scope)
    return scopes
