"""Private API of `torch.compile`."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch._C._dynamo import eval_frame

# As `torch.compiler.disable`, but Dynamo is imported only when the function is called. That takes over a second.
never_compiled = torch._disable_dynamo


def never_compile_alone(function: Callable[..., Any], *, nor_callees: bool = True) -> None:
    """Have ``function`` become a part of a graph that calls it, and run as plain Python where eager code does."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if nor_callees else actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside a ``torch.compile`` wrapper, or None if ``module`` is no such wrapper."""
    return dict(module._modules.items()).get("_orig_mod")  # TorchScript's are no dict


def has_compiled_anything() -> bool:
    """Return whether this process has compiled a frame since the last ``torch.compiler.reset``."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


def without_compile_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def compiled_callables(module: nn.Module) -> list[Any]:
    """Return what of ``module`` itself is compiled: by ``torch.compile``, ``module.compile()`` or as a method."""
    # A pin or a hook may have wrapped it.
    held = (vars(v).get("__wrapped__") if type(v) is functools.partial else v for v in vars(module).values())
    functions = (value for value in held if type(value) is FunctionType)
    return [*filter(_is_compiled, functions), *_compiled_methods(type(module))]  # type: ignore[arg-type]


@functools.cache
def _compiled_methods(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is FunctionType and _is_compiled(member)]


def _is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def _backend_name(function: Any) -> str | None:
    backend: Any = inspect.getclosurevars(function).nonlocals.get("callback")
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_name", None)


def uses_cuda_graphs(module: nn.Module) -> bool:
    if "make_graphed_callables" in getattr(vars(module).get("forward"), "__qualname__", ""):
        return True
    return any(map(compiles_to_cuda_graphs, compiled_callables(module)))


def compiles_to_cuda_graphs(function: Any) -> bool:
    if type(function) is not FunctionType or not _is_compiled(function):
        return False
    config: Any = getattr(function, "get_compiler_config", dict)() or {}
    return _backend_name(function) == "cudagraphs" or bool(config.get("triton.cudagraphs"))
