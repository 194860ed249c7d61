"""What the adapters share: how they recognise a host and its precision, and the base of the guards of `attach`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from typing_extensions import override

from amp_recipes.checkpoints.files import folder_of, unused
from amp_recipes.incident import NumericsError, UsageError
from amp_recipes.loop.guard import Guard
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.precision.pins.pin_file import write_beside_weights
from amp_recipes.reporting.scalars import counters
from amp_recipes.run.remainder_files import read_remainders, write_remainders
from amp_recipes.torch_hooks.patching import patch

_HALF_DTYPES = {"16": torch.float16, "fp16": torch.float16, "bf16": torch.bfloat16}


def dtype_named(precision: str) -> torch.dtype:
    """The dtype of accelerate's ``"fp16"``, Lightning's ``"16-mixed"`` and their like; fp32 for any other."""
    return _HALF_DTYPES.get(precision.partition("-")[0], torch.float32)


def class_names(value: object) -> set[str]:
    """Its classes, each as ``package.Name``, so that a framework is known without importing it."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}


def lightning_names(*parts: object) -> list[str]:
    """Return the names of Lightning's own classes among those of a strategy and a precision plugin."""
    kinds = (kind for part in parts for kind in type(part).__mro__)
    return [kind.__name__ for kind in kinds if kind.__module__.startswith(("lightning", "pytorch_lightning"))]


def writes_one_file(strategy: Any) -> bool:
    """Whether a strategy of Lightning's has written a checkpoint, as one local file, when its save returns."""
    writes_shards = not {"ModelParallelStrategy", "DeepSpeedStrategy"}.isdisjoint(lightning_names(strategy))
    return not writes_shards and type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO"


def refuse_second_guard(host: object, patched: str) -> None:
    if patched in vars(host):
        raise UsageError(
            f"This {type(host).__name__} has a guard already. Close that one first; or, for several models, attach "
            "one guard to nn.ModuleList([first, second])."
        )


class HostedGuard(Guard):
    """A guard whose host moves, casts and wraps the model after the guard is made, and steps through its scaler."""

    logs_counters = True

    @override
    def _set_up(self, *args: Any, **kwargs: Any) -> None:
        super()._set_up(*args, **kwargs)
        self._session.journal.note_usage(host_writes_pins=True)

    @override
    @torch.compiler.disable
    def _train_batch(self, *call: Any) -> Any:
        self._host.loss_factor = self._loss_factor()
        with self._saving_if_stopped():
            return super()._train_batch(*call)

    @override
    @torch.compiler.disable
    def _evaluate_batch(self, *call: Any) -> Any:
        may_stop_alone = self._session.parallel.ranks.size > 1  # and one rank cannot save alone
        with nullcontext() if may_stop_alone else self._saving_if_stopped():
            return super()._evaluate_batch(*call)

    @contextmanager
    def _saving_if_stopped(self) -> Iterator[None]:
        try:
            yield
        except NumericsError as error:
            self._session.save_before_stop(error, self._save_at_stop)
            raise

    def _save_at_stop(self) -> str | None:
        """Save on all ranks, and return the path; None if the run has no place for checkpoints."""
        raise NotImplementedError

    def _path_at_stop(self, fallback: str | None = None) -> str | None:
        """Return a new name beside the latest checkpoint, or else in ``fallback``. A collective."""
        newest = self._host.checkpoints.newest_path
        return self._name_at_stop(fallback if newest is None else folder_of(newest))

    def _name_at_stop(self, folder: str | None) -> str | None:
        path = None if folder is None else unused(f"{folder}/stopped-at-step-{self._host.step}")
        return self._session.parallel.ranks.gather(path)[0]

    def _loss_factor(self) -> int:
        """By which the host divides the loss of a batch, for accumulation."""
        return 1

    def _resumed_from(self, path: Any, *, folder: str | None = None) -> None:
        model = self._session.state.tree.root
        self._session.resumed_from(path, model, step=self._host.step, folder=folder)
        read_remainders(self._record, model, path)

    def _stop(self) -> None:
        """Hand the model to the host as it would be without the guard, until :meth:`_start`."""
        self._session.check_weights(alone=True)
        self._session.stop()

    def _holds(self, module: nn.Module) -> bool:
        return self._session.state.tree.path_of(ModuleTree(module).root) is not None

    def _is_whole(self, module: nn.Module) -> bool:
        return ModuleTree(module).root is self._session.state.tree.root

    def _patch(self, target: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until the guard is closed. ``replacement`` gets the original first."""
        patch(self._hooks, target, name, replacement)

    def _replace(self, target: Any, name: str, value: Any) -> None:
        self._hooks.callback(setattr, target, name, getattr(target, name))
        setattr(target, name, value)

    def _with_counters(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add the guard's counters to the user's row. A tracker might refuse a row of their own as out of order."""
        return {**values, **(counters(self.status) if self.logs_counters else {})}

    def _save_pins(self, model: nn.Module, folder: Any) -> None:
        if self._session.parallel.ranks.rank == 0:
            write_beside_weights(folder, pins_of(model))

    def _save_remainders(self, folder: Any) -> None:
        write_remainders(self._record, self._session.state.tree.root, folder)

    def _saving(self, path: Any, *, folder: str | None = None, one_file: bool = False) -> AbstractContextManager[Any]:
        self._session.refuse_ruined_weights()
        return self._session.saving(path, folder=folder, one_file=one_file)
