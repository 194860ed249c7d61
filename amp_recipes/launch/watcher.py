"""All that the launcher does in a process: it guards each model's calls, the updates, and the Trainers."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_recipes.engine.evaluation import Evaluation
from amp_recipes.engine.session import has_guarded_loop
from amp_recipes.incident import Action, NumericsError
from amp_recipes.inference.owners import is_wrapper
from amp_recipes.launch.dropped_models import DroppedModels
from amp_recipes.launch.mixed_dtypes import accept_mixed_dtypes
from amp_recipes.launch.models import LaunchedModel, Models, TrainingCall
from amp_recipes.launch.reporter import ProcessReporter
from amp_recipes.launch.step_tracing import StepTracing
from amp_recipes.launch.updates import UpdateWatch
from amp_recipes.precision.pins import wrapped_classes
from amp_recipes.precision.pins.lasting import remove_pins
from amp_recipes.precision.pins.weights import keeping_dtypes, kept_wide
from amp_recipes.run.options import Options, with_every_ability
from amp_recipes.run.support import UnsupportedSetup
from amp_recipes.snapshot.iterators import is_plain_iterator
from amp_recipes.snapshot.slots import places_in
from amp_recipes.torch_hooks import device_asserts
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.torch_hooks.private_modules import call_module, inner_calls, is_transformed

_MOST_EXPLAINED = 8  # calls of one model, if nothing may be cured: each costs several replays


class Watcher:
    """It stands down while the program has a guard of its own open, or a Trainer has got one."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._given = {name: value for name, value in settings.items() if name not in ("explain", "logs")}
        chosen = replace(with_every_ability("run", self._given), may_pin=not settings.get("explain"))
        self._hooks = ExitStack()
        self.reporter = ProcessReporter(self._hooks, **settings["logs"], save_batches=chosen.save_batches)
        for_calls = ("audits", "audit_every", "may_pin", "max_fp32_share", "fp32_modules", "replay", "stop_on_incident")
        self._options = Options(**{name: getattr(chosen, name) for name in for_calls})
        self._models = Models(self._options, self.reporter)
        self._hooks.callback(self._models.close)
        self._tracing = StepTracing(chosen, self._models, self.reporter)
        self._hooks.callback(self._tracing.end)
        self._updates = UpdateWatch(self._hooks, chosen, self._tracing, self.reporter, given=self._given)
        self._dropped = DroppedModels(self._hooks, self._models.all)
        self._hooks.enter_context(assigned(wrapped_classes, for_torchscript=self._twin_without_pins))
        self._has_trainer = False
        self._wrappers = WeakIdKeyDictionary()  # whether each module that was called is one
        self._devices_with_mixed_dtypes: set[str] = set()

    def close(self) -> None:
        self._hooks.close()

    def note_optimizer(self) -> None:
        self._models.has_optimizer = True

    def note_engine(self) -> None:
        """DeepSpeed scales the loss and splits the update among the ranks, so nothing of that loop can be judged."""
        self._models.close()
        self._tracing.end()
        self._updates.is_on = False

    def run_trainer(self, trainer: Any, run: Callable[[], Any]) -> Any:
        from amp_recipes.launch import trainers  # it imports the compiler, which inference can do without

        if has_guarded_loop():
            return run()
        self._has_trainer = True
        self._models.close()
        return trainers.run_guarded(trainer, run, self._given, self.reporter)

    def on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if has_guarded_loop() or device_asserts.is_inside_step() or is_transformed():
            return call_module(module, args, kwargs)
        if not self._updates.is_on:
            if not self._has_trainer:  # which has had a guard, or a line of its own
                self.reporter.say_once("This DeepSpeed loop runs as it is. To guard it, use Guard(engine) or attach.")
            return call_module(module, args, kwargs)
        if module not in self._wrappers:
            self._wrappers[module] = is_wrapper(module)
        if self._wrappers[module]:
            with inner_calls(False):
                return call_module(module, args, kwargs)
        model = self._models.guard_of(module)
        if model is None or places_in("", [*args, *kwargs.values()], _is_stream) or not self._models.may_retype(model):
            return call_module(module, args, kwargs)
        if not self._options.may_pin and len(model.session.record.incidents) >= _MOST_EXPLAINED:
            return call_module(module, args, kwargs)
        self._tracing.before_call(trains=torch.is_grad_enabled() and module.training)
        output = self._call(model, module, args, kwargs)
        if model.has_pins_among_half_weights and model.device.type not in self._devices_with_mixed_dtypes:
            self._devices_with_mixed_dtypes.add(model.device.type)
            accept_mixed_dtypes(self._hooks, model.device)
        return self._tracing.after_call(output)

    def _twin_without_pins(self, module: nn.Module) -> nn.Module:
        """For TorchScript, whose refusal would end the program. It shares the tensors that no pin has widened."""
        self.reporter.say_once("TorchScript cannot compile pins, so the scripted model has none. Run it in fp32.")
        widened = {id(tensor) for part in module.modules() for tensor, _ in kept_wide(part)}
        shared = {id(each): each for each in (*module.parameters(), *module.buffers()) if id(each) not in widened}
        return remove_pins(copy.deepcopy(module, shared))

    def _call(self, model: LaunchedModel, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        record = model.session.record
        before = len(record.incidents)
        trains = torch.is_grad_enabled() and module.training
        record.batches += trains  # as in a guarded run, training brings the next audit
        model.host.step = self._tracing.updates
        label = f"Call {model.calls + 1} of `{model.name}`"
        if not model.calls and len(self._models.all()) > 1:
            self._dropped.collect()
        try:
            with keeping_dtypes() if model.graphs.awaits_backward else nullcontext():
                output = model.call(module, args, kwargs, label=label, work=TrainingCall if trains else Evaluation)
        except UnsupportedSetup as refusal:  # it has been sharded since its first call
            self.reporter.say_once(f"`{model.name}` runs as it is from now on. {refusal}")
        except NumericsError:
            if self._options.stop_on_incident:
                raise
        else:
            if self._models.has_optimizer and model.has_half_weights:
                model.graphs.note(output)
            actions = {incident.action for incident in record.incidents[before:]}
            if Action.PINNED in actions:
                model.save_pins()
            if Action.REPORTED in actions and torch.is_grad_enabled():
                self._tracing.is_explained = True
            return output
        return call_module(module, args, kwargs)  # after a restore, this raises the program's own error


def _is_stream(argument: Any) -> bool:
    """A replay would need all that the call has taken from it, which may not fit in memory."""
    kind: type = type(argument)
    return is_plain_iterator(kind)
