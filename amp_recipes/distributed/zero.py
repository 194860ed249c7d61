"""DeepSpeed's ZeRO 1, 2 and 3: the gradients go into its buffers as they are made, and cannot be taken out again.

So a hook on each weight measures the gradient on its way, and hands ZeRO zeros in any pass that must not count. Replays
then go through its collectives like any step, and leave the *window*, the batches since the last update, as it was.
Only a pass that should have counted, and failed, spoils the window. That is dropped, and the batch begins a new one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from amp_recipes.distributed.fsdp import note_forward_gather
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.incident import UsageError
from amp_recipes.snapshot.gradients import Gradients, sample_of
from amp_recipes.torch_hooks import private_deepspeed
from amp_recipes.torch_hooks.patching import patch


class Zero(Parallel):
    """All that it knows of the window is the same on every rank.

    Attributes:
        batches: How many of the window's have given ZeRO their gradients.
        has_latest: Whether the latest training batch is one of them.
        lacks_latest: Whether it was skipped instead. Neither holds of one that made no backward pass.
        hooks: Closed when the engine is released.
    """

    is_sharded = True
    holds_gradients = True
    constants = private_deepspeed.MODULE_ATTRIBUTES

    def __init__(self, engine: Any, device: torch.device) -> None:
        super().__init__(device, together=True)
        self.engine = engine
        self.gathers_weights = engine.zero_optimization_stage() == 3
        self.batches = 0
        self.has_latest = False
        self.lacks_latest = False
        self._gradients = _PassingGradients([], others=[])
        self._own = set(map(id, engine.parameters()))
        self._window_scale = 1.0
        self._dropped = 0
        self._given = 0  # backward passes of the running step; a further attempt does not give them again
        self._passes = 0  # of the running attempt or trial
        self._muted = False
        self._spoilt = False
        self._in_backward = False
        self._raised = False
        self.hooks = ExitStack()
        patch(self.hooks, engine, "is_gradient_accumulation_boundary", self._ends_window)
        private_deepspeed.hide_from_tracer(self.hooks, engine)
        if self.gathers_weights:
            private_deepspeed.watch_gathers(self.hooks, engine, note_forward_gather)

    @override
    def gradients_of(self, weights: Sequence[Tensor], *, in_fp32: bool) -> Gradients:
        if not weights:
            return Gradients([], in_fp32=False)
        self.has_latest = False
        self.lacks_latest = False
        watched = [weight for weight in weights if id(weight) in self._own]
        self._gradients = _PassingGradients(watched, others=self.plain_weights(weights))
        return self._gradients

    @override
    def plain_weights(self, weights: Sequence[Tensor]) -> list[Tensor]:
        others = [weight for weight in weights if id(weight) not in self._own]
        if any(map(private_deepspeed.is_zeros, others)):
            raise UsageError(
                "The backward pass reaches the weights of a second DeepSpeed engine, whose gradients a replay cannot "
                "take back. Put both models into one engine, or run the second under torch.no_grad()."
            )
        return others

    @override
    def weights_of(self, optimizer: Optimizer) -> list[Tensor]:
        return [weight for weight in self.engine.parameters() if weight.requires_grad]

    @override
    def whole_gradients(self) -> Sequence[tuple[Tensor, Tensor]]:
        """Each is just its norm, so that no rank has to hold all gradients."""
        return self._gradients.norms

    @override
    def keep_whole_gradients(self) -> Callable[[float], None]:
        """There are none to copy. But for its monitor, the engine sums the losses of all backward passes."""
        losses = self.engine.losses
        return lambda factor: setattr(self.engine, "losses", losses)

    # One step

    @override
    def begin_run(self, *, trains: bool) -> None:
        super().begin_run(trains=trains)
        self._end_pass()
        self._passes = 0
        # A batch that is alone in its window may as well begin anew, and its host may zero the gradients.
        is_alone = self._given and not self.batches
        if trains and (self._spoilt or is_alone or (self.batches and self._window_scale != self._scale)):
            self._drop_window()

    @override
    @contextmanager
    def backward_pass(self, *, counts: bool, sampled: bool) -> Iterator[None]:
        self._muted = not counts or self._passes < self._given
        self._passes += 1
        if not self._muted:
            self._given += 1
            self._window_scale = self._scale
        self._in_backward = True
        try:
            with self._gradients.watching(muted=self._muted, sampled=sampled):
                yield
        except BaseException:
            self._spoilt |= not self._muted
            raise
        self._in_backward = False

    @override
    def note_bad_gradients(self) -> None:
        self._spoilt |= self._given > 0

    @override
    def leave_overflow(self, fitting_scale: float) -> bool:
        """The engine skips the update as without the guard, unless it would end the run at its lowest scale."""
        self.will_skip_update = fitting_scale >= 1 or not private_deepspeed.is_at_minimum_scale(self.engine)
        self._spoilt &= not self.will_skip_update
        return self.will_skip_update

    @override
    def reduce_whole_gradients(self) -> None:
        """The batch is skipped, so nothing of it may stay in the window."""
        self._end_pass()
        self._spoilt |= self._given > 0 and not self.will_skip_update
        self.lacks_latest = self._spoilt or not self._given

    @override
    def end_run(self) -> None:
        super().end_run()
        if self._spoilt:
            self._drop_window()
        if self._given:
            self.batches += 1
            self.has_latest = True
        self._given = 0
        self._muted = False

    @override
    def take_dropped_batches(self) -> int:
        dropped = self._dropped
        self._dropped = 0
        return dropped

    def end_window(self) -> None:
        self.lacks_latest = False
        self.batches = 0
        self.will_skip_update = False

    # Exceptions

    @override
    def any_trial_raised(self, ranks: Ranks, *, here: bool) -> bool:
        raised = any(ranks.gather(here))
        self._raised |= raised
        return raised

    @override
    def reshard(self) -> None:
        if self._raised and self.gathers_weights:
            self._end_pass()
            private_deepspeed.end_forward(self.engine)
        if self.gathers_weights:  # it goes by numbers on the modules, which a step may change and a restore undo
            private_deepspeed.forget_order(self.engine)
        self._raised = False

    @override
    def release(self) -> None:
        self.hooks.close()

    @override
    @contextmanager
    def _without_wrapper(self, *, backward: bool, abandoned: bool, alone: bool) -> Iterator[None]:
        self._raised |= abandoned
        yield

    @override
    def _join(self, name: Any) -> None:
        private_deepspeed.end_forward(self.engine)
        private_deepspeed.forget_order(self.engine)
        private_deepspeed.gather_and_free(self.engine, name)

    @property
    def _scale(self) -> float:
        return float(private_deepspeed.scaler_of(self.engine).cur_scale)

    def _ends_window(self, original: Callable[[], bool]) -> bool:
        return not self._muted and original()

    def _end_pass(self) -> None:
        if self._in_backward:
            self._in_backward = False
            private_deepspeed.end_backward(self.engine)
        self._muted = False

    def _drop_window(self) -> None:
        private_deepspeed.drop_gradients(self.engine)
        self._dropped += self.batches
        self.will_skip_update &= not self._spoilt
        self.batches = 0
        self._given = 0
        self._spoilt = False


class _PassingGradients(Gradients):
    """What the hooks have seen of the latest backward pass. Only ``others`` have a ``.grad`` to restore."""

    def __init__(self, watched: list[Tensor], *, others: list[Tensor]) -> None:
        super().__init__(others, in_fp32=False)
        self.norms: list[tuple[Tensor, Tensor]] = []
        self._watched = watched
        self._samples: list[Tensor] = []

    @property
    @override
    def exist(self) -> bool:
        return any(weight.requires_grad for weight in self._watched)

    @contextmanager
    def watching(self, *, muted: bool, sampled: bool) -> Iterator[None]:
        """The hooks are new for each pass, so that they come after any of the user's."""

        def see(weight: Tensor, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:  # a custom Function may give none
                return None
            self.norms.append((weight, torch.linalg.vector_norm(gradient.detach(), dtype=torch.float32)))
            if sampled:
                self._samples.append(sample_of(gradient))
            return torch.zeros_like(gradient) if muted else None

        self.norms = []
        self._samples = []
        with ExitStack() as hooks:
            for weight in self._watched:
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(partial(see, weight)))
            yield

    @override
    def sample(self, scale: float) -> Tensor:
        return torch.cat([torch.zeros(0), *self._samples]) / scale
