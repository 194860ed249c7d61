"""What the guards of accelerate, Fabric and transformers share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from amp_recipes.checkpoints.files import unused
from amp_recipes.engine.last_saves import finish_checkpoints, save_before_stop
from amp_recipes.incident import NumericsError, UsageError
from amp_recipes.loop.guard import Guard
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.reporting.scalars import counters
from amp_recipes.torch_hooks.patching import patch


def class_names(value: object) -> set[str]:
    """Its classes, each as ``package.Name``, so that a framework is known without importing it."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}


def writes_one_file(strategy: Any) -> bool:
    """Whether a strategy of Lightning's has written a checkpoint, as one local file, when its save returns."""
    return type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO"


def refuse_second_guard(host: object, patched: str) -> None:
    if patched in vars(host):
        raise UsageError(
            f"This {type(host).__name__} has a guard already. Close that one first; or, for several models, attach "
            "one guard to nn.ModuleList([first, second])."
        )


class HostedGuard(Guard):
    """A guard whose host moves, casts and wraps the model after the guard is made, and steps through its scaler."""

    @override
    def _set_up(self, *args: Any, **kwargs: Any) -> None:
        super()._set_up(*args, **kwargs)
        self._kernels.callback(finish_checkpoints, self._host, self._journal)

    @override
    def _start(self, *args: Any, **kwargs: Any) -> None:
        super()._start(*args, **kwargs)
        patch(ExitStack(), self._loop, "train", self._train_batch)
        if self._parallel.ranks.size == 1:  # one of several may stop alone in an evaluation, and cannot save alone
            patch(ExitStack(), self._loop, "evaluate", self._evaluate_batch)

    @torch.compiler.disable
    def _train_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        self._host.loss_factor = self._loss_factor()
        try:
            return original(*args)
        except NumericsError as error:
            self._before_stop(error)
            raise

    @torch.compiler.disable
    def _evaluate_batch(self, original: Callable[..., Any], *args: Any) -> Any:
        with self._saving_if_stopped():
            return original(*args)

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        try:
            yield
        except NumericsError as error:
            self._before_stop(error)
            raise

    def _before_stop(self, error: NumericsError) -> None:
        if self._loop.engine.current is None:
            model = self._precision.pins.tree.root
            save_before_stop(error, self._save_at_stop, model=model, host=self._host, journal=self._journal)

    def _save_at_stop(self) -> str | None:
        """Save on all ranks, and return the path; None if the run has no place for checkpoints."""
        raise NotImplementedError

    def _path_at_stop(self, fallback: str | None = None) -> str | None:
        """Return a new name beside the latest checkpoint, or else in ``fallback``. A collective."""
        newest = self._host.checkpoints.newest_path
        path = None
        folder = fallback if newest is None else os.path.dirname(newest) or "."
        if folder is not None:
            path = unused(f"{folder}/stopped-at-step-{self._host.step}")
        return self._parallel.ranks.gather(path)[0]

    def _loss_factor(self) -> int:
        """By which the host divides the loss of a batch, for accumulation."""
        return 1

    def _resumed_from(self, path: Any, *, folder: str | None = None) -> None:
        model = self._precision.pins.tree.root
        self._host.checkpoints.resumed_from(path, model, step=self._host.step, high=self.loss_is_high, folder=folder)

    def _stop(self) -> None:
        """Hand the model to the host as it would be without the guard, until :meth:`_start`."""
        self._loop.engine.updates.check.check_weights_now(alone=True)
        self._loop.engine.divergence.close()  # the record takes the restore point to the next engine
        self._precision.remove()
        if self._parallel.is_sharded:
            self._parallel.release()

    def _holds(self, module: nn.Module) -> bool:
        return self._precision.pins.tree.path_of(ModuleTree(module).root) is not None

    def _is_whole(self, module: nn.Module) -> bool:
        return ModuleTree(module).root is self._precision.pins.tree.root

    def _patch(self, target: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until the guard is closed. ``replacement`` gets the original first."""
        patch(self._hooks, target, name, replacement)

    def _replace(self, target: Any, name: str, value: Any) -> None:
        self._hooks.callback(setattr, target, name, getattr(target, name))
        setattr(target, name, value)

    def _with_counters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add the guard's counters to the user's row. A tracker might refuse a row of their own as out of order."""
        return {**values, **counters(self.status)}

    def _saving(self, path: Any, *, folder: str | None = None, one_file: bool = False) -> AbstractContextManager[Any]:
        self._check_before_saving()
        return self._loop.engine.divergence.saving(path, folder=folder, one_file=one_file)

    def _check_before_saving(self) -> None:
        self._state.refuse_ruined_weights()
