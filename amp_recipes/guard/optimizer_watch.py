"""Show the open guards' scalers each step of any optimizer, through torch's global hooks."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from amp_recipes.guard.scaler import GuardScaler
from amp_recipes.numerics.kernel_overrides import SharedOverrides

_scalers: weakref.WeakSet[GuardScaler] = weakref.WeakSet()


def watch_optimizers(stack: ExitStack, scaler: GuardScaler) -> None:
    """Until ``stack`` closes. A guard that is dropped without being closed is not kept alive."""
    stack.enter_context(_HOOKS)
    _scalers.add(scaler)


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for scaler in list(_scalers):
        scaler.before_direct_step(optimizer, has_closure=any(map(callable, (*args[1:], *kwargs.values()))))


def _after(optimizer: Optimizer, *_: Any) -> None:
    for scaler in list(_scalers):
        scaler.after_direct_step(optimizer)


_HOOKS = SharedOverrides(
    lambda: [
        register_optimizer_step_pre_hook(torch.compiler.disable(_before)),
        register_optimizer_step_post_hook(torch.compiler.disable(_after)),
    ]
)
