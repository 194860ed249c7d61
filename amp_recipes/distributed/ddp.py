"""Keep DDP out of replays, and in working order after them.

Only a step's first attempt goes through DDP. Replays call the module itself, and the attempt that counts averages its
gradients by hand, so the reducer never sees a backward pass that it did not expect.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import override

from amp_recipes.distributed.hook_state import HookState
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import CollectiveReached, NoCollectives
from amp_recipes.distributed.roll_call import roll_call
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.precision.pins.pins import Pins
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.torch_hooks import private_ddp
from amp_recipes.torch_hooks.patching import patch
from amp_recipes.torch_hooks.private_compile import never_compiled


def _refuse_to_share_buffers(wrapper: DistributedDataParallel, _: Any) -> None:
    if wrapper.will_sync_module_buffers():
        raise CollectiveReached


_calls: WeakKeyDictionary[DistributedDataParallel, list[bool]] = WeakKeyDictionary()  # whether each will average


@never_compiled
def _note_call(wrapper: DistributedDataParallel, _: Any) -> None:
    if torch.is_grad_enabled() and wrapper in _calls:
        _calls[wrapper].append(wrapper.require_backward_grad_sync)
    if dist.is_initialized():
        roll_call().note_joinable({"buckets": torch.is_grad_enabled(), "buffers": wrapper.will_sync_module_buffers()})


class Ddp(Parallel):
    """The wrapper is changed in place, since the user holds it. A host that owns it can override how.

    Args:
        retyped: What ``pins.retyped`` was when the wrapper was made.
    """

    wraps = True

    def __init__(self, wrapper: DistributedDataParallel, device: torch.device, pins: Pins, *, retyped: int = 0) -> None:
        super().__init__(device, together=True)
        self.wrapper = wrapper
        self._pins = pins
        self._retyped = retyped
        self._shared_pins = pins.mapping
        self._retired = False
        self._bypassed = False
        self._has_averaged = False
        self._watch = wrapper.register_forward_pre_hook(_note_call)
        self._hook_states: list[HookState] = []

    @property
    @override
    def compresses(self) -> bool:
        return bool(private_ddp.communication_hooks(self.wrapper))

    @property
    @override
    def shares_buffers(self) -> bool:
        return self.wrapper.will_sync_module_buffers()

    @property
    @override
    def needs_rebuild(self) -> bool:
        return self._retired or self._retyped != self._pins.retyped

    @property
    @override
    def averages(self) -> bool | None:
        calls = _calls.get(self.wrapper)
        return any(calls) if calls else None

    @property
    @override
    def talks_before_forward(self) -> bool:
        agrees_on_buckets = self._has_averaged and private_ddp.will_rebuild_buckets(self.wrapper)
        return agrees_on_buckets or self.wrapper.static_graph or self.shares_buffers

    @property
    @override
    def is_retired(self) -> bool:
        return self._retired

    @override
    def retire(self) -> None:
        if not self._retired:
            private_ddp.detach_reducer(self.wrapper)
            self._retired = True

    @override
    def hold_back_unshared_pins(self) -> bool:
        if has_retyped := self._retyped != self._pins.retyped:
            self._pins.apply(self._shared_pins)
        return has_retyped

    @override
    def share_buffers(self, saved: SavedObjects) -> None:
        copies = [saved.value_of(buffer) for buffer in self.wrapper.modules_buffers]
        held = self.ranks.gather([copy is not None for copy in copies])  # the ranks may have seen other writes
        self.ranks.broadcast(copy for copy, *by_rank in zip(copies, *held, strict=True) if all(by_rank))

    @override
    def begin_run(self, *, trains: bool) -> None:
        super().begin_run(trains=trains)
        _calls[self.wrapper] = []
        if trains and not self._bypassed:
            for state in self._hook_states:
                state.keep()
            self._find_hooks()

    @override
    def end_run(self) -> None:
        super().end_run()
        self._has_averaged |= any(_calls.pop(self.wrapper, ()))

    @override
    @contextmanager
    def refusing_collectives(self) -> Iterator[None]:
        with NoCollectives(), self.wrapper.register_forward_pre_hook(_refuse_to_share_buffers):
            yield

    @override
    def rebuild(self, weights: Sequence[Tensor]) -> None:
        with torch.inference_mode(False):
            # The new reducer would not know which weights the micro-batches so far have used.
            self.ranks.average_gradients(weights)
            # A new wrapper shares rank zero's buffers at once, where the old one would wait for the next update.
            shares_next = any(self.ranks.gather(self.wrapper.require_forward_param_sync))
            own_buffers = SavedObjects()
            own_buffers.keep(self.wrapper.modules_buffers if self.wrapper.broadcast_buffers else ())
            own_buffers.seal()
            self._replace_reducer()
            own_buffers.restore()
        self.wrapper.require_forward_param_sync = shares_next

    @override
    def drop_unshared_pins(self) -> None:
        alone = {path: scope for path, scope in self._pins.mapping.items() if self._shared_pins.get(path) != scope}
        if alone and self.ranks.size > 1 and self._retyped != self._pins.retyped:
            self._pins.apply(self._shared_pins)
            warnings.warn(
                f"The pins of {list(alone)} come off: this rank found them alone, and DDP needs the same dtypes on "
                "every rank. Once you are done with DDP, call keep_in_fp32(model, guard.fp32_modules).",
                stacklevel=2,
            )

    @override
    def release(self) -> None:
        # Another rank may have retyped half weights alone, and new reducers talk to each other.
        half = any(weight.dtype in HALF_DTYPES for weight in self.wrapper.parameters())
        if (half or self.needs_rebuild) and dist.is_initialized():
            self._replace_reducer()
        self._watch.remove()

    @override
    @contextmanager
    def _without_wrapper(self, *, backward: bool, abandoned: bool, alone: bool) -> Iterator[None]:
        wrapper = self.wrapper
        if backward and (abandoned or wrapper.static_graph or wrapper.find_unused_parameters):
            self.retire()
        elif abandoned:
            wrapper.require_forward_param_sync = False  # as on the ranks whose evaluation step came to its end
        if backward and not alone:
            for state in self._hook_states:
                state.restore()
        self._has_averaged |= bool(self.averages) and not self._bypassed
        was_bypassed = self._bypassed
        self._bypassed = True
        try:
            with self._bypass():
                yield
        finally:
            self._bypassed = was_bypassed
            _calls.pop(wrapper, None)  # the reducer has not seen them

    @override
    def _join(self, name: Any) -> None:
        if not self._bypassed:
            private_ddp.communicate_as_before_forward(self.wrapper, **name)

    def _bypass(self) -> AbstractContextManager[Any]:
        """While it lasts, calls of the model do not go through the wrapper's reducer."""
        wrapper = self.wrapper

        def forward(_: Any, *args: Any, **kwargs: Any) -> Any:
            if wrapper.device_ids:
                (args,), (kwargs,) = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
            return wrapper.module(*args, **kwargs)

        stack = ExitStack()
        patch(stack, wrapper, "forward", forward)
        return stack

    def _renewed(self) -> DistributedDataParallel:
        """Return the wrapper, or its successor, with a new reducer."""
        return private_ddp.renew_reducer(self.wrapper)

    def _find_hooks(self) -> None:
        """Pick up new communication hooks. One may be registered at any time, and none is ever taken away."""
        for hook, state in private_ddp.communication_hooks(self.wrapper)[len(self._hook_states) :]:
            self._hook_states.append(HookState(hook, state, self.wrapper))

    def _replace_reducer(self) -> None:
        self.retire()
        self._watch.remove()
        self._find_hooks()
        for hook_state in self._hook_states:
            hook_state.restart()
        with torch.inference_mode(False), torch.enable_grad():
            hooks = private_ddp.communication_hooks(self.wrapper)
            self.wrapper = self._renewed()
            if not private_ddp.communication_hooks(self.wrapper):
                for hook, state in hooks:
                    self.wrapper.register_comm_hook(state, hook)
        self._watch = self.wrapper.register_forward_pre_hook(_note_call)
        self._retired = False
        self._has_averaged = False
        _calls.pop(self.wrapper, None)
        self._retyped = self._pins.retyped
        self._shared_pins = self._pins.mapping
