"""`DeepSpeedStrategy`, whose engine scales the loss, accumulates and updates by itself."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from amp_recipes.distributed.zero import Zero
from amp_recipes.engine.session import Session
from amp_recipes.torch_hooks import private_deepspeed
from amp_recipes.torch_hooks.patching import patch


def zero_engine_of(trainer: Trainer) -> Any:
    """Return the strategy's engine, or None. Outside ``fit``, ZeRO 1 and 2 get one that only casts the model."""
    model: Any = trainer.strategy.model
    if private_deepspeed.is_engine(model) and (trainer.state.fn == "fit" or model.zero_optimization()):
        return model
    return None


def follow_engine(session: Session, zero: Zero) -> None:
    """Replace the engine's scaling and its ``step``, until the session stops."""

    def scale(original: Callable[[Tensor], Tensor], loss: Tensor) -> Tensor:
        if (step := session.current) is None:
            return original(loss)
        with step.unobserved():  # an fp16 loss may overflow here, which does its gradients no harm
            return original(loss) if step.trial is None else loss  # a trial has applied its own scale

    def update(original: Callable[..., None], **kwargs: Any) -> None:
        if not zero.engine.is_gradient_accumulation_boundary():
            return original(**kwargs)
        with session.updates.by_engine(zero):
            original(**kwargs)

    private_deepspeed.watch_scaling(zero.hooks, zero.engine, scale)
    patch(zero.hooks, zero.engine, "step", update)
