"""The models that a program calls, each with the guard of its calls."""

import threading
import weakref
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from typing_extensions import override

from amp_recipes.engine import checks
from amp_recipes.engine.evaluation import Evaluation
from amp_recipes.engine.step import Step
from amp_recipes.inference.calls import ModelCalls
from amp_recipes.inference.owners import Owner, owner_of
from amp_recipes.launch.open_graphs import OpenGraphs
from amp_recipes.launch.reporter import ProcessReporter
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.kinds import kind_of
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.numerics.sharding import units_of
from amp_recipes.precision.pins.lasting import keep_in_fp32
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.run.options import Options
from amp_recipes.run.support import UnsupportedSetup, check_framework, refuse
from amp_recipes.snapshot.saved_objects import restore_values

_ATTRIBUTE = "_amp_recipes_calls"
_MOST_WITHOUT_WEIGHTS = 8  # guarded instances of one class; a loop may make its loss module anew for each batch


class TrainingCall(Evaluation):
    """A forward pass in training. As under a guard, only its results and the buffers are checked."""

    @override
    def run(self, step: Step) -> None:
        self.output = None
        self.output = self._function()
        checks.check_results(step, dict(named_tensors(self.output, "the output")))
        if step.trial is None and step.tolerated and step.setup.options.may_pin:
            # Its update will be left out, so its statistics must be too.
            for buffer in step.snapshot.corrupt(metrics=False).values():
                if (before := step.snapshot.memento.value_of(buffer)) is not None:
                    restore_values(buffer, before)


class LaunchedModel(ModelCalls):
    """The model holds it, so that the two are freed together. In a copy or a pickle of the model it is None.

    Attributes:
        size: The number of its weights.
    """

    def __init__(self, owner: Owner, options: Options, reporter: ProcessReporter) -> None:
        super().__init__(owner, options, reporter)
        self._reporter = reporter
        self._place: str | None = None
        self.trains_half_weights = any(w.requires_grad and w.dtype in HALF_DTYPES for w in self.root.parameters())
        self.size = sum(kind_of(weight).size(weight) for weight in self.root.parameters())
        self.graphs = OpenGraphs()
        self.follow_model()  # it may refuse the model
        vars(self.root)[_ATTRIBUTE] = self
        weakref.finalize(self, self.session.resources.close)

    @property
    def device(self) -> torch.device:
        return self.session.state.device

    @property
    def has_half_weights(self) -> bool:
        return self.session.prepared and bool(self.session.precision.half_weight_dtypes)

    @property
    def has_pins_among_half_weights(self) -> bool:
        return self.session.prepared and self.session.precision.pins.meet_half_weights

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def pin(self, path: str) -> None:
        keep_in_fp32(self.root, {path: "own"})
        self.save_pins()

    def save_pins(self) -> None:
        self._place = self._place or self._reporter.place_for_pins(self.name)
        self._reporter.save_pins(self.root, self.name, self._place)
        self._reporter.history.pins[self.name] = dict(pins_of(self.root))
        self._reporter.save_history()

    @override
    def close(self) -> None:
        vars(self.root).pop(_ATTRIBUTE, None)
        super().close()

    @override
    def _start(self, *, together: bool) -> None:
        _refuse_what_cannot_run_twice(self._model)
        super()._start(together=together)


class Models:
    """Finds the guard for a module that is called, and makes it at the first call."""

    def __init__(self, options: Options, reporter: ProcessReporter) -> None:
        self._options = options
        self._reporter = reporter
        self._of_module = WeakIdKeyDictionary()  # a weak reference to its guard, or None if it gets none
        self._all: list[weakref.ref[LaunchedModel]] = []
        self._without_weights: Counter[type] = Counter()
        self._lock = threading.RLock()
        self.has_optimizer = False

    def all(self) -> list[LaunchedModel]:
        return [model for reference in self._all if (model := reference()) is not None]

    def close(self) -> None:
        with self._lock:
            for model in self.all():
                model.close()
            self._all = []
            self._of_module = WeakIdKeyDictionary()

    def may_retype(self, model: LaunchedModel) -> bool:
        """Whether its weights may move to fp32, if only for a trial. DDP would lose track of them, and hang."""
        among_ranks = dist.is_available() and dist.is_initialized()
        if not (model.trains_half_weights and self.has_optimizer and among_ranks):
            return True
        self._reporter.say_once(
            f"`{model.name}` runs as it is, and only its updates are checked: DDP cannot follow a half-precision "
            "weight into fp32. Use Guard, or fp32 weights under autocast."
        )
        return False

    def guard_of(self, module: nn.Module) -> LaunchedModel | None:
        known = self._of_module.get(module, False)
        if known is None:
            return None
        if known and (model := known()) is not None:
            return model
        with self._lock:
            found = self._find(module) if self._is_worth_a_guard(module) else None
            self._of_module[module] = None if found is None else weakref.ref(found)
        return found

    def _is_worth_a_guard(self, module: nn.Module) -> bool:
        """A transform or one of torch's losses is left to the check of the update."""
        if next(module.parameters(), None) is not None:
            return True
        if type(module).__module__.startswith(("torch.nn.", "torchvision.transforms.", "torchmetrics.")):
            return False
        self._without_weights[type(module)] += 1
        return self._without_weights[type(module)] <= _MOST_WITHOUT_WEIGHTS

    def _find(self, module: nn.Module) -> LaunchedModel | None:
        name = type(module).__name__
        try:
            owner = owner_of(module)
            name = owner.name
            root = ModuleTree(owner.model).root
            known = vars(root).get(_ATTRIBUTE)
            return known if known is not None and known.root is root else self._start(owner)
        except Exception as error:  # whatever the guard cannot handle, the program can
            reason = str(error) if isinstance(error, UnsupportedSetup) else f"Its guard failed to start: {error!r}"
            self._reporter.say_once(f"`{name}` runs as it is, and only its updates are checked. {reason}")
            return None

    def _start(self, owner: Owner) -> LaunchedModel:
        tree = ModuleTree(owner.model)
        chosen = self._options.fp32_modules
        own = {glob: scope for glob, scope in chosen.items() if any(fnmatchcase(path, glob) for path in tree.modules)}
        if chosen and not own and next(tree.root.parameters(), None) is not None:
            self._reporter.say_once(f"No module of `{owner.name}` matches fp32_modules, so it starts without pins.")
        if own and self._options.may_pin:
            keep_in_fp32(tree.root, own)
        model = LaunchedModel(owner, replace(self._options, fp32_modules={}), self._reporter)
        self._all = [*map(weakref.ref, self.all()), weakref.ref(model)]
        return model


def _refuse_what_cannot_run_twice(model: nn.Module) -> None:
    kinds = (type(part).__name__ for part in model.modules())
    check_framework((name for name in kinds if name.startswith("DeepSpeed")), "Use DDP.")  # its inference kernels
    if any(isinstance(part, nn.DataParallel) and len(part.device_ids) > 1 for part in model.modules()):
        check_framework(["nn.DataParallel"], "Use DDP.")
    if units_of(model):
        refuse("FSDP2 in a loop that is not edited", "Use Guard.", "a call cannot run again on one rank alone")
