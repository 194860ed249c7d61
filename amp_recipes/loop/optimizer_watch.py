"""Show the open guards' scalers each step of any optimizer, through torch's global hooks."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from amp_recipes.loop.scaler import GuardScaler
from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides
from amp_recipes.torch_hooks.patching import assigned

_scalers: weakref.WeakSet[GuardScaler] = weakref.WeakSet()
_scalers_lock = threading.RLock()


class _ThisThread(threading.local):
    before_step: Callable[[], Any] | None = None


_this_thread = _ThisThread()


def watch_optimizers(stack: ExitStack, scaler: GuardScaler) -> None:
    """Until ``stack`` closes. A guard that is dropped without being closed is not kept alive."""
    stack.enter_context(_HOOKS)
    with _scalers_lock:
        _scalers.add(scaler)


@contextmanager
def before_steps_of_this_thread(hook: Callable[[], Any]) -> Iterator[None]:
    """Call ``hook`` before any optimizer steps in this thread."""
    with _HOOKS, assigned(_this_thread, before_step=hook):
        yield


def _open_scalers() -> list[GuardScaler]:
    with _scalers_lock:
        return list(_scalers)


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (hook := _this_thread.before_step) is not None:
        hook()
    for scaler in _open_scalers():
        scaler.before_direct_step(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))


def _after(optimizer: Optimizer, *_: Any) -> None:
    for scaler in _open_scalers():
        scaler.after_direct_step(optimizer)


# One pair for all: a step in another thread raises if torch's table of hooks changes while it goes through them.
_HOOKS = SharedOverrides(
    lambda: [
        register_optimizer_step_pre_hook(torch.compiler.disable(_before)),
        register_optimizer_step_post_hook(torch.compiler.disable(_after)),
    ]
)
