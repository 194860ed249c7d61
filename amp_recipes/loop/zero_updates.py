"""The updates and checkpoints of a loop around a DeepSpeed engine, which makes both itself."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from amp_recipes.distributed.zero import Zero
from amp_recipes.engine.session import Session
from amp_recipes.incident import UsageError
from amp_recipes.loop.loop import Loop
from amp_recipes.loop.protected_call import ProtectedCall
from amp_recipes.loop.saved_state import SavedState
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.precision.pins.pin_file import write_beside_weights
from amp_recipes.run.host import PlainHost
from amp_recipes.run.state_format import KEY
from amp_recipes.torch_hooks import private_deepspeed
from amp_recipes.torch_hooks.patching import patch
from amp_recipes.torch_hooks.private_compile import never_compiled


class ZeroUpdates:
    """It replaces methods of the engine until the session stops."""

    def __init__(self, zero: Zero, *, session: Session, host: PlainHost, loop: Loop) -> None:
        self._zero = zero
        self._engine = zero.engine
        self._session = session
        self._host = host
        self._loop = loop
        self._batches = 0  # the loop's count at the last update
        if (optimizer := private_deepspeed.inner_optimizer(zero.engine)) is not None:
            host.optimizers = [optimizer]
            host.loss_factor = zero.engine.gradient_accumulation_steps()
            private_deepspeed.watch_scaling(zero.hooks, zero.engine, self._scale)
            patch(zero.hooks, zero.engine, "step", self._step)

    @never_compiled
    def _scale(self, original: Callable[[Any], Any], loss: Any) -> Any:
        step = self._session.current
        if step is None or not isinstance(step.work, ProtectedCall):
            return original(loss)
        with step.unobserved():  # an fp16 loss may overflow here, which does its gradients no harm
            return step.work.scaled.scale(step, loss, original)

    def _step(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        loop = self._loop
        if self._session.current is not None:
            raise UsageError(
                "engine.step() was called inside a protected function, which may run several times for a batch. Keep "
                "the forward pass and engine.backward(loss) in it, and move engine.step() after it."
            )
        if not self._engine.is_gradient_accumulation_boundary():
            return original(*args, **kwargs)
        if loop.batches == self._batches:
            loop.warn_of_no_protection()
        self._batches = loop.batches
        with self._session.updates.by_engine(self._zero):
            original(*args, **kwargs)
        loop.updated = self._engine.was_step_applied()
        self._host.step += 1


def keep_in_checkpoints(stack: ExitStack, engine: Any, *, session: Session, state: SavedState) -> None:
    """Until ``stack`` closes, the engine's checkpoints hold the guard's state, and have the pins beside them."""

    def save(
        original: Callable[..., Any], save_dir: Any, tag: Any = None, client_state: Any = None, *a: Any, **k: Any
    ) -> Any:
        saved = original(save_dir, tag, {**(client_state or {}), KEY: state.save()}, *a, **k)
        if session.parallel.ranks.rank == 0:
            write_beside_weights(save_dir, pins_of(engine.module))
        return saved

    def load(original: Callable[..., tuple[Any, Any]], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        path, client_state = original(*args, **kwargs)
        if KEY in (client_state or {}):
            state.load(client_state.pop(KEY))
        return path, client_state

    patch(stack, engine, "save_checkpoint", save)
    patch(stack, engine, "load_checkpoint", load)
