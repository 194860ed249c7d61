"""`attach`: a guard for accelerate, Fabric or transformers. None of them is imported unless it is in use."""

from typing import Any

from torch import nn

from amp_recipes.integrations.accelerate import AccelerateGuard
from amp_recipes.integrations.fabric import FabricGuard
from amp_recipes.integrations.hosted import class_names
from amp_recipes.integrations.transformers import TrainerGuard
from amp_recipes.loop.guard import Guard


def attach(host: Any, model: nn.Module | None = None, **options: Any) -> Guard:
    """Guard a framework's loop. The guard follows its precision and ranks, and goes into its logs and checkpoints.

    ``attach(trainer)`` is all that a ``transformers.Trainer`` needs. With an ``Accelerator`` or a ``Fabric``, call
    ``attach(host, model)`` before ``prepare`` or ``setup``, and put the forward pass and the host's ``backward`` into
    a function with ``@guard.protect``.

    Args:
        options: Those of :class:`Guard`, except ``dtype``.
    """
    kinds = class_names(host)
    if "dtype" in options:
        raise TypeError("attach has no option 'dtype': it follows the host's precision, so set that.")
    if "transformers.Trainer" in kinds:
        if model is not None:
            raise TypeError("A transformers.Trainer has its model already: write attach(trainer).")
        return TrainerGuard(host, options)
    if kinds & {"accelerate.Accelerator", "lightning.Fabric", "lightning_fabric.Fabric"}:
        if model is None:
            raise TypeError(f"attach needs the model too: attach({type(host).__name__.lower()}, model).")
        return (AccelerateGuard if "accelerate.Accelerator" in kinds else FabricGuard)(host, model, options)
    if kinds & {"lightning.Trainer", "pytorch_lightning.Trainer"}:
        raise TypeError("Lightning's Trainer takes a callback instead of attach: Trainer(callbacks=[AmpGuard()]).")
    raise TypeError(
        f"attach takes an Accelerator, a Fabric or a transformers.Trainer first; got a {type(host).__name__}. "
        "For a loop without any of them, use Guard(model)."
    )
