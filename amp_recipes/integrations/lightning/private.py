"""Every use of Lightning's private API. `tests/integrations/lightning/test_private.py` fails when one of them moves."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loops.optimization.automatic import ClosureResult
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric

from amp_recipes.integrations.lightning.package import classes
from amp_recipes.torch_hooks.patching import assigned, patch

# Attributes of a LightningModule that no step changes, or that must not be rolled back.
MODULE_CONSTANTS = frozenset(
    {"_trainer", "_hparams_initial", "_compiler_ctx", "_metric_attributes", "_fabric_optimizers"}
)


# The training closure


class ClosureParts:
    """The three calls of which Lightning makes an automatic training step.

    Attributes:
        arguments: Those of ``training_step``, by name.
        zero_grad: None unless this batch is the first to be accumulated.
    """

    def __init__(self, closure: Any, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.forward: Callable[[], ClosureResult] = closure._step_fn
        self.zero_grad: Callable[[], None] | None = closure._zero_grad_fn
        self.backward: Callable[[Tensor], None] | None = closure._backward_fn
        self._kind = type(closure)

    def warn_of_no_loss(self) -> None:
        """Give Lightning's warning about a step that returned None."""
        self._kind(lambda: ClosureResult(None)).closure()


def guard_closures(stack: ExitStack, trainer: Trainer, run: Callable[[ClosureParts], ClosureResult]) -> None:
    """Have ``run`` take the place of each automatic training step, from its forward pass to its backward pass."""

    def evaluate(parts: ClosureParts, *_: Any, **__: Any) -> ClosureResult:
        if torch.is_grad_enabled():
            return run(parts)
        with torch.enable_grad():  # an optimizer calls its closure under no_grad
            return run(parts)

    def make_closure(original: Callable[..., Any], arguments: dict[str, Any], *args: Any) -> Any:
        closure = original(arguments, *args)
        closure.closure = partial(evaluate, ClosureParts(closure, arguments))
        return closure

    patch(stack, trainer.fit_loop.epoch_loop.automatic_optimization, "_make_closure", make_closure)


def undoing_calls(closure: Callable[[], Any]) -> Callable[[], None]:
    """A function after which Lightning takes ``closure`` for not having been called from now on."""
    if not isinstance(closure, classes("loops.optimization.automatic.Closure")):
        return lambda: None
    return partial(setattr, closure, "_result", closure._result)


def is_stand_in_closure(closure: Callable[[], Any]) -> bool:
    """Whether Lightning has supplied ``closure``, for a manual update that was given none."""
    return getattr(closure, "__name__", None) == "do_nothing_closure"


def result_without_graph(loss: Tensor, extra: dict[str, Any]) -> ClosureResult:
    return ClosureResult(loss.detach(), extra=extra)


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def detects_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly


def is_batch_iterator(value: Any) -> bool:
    """Whether ``value`` is what a step that takes ``dataloader_iter`` is given."""
    return isinstance(value, classes("loops.fetchers._DataFetcherWrapper"))


def manual_step_count(trainer: Trainer) -> Any:
    """The counter behind ``global_step`` in manual optimization; it has ``state_dict`` and ``load_state_dict``."""
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress


def guard_manual_steps(stack: ExitStack, trainer: Trainer, run: Callable[..., Any]) -> None:
    """Have ``run(original, arguments)`` take the place of each manual training step."""
    patch(stack, trainer.fit_loop.epoch_loop.manual_optimization, "run", run)


def guard_schedulers(stack: ExitStack, trainer: Trainer, update: Callable[..., Any]) -> None:
    """Have ``update(original, interval, ...)`` take the place of each update of the learning-rate schedulers."""
    patch(stack, trainer.fit_loop.epoch_loop, "update_lr_schedulers", update)


def after_empty_evaluations(stack: ExitStack, trainer: Trainer, call: Callable[[], None]) -> None:
    """Have ``call`` follow each evaluation that has no batches on this rank, for which Lightning calls no hook."""

    def run(loop: Any, original: Callable[[], Any]) -> Any:
        result = original()
        if loop.skip:
            call()
        return result

    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        patch(stack, loop, "run", partial(run, loop))


def averaged_model(callback: Callback) -> nn.Module | None:
    """The copy of the model that ``WeightAveraging`` or ``StochasticWeightAveraging`` keeps."""
    return getattr(callback, "_average_model", None)


def guard_average_transfers(stack: ExitStack, callback: Callback, transfer: Callable[..., None]) -> None:
    """Have ``transfer(original, model)`` take the place of each call that writes the average into the model."""
    for name in ("_swap_models", "_copy_average_to_current"):
        patch(stack, callback, name, transfer)


def rebuild_ddp(trainer: Trainer) -> DistributedDataParallel:
    strategy: Any = trainer.strategy
    strategy.model = strategy.lightning_module
    strategy._pl_static_graph_delay_done = False  # it belongs to the old reducer
    strategy.configure_ddp()
    return strategy.model


def launching_trainer() -> Trainer | None:
    """Return the Trainer of the main process, while its launcher unpickles what a worker has sent."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname == "_MultiProcessingLauncher.launch":
            return frame.f_locals["trainer"]
    return None


def send_to_main_process(
    trainer: Trainer, name: str, parcel: Any, amend: Callable[[nn.Module, dict[str, Any]], None]
) -> None:
    """In a spawned worker, add ``parcel`` to what rank zero hands back, and let ``amend`` change the weights in it.

    That happens after the run, so the patch stays; it ends with the worker's process.
    """
    launcher = trainer.strategy.launcher
    module = trainer.lightning_module

    def amended_state(original: Callable[..., dict[str, Any]], **options: Any) -> dict[str, Any]:
        state = original(**options)
        if not options:
            amend(module, state)
        return state

    def collect(original: Callable[..., Any], *args: Any) -> Any:
        with ExitStack() as stack:
            patch(stack, module, "state_dict", amended_state)
            patch(stack, launcher, "get_extra_results", lambda extras, trainer: {**extras(trainer), name: parcel})
            return original(*args)

    if hasattr(launcher, "get_extra_results"):
        patch(ExitStack(), launcher, "_collect_rank_zero_results", collect)


# Logged values


class LogCall:
    """One call of ``self.log``, with what it would have read at that moment."""

    def __init__(self, trainer: Trainer, hook: str, name: str, value: Tensor | Metric, options: dict[str, Any]) -> None:
        results: Any = trainer._results
        self._results = results
        self._hook = hook
        self._options = options
        self.name = name
        self.value = value
        self.synchronised = bool(options.get("sync_dist")) or isinstance(value, Metric)
        self._step_value = value._forward_cache if isinstance(value, Metric) else None
        averaged = isinstance(value, Tensor) and options["on_epoch"] and options["reduce_fx"] in ("mean", torch.mean)
        if averaged and options["batch_size"] is None and results.batch_size is None and results.batch is not None:
            results.batch_size = extract_batch_size(results.batch)  # the step may yet pop from the batch

    def send(self) -> None:
        with nullcontext() if isinstance(self.value, Tensor) else assigned(self.value, _forward_cache=self._step_value):
            type(self._results).log(self._results, self._hook, self.name, self.value, **self._options)

    def send_without_weight(self) -> None:
        """Show the value for this step, and join the ranks' reduction of it, but leave the epoch's value alone."""
        totals = ("value", "cumulated_batch_size")
        before = {key: dict(vars(metric)) for key, metric in self._results.items()}
        self.send()
        for key, metric in self._results.items():
            if metric.meta.name == self.name and metric.is_tensor and metric.meta.on_epoch:
                earlier = before.get(key, metric._defaults)
                vars(metric).update({n: earlier[n].to(metric.value.device).clone() for n in totals if n in earlier})

    def send_as_unknown(self) -> None:
        if isinstance(self.value, Tensor):
            self.value = torch.full_like(self.value, torch.nan)
        elif isinstance(self._step_value, Tensor):
            self._step_value = torch.full_like(self._step_value, torch.nan, dtype=torch.float32)
        self.send_without_weight()

    def send_stand_in(self, others: list[float]) -> None:
        """Join the reduction with a value that leaves the result of the ``others`` as it is."""
        if isinstance(self.value, Tensor):
            adds = self._options["reduce_fx"] in ("sum", torch.sum) or not others
            self.value = torch.tensor(0.0 if adds else sum(others) / len(others), device=self.value.device)
        self._step_value = None
        self.send_without_weight()


def forget_step_values(trainer: Trainer) -> None:
    """After a skipped batch, Lightning would log the values of the batch before once more."""
    for metric in trainer.fit_loop._results.values():
        if metric.meta.fx == "training_step":
            metric._forward_cache = None


def divert_logs(trainer: Trainer, receive: Callable[..., None]) -> Callable[[], object] | None:
    """Have ``self.log`` end in ``receive(hook, name, value, **options)``, until the returned function is called."""
    if (results := trainer._results) is None:
        return None
    vars(results)["log"] = receive
    return partial(vars(results).pop, "log")
