"""Guard the calls of one model, with no loop around them: each is an evaluation of a `Session`."""

import inspect
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_recipes.engine.evaluation import Evaluation
from amp_recipes.engine.session import Session
from amp_recipes.incident import CALL
from amp_recipes.inference.owners import Owner
from amp_recipes.loop.step_functions import argument_names, by_name, places_of
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import is_partitioned
from amp_recipes.precision.pins.lasting import keep_in_fp32
from amp_recipes.precision.pins.regions import active_autocast
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.run.host import PlainHost
from amp_recipes.run.options import Options
from amp_recipes.run.run_state import RunState
from amp_recipes.run.support import refuse
from amp_recipes.torch_hooks import private_modules

_WAIT_FOR_A_PART = 5.0  # seconds


class _Turns:
    """Lets one thread at a time call a model, since a replay changes it for all.

    A forward pass may hand its parts to other threads and wait for them. Those must not wait for it in turn.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.running: int | None = None  # the id of the module that is being called
        self.record: RunState | None = None
        self._handed_on: set[int] = set()

    def take(self, module: nn.Module) -> bool:
        """Wait for the lock. Return False without it if ``module`` is taken for a part of the running call."""
        key = id(module)
        if key in self._handed_on:
            return self.lock.acquire(blocking=False)
        while not self.lock.acquire(timeout=_WAIT_FOR_A_PART):
            record = self.record
            if key != self.running and record is not None and not record.replaying:
                self._handed_on.add(key)
                return False
        return True


_turns = WeakIdKeyDictionary()  # by model
_turns_lock = threading.Lock()


class ModelCalls:
    """Pins are the model's own from the moment they are found, so it may be moved, cast or saved between two calls.

    Attributes:
        root: The model, without the wrapper of ``torch.compile``.
        calls: How many have begun.
    """

    def __init__(self, owner: Owner, options: Options, reporter: Reporter) -> None:
        self.name = owner.name
        self.root = ModuleTree(owner.model).root
        self.host = PlainHost()
        self.session = Session(self.host, options, RunState(), reporter)
        self.session.journal.model_name = owner.name
        self.calls = 0
        self._model = owner.model
        self._layout: Hashable = None
        self._names: dict[type, list[str]] = {}
        self._lasting: Mapping[str, str] = {}
        with _turns_lock:
            self._turns: _Turns = _turns.setdefault(self.root, _Turns())

    def call(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        label: str,
        work: type[Evaluation] = Evaluation,
    ) -> Any:
        """Call ``module``, which is the model or a part of it. Messages begin with ``label``."""
        arguments = list(args)  # a replay may get others
        call = partial(private_modules.call_module, module, arguments, kwargs)
        turns = self._turns
        if not turns.take(module):
            return call()
        try:
            turns.running = id(module)
            turns.record = self.session.record
            names = self._names.get(type(module)) or self._names.setdefault(type(module), argument_names(module))
            kind = (id(module), module.training, torch.is_grad_enabled(), active_autocast())
            evaluation = work(CALL, partial(self._in_precision, call), by_name(names, args, kwargs), kind)
            evaluation.function = module
            evaluation.arguments = places_of(arguments, kwargs, evaluation.inputs)
            self._evaluate(evaluation, label)
            return evaluation.output
        finally:
            turns.record = None
            turns.lock.release()

    def run(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, label: str, state: Any
    ) -> Any:
        """Call any function that uses the model. ``state`` is restored before each replay, as the arguments are."""

        def by_its_name() -> Any:  # a method that was bound before a pin does not have it
            if inspect.ismethod(function) and isinstance(function.__self__, nn.Module):
                return getattr(function.__self__, function.__name__, function)(*arguments, **kwargs)
            return function(*arguments, **kwargs)

        arguments = list(args)
        call = partial(self._in_precision, by_its_name)
        evaluation = Evaluation(CALL, call, by_name(argument_names(function), args, kwargs) | {"<bound>": state}, None)
        evaluation.function = function
        evaluation.arguments = places_of(arguments, kwargs, evaluation.inputs)
        with self._turns.lock:
            self._evaluate(evaluation, label)
        return evaluation.output

    def close(self) -> None:
        with self._turns.lock if self.session.prepared else nullcontext():
            self.session.close()

    def _evaluate(self, work: Evaluation, label: str) -> None:
        session = self.session
        self.follow_model()
        self.calls += 1
        session.journal.label = label
        try:
            session.evaluate(work)
        finally:
            if (pins := session.record.fp32_modules) != self._lasting:
                self._lasting = pins
                keep_in_fp32(self.root, pins)
        session.journal.publish_shared(session.journal.take_unshared())  # each rank tells of its own

    def follow_model(self) -> None:
        """Start the session, and start it anew if the model has been moved or cast, or has got other ranks."""
        session = self.session
        weight = next(self.root.parameters(), None)
        together = dist.is_available() and dist.is_initialized()
        layout = (together, None if weight is None else (weight.device, weight.dtype, type(weight)))
        if layout == self._layout:
            return
        session.stop()
        self._layout = None
        self._start(together=together)
        self._layout = layout

    def _start(self, *, together: bool) -> None:
        session = self.session
        if is_partitioned(self.root):
            refuse("ZeRO 3 around a single call", "Use Guard(engine).", "a call cannot run again on one rank alone")
        session.prepare(self._model, torch.float16, trains=False)  # any autocast may come, also from inside the model
        session.start(session.precision.pins.tree.device, together=together)

    def _in_precision(self, call: Callable[[], Any]) -> Any:
        pins = self.session.precision.pins
        with pins.step_region(self.session.state.device.type) if pins.mapping else nullcontext():
            return call()
