"""Replace kernels in torch's dispatcher for a while, and put torch's own back afterwards.

Unlike a dispatch or function mode, a registered kernel costs nothing for the ops it does not name, does not stop
``torch.compile``, holds on every thread, and has a fixed place: autocast is above all modes, a back end below them.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from amp_recipes.torch_hooks.process_settings import without_warnings

Wrapper = Callable[..., Any]
"""Called as ``wrapper(kernel, *args, **kwargs)``, where ``kernel`` is the kernel that it stands in for."""


def find_op(name: str) -> Any:
    """Return the overload named like ``"aten::sum.dim_IntList"``, or None if this torch does not have it."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


@contextmanager
def replace_kernels(key: str, kernels: dict[str, Callable[..., Any]], *, with_keyset: bool = False) -> Iterator[None]:
    """Register ``kernels``, by op name, for one dispatch key."""
    # A Library unregisters its kernels when it is freed, so this dict must hold the only references.
    libraries = {space: torch.library.Library(space, "IMPL") for space in {name.split("::")[0] for name in kernels}}
    try:
        with without_warnings():  # torch warns of each kernel that is overridden
            for name, kernel in kernels.items():
                if kernel is not torch.library.fallthrough_kernel:
                    # Eager code inside a compiled function would otherwise get the kernel compiled as the user's.
                    kernel = torch.compiler.disable(kernel)
                libraries[name.split("::")[0]].impl(name, kernel, key, with_keyset=with_keyset, allow_override=True)
        yield
    finally:
        libraries.clear()


class _Chain:
    """The wrappers around one kernel. They share one registration, so that they can leave in any order."""

    def __init__(self, name: str, key: str) -> None:
        self.wrappers: list[Wrapper] = []  # innermost first
        self.original = torch.library.get_kernel(name, key)
        self.registration = ExitStack()
        self.registration.enter_context(replace_kernels(key, {name: self.call}, with_keyset=True))

    def call(self, keyset: torch.DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
        kernel = partial(self.original.call_boxed, keyset)
        for wrapper in self.wrappers:
            kernel = partial(wrapper, kernel)
        return kernel(*args, **kwargs)


_chains: dict[tuple[str, str], _Chain] = {}
_lock = threading.RLock()


@contextmanager
def wrap_kernel(name: str, key: str, wrapper: Wrapper, *, innermost: bool = False) -> Iterator[None]:
    """Put ``wrapper`` around the kernel of op ``name`` for the back end ``key`` (``"CPU"`` or ``"CUDA"``).

    A later wrapper goes around the earlier ones, unless it asks to be ``innermost``.
    """
    with _lock:
        if (name, key) not in _chains:
            _chains[name, key] = _Chain(name, key)
        chain = _chains[name, key]
        chain.wrappers.insert(0 if innermost else len(chain.wrappers), wrapper)
    try:
        yield
    finally:
        with _lock:
            chain.wrappers.remove(wrapper)
            if not chain.wrappers:
                _chains.pop((name, key)).registration.close()


class SharedOverrides:
    """A re-entrant context: the first to enter opens the contexts that ``make`` gives, the last to leave shuts them."""

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        self._make = make
        self._users = 0
        self._open = ExitStack()

    @property
    def is_open(self) -> bool:
        return self._users > 0

    def __enter__(self) -> None:
        with _lock:
            if self._users == 0:
                with ExitStack() as stack:
                    for context in self._make():
                        stack.enter_context(context)
                    self._open = stack.pop_all()
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._users -= 1
            if self._users == 0:
                self._open.close()


def call_without_cpu_autocast(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` with CPU autocast off, at a fraction of the cost of ``torch.autocast(enabled=False)``."""
    enabled = torch.is_autocast_enabled("cpu")
    torch.set_autocast_enabled("cpu", False)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("cpu", enabled)
