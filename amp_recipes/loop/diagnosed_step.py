"""The work of `diagnose`: a function of the user's that returns a loss, differentiates it, or only infers."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from typing_extensions import override

from amp_recipes.diagnosis.outcome import Trial
from amp_recipes.engine import checks
from amp_recipes.engine.step import Step, Work
from amp_recipes.incident import UsageError
from amp_recipes.loop.optimizer_watch import before_steps_of_this_thread
from amp_recipes.numerics.autograd_graph import nodes_behind, weights_behind
from amp_recipes.numerics.nested import floats_in, named_tensors, tensors_in
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.torch_hooks.private_autograd import BackwardCall


class DiagnosedStep(Work):
    """It notes how much of the step could be checked.

    Attributes:
        ran_in_half: Whether any op had a half-precision result. None until a traced run has ended.
        gave_result: Whether there was a loss or an output to check.
        differentiated: Whether a backward pass ran.
        left_graph: Whether the step built a graph, or returned a loss, that no backward pass went through.
        gradients: What each weight had before, those outside the model included.
    """

    stage = "diagnose"

    def __init__(self, function: Callable[[], Any], weights: list[Tensor]) -> None:
        self.function = function
        self.weights = weights
        self.inputs = {}
        self.gradients = {weight: weight.grad for weight in weights}
        self.ran_in_half: bool | None = None
        self.gave_result = False
        self.differentiated = False
        self.left_graph = False
        self._passes: list[bool] = []  # of this run: whether each backward pass accumulated
        self._reached: set[Any] = set()  # their nodes

    @override
    def run(self, step: Step) -> None:
        trial = step.trial or Trial(backward=True)
        self._passes = []
        self._reached = set()
        with step.pins.step_region(step.state.device.type) if trial.pins else nullcontext():
            watching_backward = private_autograd.intercepting_backward(partial(self.on_backward, step))
            with _without_scaling_or_update(), watching_backward, checks.watching_outputs(step):
                returned = self.function()
            named = dict(named_tensors(returned, "the output"))
            named |= {f"the returned number {index}": torch.tensor(x) for index, x in enumerate(floats_in(returned))}
            results = list(named.values())
            checks.check_results(step, named)
            losses = [] if any(self._passes) else _losses_in(returned)
            if trial.backward and losses:
                self._follow(step, losses)
                torch.autograd.backward(losses)
            checks.check_gradients(step)
        if step.trial is None:
            self.differentiated = bool(losses or self._passes)
            self.gave_result = bool(results or self._passes)
            like_losses = (result for result in results if result.dim() <= 1 and result.grad_fn is not None)
            self.left_graph |= any(result.grad_fn not in self._reached for result in like_losses)
        self._reached = set()
        if (tracer := step.current.inspection.tracer) is not None:
            self.ran_in_half = bool(self.ran_in_half or tracer.meter.half_modules)
            self.left_graph |= tracer.saw_graph and not self.differentiated

    def on_backward(self, step: Step, call: BackwardCall) -> Any:
        """Check at once: the step may drop its loss, and clip or zero the gradients."""
        if private_autograd.running_node() is not None:  # that of a checkpointed segment, inside the step's own
            return call.run()
        self._passes.append(call.accumulates)
        self._follow(step, call.roots)
        checks.check_results(step, dict(named_tensors(call.roots, "the loss")))
        gradients = call.run()
        checks.check_gradients(step, gradients or ())
        return gradients

    def _follow(self, step: Step, roots: Sequence[Tensor]) -> None:
        """A backward pass may reach weights outside the model, such as a loss's temperature."""
        self._reached.update(nodes_behind(roots))
        for weight in step.gradients.adopt(weights_behind(roots)):
            self.gradients[weight] = weight.grad
            weight.grad = None


def _losses_in(returned: Any) -> list[Tensor]:
    """The entry "loss" and those like "aux_loss"; without one, every single number, as in a detector's dict."""
    total = tensors_in(returned.get("loss") if isinstance(returned, Mapping) else getattr(returned, "loss", None))
    numbers = [(name, tensor) for name, tensor in named_tensors(returned) if tensor.numel() == 1]
    found = dict.fromkeys([*total, *(tensor for name, tensor in numbers if not total or "loss" in name)])
    return [loss if loss.numel() == 1 else loss.mean() for loss in found if loss.requires_grad]


class _ThisThread(threading.local):
    diagnoses = False


_this_thread = _ThisThread()


@contextmanager
def _without_scaling_or_update() -> Iterator[None]:
    """An overflow at a GradScaler's first scales is no fault, and an update could not be undone."""
    with _SCALER_METHODS, before_steps_of_this_thread(_refuse_update), assigned(_this_thread, diagnoses=True):
        yield


def _refuse_update(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "The step given to diagnose runs several times, so it must end before the update. Take optimizer.step() "
        "and the scaler's unscale_() and step() out of it. To check the updates too, use Guard."
    )


def _replaced_while_diagnosing(name: str, replacement: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace a method of every GradScaler, for the threads that diagnose."""
    original = vars(GradScaler)[name]

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (replacement if _this_thread.diagnoses else original)(*args, **kwargs)

    return assigned(GradScaler, **{name: method})


_SCALER_METHODS = SharedOverrides(
    lambda: [
        _replaced_while_diagnosing("scale", lambda _, outputs: outputs),
        _replaced_while_diagnosing("unscale_", _refuse_update),
        _replaced_while_diagnosing("step", _refuse_update),
    ]
)
