"""`Guard`, for a plain PyTorch loop. `docs/training-loop.md` is its guide."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, ParamSpec, Self, TypeVar

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from amp_recipes.distributed.ddp import Ddp
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.distributed.zero import Zero
from amp_recipes.engine.session import Session
from amp_recipes.loop.loop import Loop
from amp_recipes.loop.optimizer_watch import watch_optimizers
from amp_recipes.loop.saved_state import SavedState
from amp_recipes.loop.scaler import GuardScaler
from amp_recipes.loop.step_functions import argument_names, by_name
from amp_recipes.loop.zero_updates import ZeroUpdates, keep_in_checkpoints
from amp_recipes.numerics.cpu.cuda_policy import enter_block, ready_for_blocks
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import units_of
from amp_recipes.reporting.outputs import TensorBoardRun
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.run.host import PlainHost
from amp_recipes.run.options import with_every_ability
from amp_recipes.run.precision import trains_in_fp16
from amp_recipes.run.run_state import RunState
from amp_recipes.run.shows_record import ShowsRecord
from amp_recipes.run.support import wrapper_of
from amp_recipes.torch_hooks.device_asserts import is_lost
from amp_recipes.torch_hooks.private_deepspeed import is_engine

P = ParamSpec("P")
T = TypeVar("T")

_open: weakref.WeakValueDictionary[int, Guard] = weakref.WeakValueDictionary()  # by the id of their model


class Guard(ShowsRecord):
    """Finds, explains and cures non-finite values in a loop of your own.

    Put the forward and backward passes into a function, which may then run more than once for a batch, and use the
    guard's scaler. Make the guard once the model is on its device and in its dtype. Its pins stay on the model.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with Guard(model) as guard:
        ...     @guard.protect
        ...     def forward_backward(x):
        ...         with guard.autocast():
        ...             loss = model(x).square().mean()
        ...         guard.scaler.scale(loss).backward()
        ...         return loss
        ...     for x in torch.randn(3, 8, 4):
        ...         optimizer.zero_grad()
        ...         loss = forward_backward(x)
        ...         guard.scaler.step(optimizer)
        ...         guard.scaler.update()
        >>> guard.incidents
        []

    Args:
        model: It may be compiled, wrapped in DDP, or sharded by FSDP2. Half-precision weights are updated in fp32.
            A DeepSpeed engine keeps its own dtype, scale and masters, and its ``step()`` follows the function.
        dtype: What the loop computes in: ``torch.float16``, ``torch.bfloat16`` or ``torch.float32``.
        log_dir: For ``incidents.jsonl``, saved batches and the TensorBoard dashboard.
        options: Those of :class:`AmpGuard`.

    Attributes:
        scaler: A ``torch.amp.GradScaler``, which is disabled unless something is fp16.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        dtype: torch.dtype = torch.float16,
        log_dir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if dtype not in (*HALF_DTYPES, torch.float32):
            raise ValueError(f"Guard(dtype=...) must be torch.float16, torch.bfloat16 or torch.float32; got {dtype!r}.")
        self._set_up(model, dtype, {**options, "log_dir": log_dir})
        if is_engine(model):
            keep_in_checkpoints(self._hooks, model, session=self._session, state=self._state)

    def _set_up(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        options: Mapping[str, Any],
        *,
        scaler: GradScaler | None = None,
        directory: str | None = None,
        together: bool = False,
    ) -> None:
        """A framework may bring a ``scaler``, a ``directory`` for the incidents, and ranks that work ``together``."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"A guard takes a torch.nn.Module as its model; got a {type(model).__name__}.")
        log_dir = options.get("log_dir")
        chosen = with_every_ability("Guard", {key: value for key, value in options.items() if key != "log_dir"})
        directory = directory if log_dir is None else os.fspath(log_dir)
        if chosen.save_batches and directory is None:
            raise ValueError("Guard(save_batches=...) needs a log_dir to save them in.")
        wrapper = wrapper_of(model)
        tree = ModuleTree(model)
        if (earlier := _open.get(id(tree.root))) is not None:  # as when a notebook's cell is run again
            earlier.close()
        self._given_scaler = scaler
        self._together = together or wrapper is not None or bool(units_of(model)) or is_engine(model)
        ranks = Ranks(tree.device, together=self._together)
        reporter = Reporter(
            directory,
            [] if log_dir is None else [TensorBoardRun(os.fspath(log_dir))],
            rank=ranks.rank if ranks.size > 1 else 0,
            ranks=ranks.size,
            save_batches=chosen.save_batches,
        )
        self._record = RunState()
        self._host = PlainHost()
        session = Session(self._host, chosen, self._record, reporter)
        weakref.finalize(self, session.resources.close)  # a script may never close its guard
        self._session = session
        self._loop = Loop(session, self._host)
        self._state = SavedState(session, self._host, self._loop)
        self.scaler = GuardScaler(session, host=self._host, loop=self._loop, state=self._state)
        self._hooks = ExitStack()
        self._emulates_cuda = False
        self._start(model, wrapper, dtype)
        watch_optimizers(session.resources, self.scaler)

    def _start(self, model: nn.Module, wrapper: DistributedDataParallel | None, dtype: torch.dtype) -> None:
        """Start the session with the model as it is now. A framework that moves or wraps the model calls this again."""
        session = self._session
        tree = ModuleTree(model)
        engine: Any = model if is_engine(model) else None
        if engine is not None:
            dtype, _ = engine.get_data_types()
        self._model = model
        self._dtype = dtype
        self._device = tree.device
        in_fp16 = engine is None and (dtype == torch.float16 or trains_in_fp16(tree))
        scaler = self._given_scaler or GradScaler(self._device.type, enabled=in_fp16)
        session.prepare(model, dtype, scaler=scaler)
        ddp = None if wrapper is None else Ddp(wrapper, self._device, session.precision.pins)
        zero = None if engine is None else Zero(engine, self._device)
        session.start(self._device, together=self._together, ddp=zero or ddp)
        self._loop.start(wrapper)
        self.scaler.start(scaler)
        if zero is not None:
            ZeroUpdates(zero, session=session, host=self._host, loop=self._loop)
        _open[id(tree.root)] = self

    @property
    def skipped(self) -> bool:
        """Whether the latest training batch was skipped; under DDP, on every rank."""
        return self._loop.skipped

    @property
    def updated(self) -> bool:
        """Whether the optimizer's latest step had a batch to apply. A scheduler can wait for it."""
        return self._loop.updated

    def protect(self, function: Callable[P, T]) -> Callable[P, T]:
        """A decorator: each call of ``function`` becomes :meth:`run`."""
        names = argument_names(function)

        @functools.wraps(function, updated=())
        def protected(*args: P.args, **kwargs: P.kwargs) -> T:
            if torch.compiler.is_compiling():
                self._loop.warn_once(
                    "torch.compile does not reach into a protected function from outside. Compile the model, or put "
                    "@torch.compile below @guard.protect."
                )
            return self._train_batch(function, args, kwargs, by_name(names, args, kwargs))

        return protected

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call ``function``, which holds one batch's forward and backward passes and no update.

        Its arguments are the batch: they are restored before a replay, and messages name them.

        Returns:
            What it returns. For a skipped batch that is the failed result, detached, or None if it raised.
        """
        return self.protect(function)(*args, **kwargs)

    def evaluate(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call ``function`` for validation or inference. What cannot be cured is reported, and returned unchanged."""
        return self._evaluate_batch(function, args, kwargs, by_name(argument_names(function), args, kwargs))

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Autocast for the guard's dtype and device. Code in it that is no module's, such as the loss, can be pinned.

        In fp16 on a CPU it has :class:`CpuFp16`'s arithmetic, and so has its backward pass. Other code has not.
        """
        self._loop.refuse_if_closed()
        emulates = self._device.type == "cpu" and self._dtype == torch.float16
        if emulates and not self._emulates_cuda:
            self._emulate_cuda()
        with ExitStack() as stack:
            if emulates:
                enter_block(stack)
            if self._dtype in HALF_DTYPES:
                stack.enter_context(torch.autocast(self._device.type, self._dtype, cache_enabled=not emulates))
            if self._session.current is None or "" in self._session.precision.pins.mapping:  # a step is in the region
                stack.enter_context(self._loop.region())
            yield

    def state_dict(self) -> dict[str, Any]:
        """The pins, the scale, the masters and the record, loadable with ``weights_only=True``.

        Raises:
            NumericsError: An update has made the weights non-finite, so that no checkpoint should be written.
        """
        return self._state.save()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume, before or after the model and the optimizer have loaded theirs."""
        self._state.load(state)

    def close(self) -> None:
        """Check the last update and write the logs. The pins stay on the model. A second call does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self._loop.refuse_if_closed()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._session.closed:
            return
        with closing(self._hooks):
            try:
                if error is None or not is_lost(error):
                    self._loop.zeros.take_back()
                if error is None:
                    self._check_last_update()
            finally:
                self._session.close(error)

    def _train_batch(self, function: Callable[..., T], args: Any, kwargs: Any, inputs: Mapping[str, Any]) -> T:
        return self._loop.train(function, list(args), kwargs, inputs)

    def _evaluate_batch(self, function: Callable[..., T], args: Any, kwargs: Any, inputs: Mapping[str, Any]) -> T:
        return self._loop.evaluate(function, list(args), kwargs, inputs)

    def _check_last_update(self) -> None:
        journal = self._session.journal
        journal.status(max(self._host.step - 1, 0))
        late = journal.take_unshared()
        if late and self._session.parallel.ranks.rank:  # only rank zero logs
            warnings.warn(f"{len(late)} incident(s) came too late for the log: {late[0].message}", stacklevel=3)
        journal.publish_shared(late)
        self._session.check_weights(alone=True)

    @torch.compiler.disable
    def _emulate_cuda(self) -> None:
        self._emulates_cuda = True
        self._session.resources.enter_context(ready_for_blocks())
