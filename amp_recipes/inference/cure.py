"""`cure`: make one call of inference, and pin whatever half precision spoils in it. `docs/serving.md` is its guide."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from amp_recipes.incident import Action, Cause, Incident, NumericsError, Status
from amp_recipes.inference.calls import ModelCalls
from amp_recipes.inference.owners import Owner, is_wrapper, owner_of
from amp_recipes.numerics import finite
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.nested import tensors_in
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.run.options import Options
from amp_recipes.snapshot.holders import GENERATORS
from amp_recipes.snapshot.random_state import RandomState
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.torch_hooks import device_asserts, private_modules

P = ParamSpec("P")
T = TypeVar("T")

_OPTIONS = Options(audits=True, may_pin=True, must_cure=True)
_calls_so_far = WeakIdKeyDictionary()  # by function, or by the object whose method it is


def cure(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Return ``function(*args, **kwargs)``, with the modules that half precision spoils moved to fp32 for good.

    ``function`` may be a model, its ``generate``, a diffusers pipeline, or any code that calls modules. Each module
    call is checked, so a NaN is seen even if later code hides it. Only the call that failed runs again. A healthy
    result is returned untouched, and its models stay as they were.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).half()
        >>> _ = nn.init.constant_(model[0].weight[0], 1e4)
        >>> x = torch.full((1, 4), 100.0).half()
        >>> bool(model(x).isnan().all()), bool(cure(model, x).isfinite().all()), bool(model(x).isfinite().all())
        (True, True, True)

    Raises:
        NumericsError: No pin helps, as with NaN in an input or a weight. The message says where and why.
    """
    if not callable(function):
        raise TypeError(
            f"cure takes a function and its arguments, as in cure(model, x); got a {type(function).__name__}."
        )
    if device_asserts.is_inside_step():  # that step's guard sees the call
        return function(*args, **kwargs)
    attempt = _Attempt(function)
    go_back = _keep_start(args, kwargs, _bound_to(function))
    try:
        result = attempt.run(args, kwargs)
    except NumericsError as error:
        # A bad input, or a cache too narrow for a pin's values, may have been made earlier in the function.
        if error.incident.cause not in (Cause.DATA, Cause.PRECISION) or _is_spoilt((args, kwargs)):
            raise
    else:
        if inspect.isgenerator(result) or inspect.iscoroutine(result):
            raise TypeError(
                f"cure got a {type(result).__name__} from its function, whose work is yet to be done. "
                "Pass a function that does it all, such as lambda: list(stream(x))."
            )
        if not _is_spoilt(result, given=(args, kwargs)):
            return result
        del result
    go_back()
    return attempt.run_as_a_whole(args, kwargs)


class _Attempt:
    """One call of the user's function, and the models that it has called."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._subject = getattr(function, "__self__", function)
        self._label = f"Call {_count(self._subject)} of `{_name_of(function)}`"
        self._models: dict[int, ModelCalls] = {}  # by the id of their root
        self._guards = WeakIdKeyDictionary()  # by each module that was called; None for a wrapper
        self._open = ExitStack()
        self._error: NumericsError | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Check and cure each module call by itself."""
        function = self._function
        if isinstance(self._subject, nn.Module) and getattr(function, "__name__", "") == "forward":
            self._guard_of(self._subject)  # its own code lies in no module call
            self._open.close()
            return self.run_as_a_whole(args, kwargs)
        with self._open, private_modules.intercepting_calls(self._on_call):
            result = function(*args, **kwargs)
        if self._error is not None:  # the function has caught it
            raise self._error
        return result

    def run_as_a_whole(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a bad value that arose between two module calls, or after the last. Each replay runs all of them."""
        models = list(self._models.values())
        if len(models) == 1:
            owner = Owner(models[0].root, models[0].name)
        else:
            parts = nn.Module()
            for calls in models:
                name = "".join(char if char.isalnum() else "_" for char in calls.name)
                while hasattr(parts, name):
                    name += "_"
                parts.add_module(name, calls.root)
            owner = Owner(parts, "")
        calls = ModelCalls(owner, _OPTIONS, _CureReporter())
        try:
            return calls.run(self._function, args, kwargs, label=self._label, state=_bound_to(self._function))
        finally:
            calls.close()

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if device_asserts.is_inside_step() or private_modules.is_transformed():
            return private_modules.call_module(module, args, kwargs)
        calls = self._guard_of(module)
        if calls is None:
            with private_modules.inner_calls(False):
                return private_modules.call_module(module, args, kwargs)
        is_subject = isinstance(self._subject, nn.Module) and ModuleTree(self._subject).root is calls.root
        try:
            return calls.call(module, args, kwargs, label=self._label if is_subject else self._label_in(calls))
        except NumericsError as error:
            self._error = error
            raise

    def _label_in(self, calls: ModelCalls) -> str:
        return f"{self._label}, in `{calls.name}`"

    def _guard_of(self, module: nn.Module) -> ModelCalls | None:
        if module not in self._guards:
            self._guards[module] = None if is_wrapper(module) else self._guard_for(owner_of(module))
        return self._guards[module]

    def _guard_for(self, owner: Owner) -> ModelCalls:
        key = id(ModuleTree(owner.model).root)
        if key not in self._models:
            self._models[key] = ModelCalls(owner, _OPTIONS, _CureReporter())
            self._open.callback(self._models[key].close)
        return self._models[key]


class _CureReporter(Reporter):
    """One call needs no summary, and what is raised need not be printed too."""

    @override
    def incident(self, incident: Incident, status: Status) -> None:
        if incident.action is not Action.STOPPED:
            super().incident(incident, status)

    @override
    def summarise(self) -> None:
        pass


def _bound_to(function: Callable[..., Any]) -> list[Any]:
    """Return the arguments of a ``partial``, or the random generators among the variables that a function names."""
    if isinstance(function, partial):
        return [function.args, function.keywords]
    with suppress(TypeError, ValueError):  # it is no plain function, or has a variable that is not yet set
        variables = inspect.getclosurevars(function)
        return [
            value
            for value in (*variables.nonlocals.values(), *variables.globals.values())
            if isinstance(value, GENERATORS)
        ]
    return []


def _keep_start(*state: Any) -> Callable[[], None]:
    """Return a function that restores ``state`` and the global random generators."""
    saved = SavedObjects()
    saved.keep(state)
    saved.seal()
    accelerator = torch.accelerator.current_accelerator()
    in_use = accelerator is not None and getattr(torch.get_device_module(accelerator), "is_initialized", bool)()
    random = RandomState(accelerator) if accelerator is not None and in_use else RandomState()

    def go_back() -> None:
        saved.restore()
        random.restore()

    return go_back


def _is_spoilt(value: Any, given: Any = ()) -> bool:
    """Whether ``value`` holds NaN or inf that was not ``given``. -inf is a mask, as in the scores of ``generate``."""
    passed_on = set(map(id, tensors_in(given)))
    tensors = [tensor for tensor in tensors_in(value) if id(tensor) not in passed_on]
    return any(finite.non_finite_kinds(tensor) - {"-inf"} for tensor in tensors)


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", "__call__")
    return type(getattr(function, "__self__", function)).__name__ if name == "__call__" else name


def _count(subject: object) -> int:
    with suppress(TypeError):  # it cannot be referred to weakly
        _calls_so_far[subject] = _calls_so_far.get(subject, 0) + 1
        return _calls_so_far[subject]
    return 1
