"""Make every update count where weights and state are in half precision, and say what that takes."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.optim import Optimizer

from amp_recipes.audit.stalled_state import StalledState
from amp_recipes.distributed.ranks import warn
from amp_recipes.engine.remedies import Remedies
from amp_recipes.incident import Cause
from amp_recipes.numerics.finite import HALF_DTYPES, dtype_name
from amp_recipes.numerics.ops import is_out_of_memory
from amp_recipes.precision.masters import lean, optimizer_state
from amp_recipes.precision.masters.adapters import lost_in_merge
from amp_recipes.precision.pins import regions
from amp_recipes.reporting.messages import updates as messages
from amp_recipes.run.precision import trains_half_weights
from amp_recipes.run.setup import Setup
from amp_recipes.snapshot.gradients import match_gradient_dtypes, parameters_of
from amp_recipes.torch_hooks.private_fsdp import local_shard

_MUCH_LOST = 0.05  # of an adapter's update


class HalfWeights:
    """Chooses how each optimizer updates its weights. If it ``watches``, it also finds state that has stalled."""

    def __init__(self, setup: Setup, remedies: Remedies, *, watches: bool) -> None:
        self._setup = setup
        self._precision = setup.precision
        self._report = partial(remedies.report, Cause.ROUNDING, stage="train", phase="update")
        self._watches = watches
        self._layouts: dict[int, tuple[int, ...]] = {}
        self._unsuited: str | None = None  # an optimizer that has masters in place of the lean update
        self._last_check = partial(_warn_of_merge, weakref.ref(setup.state.tree.root))
        self._stalled = StalledState(
            setup.state, masters=setup.record.masters if setup.options.master_weights else None
        )
        setup.state.keep_too(setup.record.masters.nudged)

    def before_step(self) -> None:
        self._stalled.before_step(self._setup.record.nudged)

    def after_batch(self) -> None:
        """After one that has left gradients. The ranks' state is equal, so all of them find the same stall."""
        if self._watches and (stall := self._stalled.after_batch(self._setup.host.optimizers)):
            name, dtype, share, others, added_bytes = stall
            message = messages.stalled(name, dtype_name(dtype), share, others=others, added_bytes=added_bytes)
            self._report(message, module=name.partition("[")[0].rpartition(".")[0], cured=added_bytes is not None)

    def stop(self) -> None:
        self._stalled.stop()

    @contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        """The optimizer's step inside is a lean one, or one of the masters, or else as it is unguarded."""
        setup = self._setup
        masters = setup.record.masters
        with_masters = self._precision.needs_masters(optimizer)
        setup.journal.at_summary(self._last_check)
        with self.noting_memory(), ExitStack() as stack:
            self._prepare(optimizer, with_masters=with_masters)
            if with_masters:
                stack.enter_context(regions.without_autocast())  # a step may call the optimizer inside its autocast
                stack.enter_context(masters.updating(optimizer, setup.state.tree, keep_dtype=setup.parallel.wraps))
            elif self._precision.masters is not None and trains_half_weights(optimizer):
                if lean.knows(optimizer):
                    stack.enter_context(lean.stepping(optimizer, masters, setup.record.count_lean_update))
                else:
                    match_gradient_dtypes(parameters_of([optimizer]))  # accumulation may have summed them in fp32
            yield

    @contextmanager
    def noting_memory(self) -> Iterator[None]:
        """Have an out-of-memory error say what the guard adds."""
        try:
            yield
        except Exception as error:
            note = self._memory() if is_out_of_memory(error) else None
            if note is not None and note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise

    def _prepare(self, optimizer: Optimizer, *, with_masters: bool) -> None:
        """Once, and again after a pin has changed the dtype of a weight, or the optimizer has loaded a state."""
        setup = self._setup
        layout = (self._precision.pins.retyped, len(optimizer.param_groups), id(optimizer.state), with_masters)
        if self._layouts.get(id(optimizer)) == layout:
            return
        self._layouts[id(optimizer)] = layout
        is_left_in_half = self._precision.masters is not None and not (with_masters or lean.knows(optimizer))
        if trains_half_weights(optimizer) and is_left_in_half:
            setup.journal.say_once("left in bf16", messages.left_in_bf16(type(optimizer).__name__))
        elif trains_half_weights(optimizer):
            if with_masters and setup.record.masters.lean:
                self._unsuited = type(optimizer).__name__
            if memory := self._memory():
                setup.journal.say_once(f"memory of {self._unsuited}", memory)
        if self._precision.half_weight_dtypes:
            optimizer_state.widen(optimizer, with_masters=with_masters)
        mended = optimizer_state.mend_second_moments(optimizer)
        if setup.parallel.is_sharded:
            mended = round(setup.parallel.ranks.sum_scalars([float(mended)])[0])
        if mended:
            self._report(messages.mended_moments(type(optimizer).__name__, mended), module=None)

    def _memory(self) -> str | None:
        masters = self._precision.masters
        weights = (weight for weight in self._setup.state.tree.root.parameters() if weight.requires_grad)
        count = sum(local_shard(weight).numel() for weight in weights if weight.dtype in HALF_DTYPES)
        if masters is None or not count:
            return None
        if masters.lean and self._unsuited is None:
            return messages.memory_of_remainders(count)
        return messages.memory_of_masters(count, needed_by=self._unsuited)


def _warn_of_merge(reference: weakref.ref[nn.Module]) -> None:
    if (model := reference()) is not None and (share := lost_in_merge(model)) >= _MUCH_LOST:
        warn(messages.lost_merge(share))
