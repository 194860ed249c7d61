"""Drive the session from a plain loop, and say so when the loop leaves something unprotected."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_recipes.distributed.ranks import warn
from amp_recipes.engine.evaluation import Evaluation
from amp_recipes.engine.session import Session
from amp_recipes.engine.step import Step
from amp_recipes.incident import UsageError
from amp_recipes.loop.protected_call import ProtectedCall
from amp_recipes.loop.step_functions import identity_of, places_of
from amp_recipes.loop.trained_weights import TrainedWeights
from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import tensors_in
from amp_recipes.numerics.sharding import is_under_zero, units_of
from amp_recipes.precision.pins import regions
from amp_recipes.reporting.messages.phrases import as_text
from amp_recipes.run.host import PlainHost
from amp_recipes.run.precision import half_weight_dtypes
from amp_recipes.run.support import refuse_cuda_graphs
from amp_recipes.snapshot.zero_gradients import ZeroGradients
from amp_recipes.torch_hooks import private_autograd, private_compile, private_ddp, private_tensors

_SLOW_TO_COPY = 2**23  # bytes, which take a CPU some milliseconds


class Loop:
    """The batches of a plain loop. Its updates are `scaler.py`'s.

    Attributes:
        batches: How many training batches have run; ``counted`` is how many of them left gradients.
        skipped: Whether the latest did not, on any rank.
        updated: Whether the latest optimizer to step had gradients to apply.
    """

    def __init__(self, session: Session, host: PlainHost) -> None:
        self._session = session
        self._host = host
        self._warned: set[str] = set()
        self.zeros = ZeroGradients()

    def start(self, wrapper: DistributedDataParallel | None) -> None:
        """The session has started, for the first time or with a model that was moved, cast or wrapped since."""
        self._wrapper = wrapper
        self._tree = self._session.state.tree
        self._device = self._session.state.device
        is_alone = self._session.parallel.ranks.size == 1
        self._weights = TrainedWeights(self._tree.root.parameters(), leaves_out_frozen=is_alone)
        self._own = set(map(id, self._tree.root.parameters()))
        self._explored: set[object] = set()
        self._checked: list[int] = []
        self._has_run = False
        self.batches = 0
        self.counted = 0
        self.skipped = False
        self.updated = False

    @torch.compiler.disable
    def train(self, function: Callable[..., Any], args: Any, kwargs: Any, inputs: Mapping[str, Any]) -> Any:
        if self._session.current is not None:
            return function(*args, **kwargs)  # it is a part of the step that is running
        self.zeros.take_back()
        identity = identity_of(function)
        if explores := identity not in self._explored:
            self._check_first_call(function, inputs)
        with self._checking_set_up():
            work = ProtectedCall(
                self._in_precision(function, args, kwargs),
                inputs,
                self._weights,
                self._wrapper,
                kind=identity,
                loss_factor=self._host.loss_factor,
                explores=explores,
            )
            work.function = function
            work.arguments = places_of(args, kwargs, inputs)
            self._host.begin_training_batch(self._session.record.batches)
            step = self._session.train(work)
        self.batches += 1
        self.counted += step.counted
        self.skipped = not step.counted
        self._checked = work.checked
        if work.passes:
            self._explored.add(identity)
        if step.counted and not step.skipping and step.current.losses:
            self._session.journal.note_loss(step.batch_loss(step.current.losses[-1]))
        if explores or not work.passes:
            self._warn_of_gaps(work, step)
        if self.skipped and not self._session.parallel.holds_gradients:
            self.zeros.give(weight for weight in self._weights.all if id(weight) in self._own)
        return work.result

    @torch.compiler.disable
    def evaluate(self, function: Callable[..., Any], args: Any, kwargs: Any, inputs: Mapping[str, Any]) -> Any:
        if self._session.current is not None:
            return function(*args, **kwargs)
        with self._checking_set_up():
            if not self._session.parallel.gathers_weights:  # there it rides on this batch's check, which all ranks make
                self._session.check_weights(alone=True)  # the other ranks may not evaluate at all
            call = self._in_precision(function, args, kwargs)
            work = Evaluation(self._host.stage, call, inputs, identity_of(function))
            work.function = function
            work.arguments = places_of(args, kwargs, inputs)
            self._host.begin_evaluation_batch()
            self._session.evaluate(work)
        return work.output

    def region(self) -> AbstractContextManager[None]:
        """What the pins and the masters need around the user's code, inside its autocast."""
        precision = self._session.precision
        return self._region() if precision.meets_fp32 or precision.pins.any else nullcontext()

    def has_checked(self, gradients: list[Tensor]) -> bool:
        """Whether they are still as they passed the latest batch's check."""
        return set(self._checked).issuperset(private_tensors.stamps(gradients))

    def holds_any(self, weights: Iterable[Tensor]) -> bool:
        """Between batches only the model's own count: the others, as a GAN's critic's, may have a loop of their own."""
        held = self._own if self._session.current is None else self._own | set(map(id, self._weights.all))
        return not held.isdisjoint(map(id, weights))

    def adopt(self, weights: Iterable[Tensor]) -> None:
        """Check and restore the gradients of these too."""
        self._weights.add(weights)
        self._own = set(map(id, self._tree.root.parameters()))
        self._session.state.refresh()  # they may be those of new modules

    def refuse_if_closed(self) -> None:
        if self._session.closed:
            raise UsageError(
                "This Guard is closed, by close(), by the end of its `with` block or by a newer Guard of the same "
                "model, and protects nothing. Make a new Guard, and take its scaler."
            )

    @torch.compiler.disable
    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def warn_of_no_protection(self) -> None:
        self.warn_once(
            "A backward pass ran outside any protected function, where the guard checks and cures nothing. Put the "
            "forward and backward passes into a function with @guard.protect."
        )

    @contextmanager
    def _region(self) -> Iterator[None]:
        precision = self._session.precision
        pins = precision.pins
        with ExitStack() as stack:
            stack.enter_context(pins.step_region(self._device.type, half_weights=precision.meets_fp32))
            if precision.brings_autocast:  # which is for the forward passes
                stack.enter_context(private_autograd.around_backward(regions.without_autocast))
            if "" in pins.mapping:
                stack.enter_context(regions.fp32_region(pins.mapping[""]))
            yield

    def _in_precision(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
        def call() -> Any:
            with self.region():
                return function(*convert(tuple(args)), **convert(dict(kwargs)))

        convert = self._session.precision.step_arguments
        return call

    def _checking_set_up(self) -> AbstractContextManager[Any]:
        self.refuse_if_closed()
        if self._has_run and self.batches:
            return nullcontext()
        halved = half_weight_dtypes(self._tree) - self._session.precision.half_weight_dtypes
        if not self._has_run and is_under_zero(self._tree.root) and not self._session.parallel.holds_gradients:
            raise UsageError(
                "DeepSpeed holds this model's weights, but its Guard was not given the engine. Make the Guard after "
                "deepspeed.initialize, and pass what that returns first: Guard(engine)."
            )
        if not self._has_run and units_of(self._tree.root) and not self._session.parallel.is_sharded:
            raise UsageError("The model was sharded after its Guard was made. Make the Guard after fully_shard.")
        if not self._has_run and (self._tree.device != self._device or halved):
            raise UsageError(
                f"The model was {'cast to half precision' if halved else f'moved to {self._tree.device}'} after its "
                "Guard was made. Make the Guard after model.to(...) and model.half()."
            )
        self._has_run = True
        if not (dist.is_available() and dist.is_initialized()):
            return nullcontext()
        hook = partial(self._refuse_unknown_wrapper, threading.get_ident())
        return nn.modules.module.register_module_forward_pre_hook(hook)

    def _refuse_unknown_wrapper(self, thread: int, module: nn.Module, _: Any) -> None:
        if not isinstance(module, DistributedDataParallel) or threading.get_ident() != thread:
            return
        if module is not self._wrapper:
            raise UsageError(
                "The step goes through a DistributedDataParallel that its Guard was not given, so a replay on one rank "
                "would hang the others. Wrap the whole model once, and pass the wrapper: Guard(ddp_model)."
            )
        if private_ddp.expects_uneven_inputs(module):
            raise UsageError("Guard does not support DDP's join(). Give every rank the same number of batches.")

    def _check_first_call(self, function: Callable[..., Any], inputs: Mapping[str, Any]) -> None:
        if private_compile.compiles_to_cuda_graphs(function):
            refuse_cuda_graphs("the protected function")
        on_cpu = sum(tensor.nbytes for tensor in tensors_in(inputs) if tensor.is_cpu and finite.is_dense(tensor))
        if on_cpu > _SLOW_TO_COPY and self._device.type != "cpu":
            self.warn_once(
                f"The protected function gets {on_cpu / 2**20:.0f} MiB of its batch on the CPU, where the guard's copy "
                f"of it is slow. Move the batch to {self._device} before the call."
            )
        for name, value in inputs.items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                self.warn_once(
                    f"The argument {as_text(name)} comes with a graph from outside the protected function, which a "
                    "replay can neither run nor differentiate again. Compute it inside the function, or detach it."
                )

    def _warn_of_gaps(self, work: ProtectedCall, step: Step) -> None:
        if work.found:
            self.adopt(work.found)
        if not work.passes and work.result is None and self._explored:
            return  # it has passed over this batch on purpose
        trains = work.passes and self.holds_any(weight for weight in self._weights.all if weight.grad is not None)
        if step.counted and not step.is_dropped and not trains and not self._session.parallel.whole_gradients():
            self.warn_once(
                "The protected function gave no gradient to the Guard's model, so nothing of the training is "
                "protected. It must call that model and hold the backward pass; for inference use guard.evaluate."
            )
        elif set(map(id, work.found)) - {id(tensor) for _, _, tensor in self._tree.named_state()}:
            self.warn_once(
                "The backward pass reaches weights outside the Guard's model and its companions. Their gradients are "
                "scaled and checked, but no pin reaches them. To cover them: Guard(nn.ModuleList([model, other]))"
            )
