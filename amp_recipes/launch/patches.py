"""Change a library's classes once the program has imported them, without importing them for it."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap_method(stack: ExitStack, kind: type | ModuleType, name: str, replacement: Callable[..., Any]) -> None:
    """Have that method of all instances call ``replacement(original, self, ...)``, until ``stack`` closes."""
    original = getattr(kind, name)

    @functools.wraps(original)  # a command line may be built from its signature
    def method(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(kind, name, method)
    stack.callback(setattr, kind, name, original)


def after_import(stack: ExitStack, name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` with that module, now or when it has been imported, unless ``stack`` has closed by then."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    stack.callback(sys.meta_path.remove, finder)


class _Finder:
    """Lets the other finders find the module. It stays, since a library may look a module up without importing it."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching or name in sys.modules:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._action)
        return spec


class _Loader:
    def __init__(self, loader: Any, action: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
