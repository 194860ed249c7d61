"""The public callbacks. They work alone and together, in any order; `docs/reference.md` is their reference."""

from typing import Any, Literal

from amp_recipes.integrations.lightning.base import GuardCallback
from amp_recipes.numerics.module_tree import ModuleChoice


def _keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("self", "unknown", "__class__")}


class NonFiniteCheck(GuardCallback):
    """Finds the first non-finite value of a step and explains it; then retries, skips or stops.

    It never changes a module's precision: a batch that needs fp32 somewhere is skipped, and the message says where.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[NonFiniteCheck(stop_on_incident=True)])

    Args:
        patience: How many skipped batches in a row stop the run: by default 10, or those of 32 updates in an fp16
            run that has trained.
        stop_on_incident: Raise ``NumericsError`` at the first incident, explained but not cured.
        replay: If False, no batch ever runs twice: a failure is not located, and is skipped or stops the run.
        save_batches: How many failed batches to save beside ``incidents.jsonl``.
        audit_every: Check the first batch, and then one in this many, for results that are finite but wrong; 0 for
            never. By default the gaps widen from 8 batches to 4096, in half precision where nothing is compiled,
            and in float8.
        on_divergence: What to do once the loss has diverged: report it, stop, or go back to a copy of the
            weights and the optimizer that is kept for this.
        max_rollbacks: How often the run may go back before it stops.
        restore_point_dir: A local directory for that copy. By default it is in host memory, if it fits there.
    """

    def __init__(
        self,
        *,
        patience: int | None = None,
        stop_on_incident: bool = False,
        replay: bool = True,
        save_batches: int = 0,
        audit_every: int | None = None,
        on_divergence: Literal["warn", "stop", "roll_back"] = "warn",
        max_rollbacks: int = 3,
        restore_point_dir: str | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(_keywords(locals()), unknown, audits=True)


class Fp32Fallback(GuardCallback):
    """Finds and explains non-finite values, and runs the smallest part of the model that needs it in fp32.

    It is :class:`NonFiniteCheck` with that cure, which is called a pin. Pins go into the run's checkpoints,
    and stay on the model when it ends; ``remove_pins`` takes them off.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[Fp32Fallback(fp32_modules=["*.DenseReluDense.wo"], max_fp32_share=0.3)])

    Args:
        fp32_modules: Modules to run in fp32 from the start: paths and globs, or a mapping from path to scope.
        max_fp32_share: The largest share of the weights that may be pinned. A batch that needs more is skipped.
        patience: How many skipped batches in a row stop the run: by default 10, or those of 32 updates in an fp16
            run that has trained.
        stop_on_incident: Raise ``NumericsError`` at the first incident, explained but not cured.
        replay: If False, no batch ever runs twice: a failure is not located, and is skipped or stops the run.
        save_batches: How many failed batches to save beside ``incidents.jsonl``.
        audit_every: Check the first batch, and then one in this many, for results that are finite but wrong; 0 for
            never. By default the gaps widen from 8 batches to 4096, in half precision where nothing is compiled,
            and in float8.
        on_divergence: What to do once the loss has diverged: report it, stop, or go back to a copy of the
            weights and the optimizer that is kept for this.
        max_rollbacks: How often the run may go back before it stops.
        restore_point_dir: A local directory for that copy. By default it is in host memory, if it fits there.
    """

    def __init__(
        self,
        *,
        fp32_modules: ModuleChoice = (),
        max_fp32_share: float = 1.0,
        patience: int | None = None,
        stop_on_incident: bool = False,
        replay: bool = True,
        save_batches: int = 0,
        audit_every: int | None = None,
        on_divergence: Literal["warn", "stop", "roll_back"] = "warn",
        max_rollbacks: int = 3,
        restore_point_dir: str | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(_keywords(locals()), unknown, audits=True, may_pin=True)


class LossScaling(GuardCallback):
    """Manages the loss scale, and lowers it only for gradients that a lower scale cures.

    An overflow lowers the scale and runs the batch again, so no batch is lost. fp16 weights get a scale, which
    Lightning does not give them. An argument that is None keeps the value of the plugin's ``GradScaler``.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[LossScaling(init_scale=1024, min_scale=1)])

    Args:
        init_scale: The first loss scale. A checkpoint's scale wins over it.
        growth_factor: What the loss scale is multiplied by when it grows.
        backoff_factor: What the loss scale is multiplied by after an overflow.
        growth_interval: After how many updates without an overflow the loss scale grows.
        max_scale: The highest loss scale; by default 2**32.
        min_scale: The lowest loss scale; by default 2**-16.
    """

    def __init__(
        self,
        *,
        init_scale: float | None = None,
        growth_factor: float | None = None,
        backoff_factor: float | None = None,
        growth_interval: int | None = None,
        max_scale: float | None = None,
        min_scale: float | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(_keywords(locals()), unknown, scales_half_weights=True)


class MasterWeights(GuardCallback):
    """Keeps fp32 master weights for a model that is held in fp16 or bf16.

    Forward and backward run on the half-precision weights, under autocast, with a loss scale for fp16. Norm layers,
    clipping, the optimizer and its state are fp32, and a checkpoint holds the masters.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(precision="16-true", callbacks=[MasterWeights()])
    """

    def __init__(self, **unknown: Any) -> None:
        super().__init__({}, unknown, master_weights=True, scales_half_weights=True)


class AmpGuard(GuardCallback):
    """Finds, explains and cures non-finite values, in any precision.

    It is :class:`Fp32Fallback`, :class:`LossScaling` and :class:`MasterWeights` in one, and takes their arguments.

    Example:
        >>> from lightning import Trainer
        >>> guard = AmpGuard()
        >>> trainer = Trainer(callbacks=[guard])
        >>> guard.incidents, guard.fp32_modules
        ([], {})

    Args:
        patience: How many skipped batches in a row stop the run: by default 10, or those of 32 updates in an fp16
            run that has trained.
        stop_on_incident: Raise ``NumericsError`` at the first incident, explained but not cured.
        replay: If False, no batch ever runs twice, and a failure is neither located nor cured.
        save_batches: How many failed batches to save beside ``incidents.jsonl``.
        audit_every: The batches between two checks for results that are finite but wrong; 0 for none.
        on_divergence: Whether to report a loss that has diverged, to stop, or to roll back.
        max_rollbacks: How often the run may go back before it stops.
        restore_point_dir: A local directory for the copy that a rollback needs, in the place of host memory.
        fp32_modules: Modules to run in fp32 from the start: paths and globs, or a mapping from path to scope.
        max_fp32_share: The largest share of the weights that may be pinned.
        master_weights: ``"auto"`` updates bf16 weights in fp32 at 2 more bytes each, and gives fp16 weights fp32
            masters. True gives masters to both. If False, they are updated in their own dtype.
        init_scale: The first loss scale. A checkpoint's scale wins over it.
        growth_factor: What the loss scale is multiplied by when it grows.
        backoff_factor: What the loss scale is multiplied by after an overflow.
        growth_interval: After how many updates without an overflow the loss scale grows.
        max_scale: The highest loss scale; by default 2**32.
        min_scale: The lowest loss scale; by default 2**-16.
    """

    def __init__(
        self,
        *,
        patience: int | None = None,
        stop_on_incident: bool = False,
        replay: bool = True,
        save_batches: int = 0,
        audit_every: int | None = None,
        on_divergence: Literal["warn", "stop", "roll_back"] = "warn",
        max_rollbacks: int = 3,
        restore_point_dir: str | None = None,
        fp32_modules: ModuleChoice = (),
        max_fp32_share: float = 1.0,
        master_weights: bool | Literal["auto"] = "auto",
        init_scale: float | None = None,
        growth_factor: float | None = None,
        backoff_factor: float | None = None,
        growth_interval: int | None = None,
        max_scale: float | None = None,
        min_scale: float | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__(_keywords(locals()), unknown, audits=True, may_pin=True, scales_half_weights=True)
