"""Put one simulated fault into a run. Its state lies here, outside the model, so a rollback does not reach it."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from amp_recipes.numerics.sharding import units_of
from amp_recipes.torch_hooks.private_deepspeed import is_partitioned, is_zeros, values_here
from benchmarks.campaign.device import SimulatedBadOp, corrupt, visiting_results
from benchmarks.campaign.hazards import add_hazard
from benchmarks.campaign.models import SAMPLES, Batch
from benchmarks.campaign.plan import Fault


class SimulatedFault(Callback):
    """``struck`` holds the batches in which the fault was really put in on this rank."""

    def __init__(self, fault: Fault, model: LightningModule) -> None:
        self.struck: set[int] = set()
        self._fault, self._model = fault, model
        self._due: int | None = None
        self._installed = ExitStack()
        if fault.cause in ("precision", "math"):
            add_hazard(model.get_submodule(fault.module), fault.form, self._strike)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Batch, batch_idx: int) -> None:
        fault = self._fault
        # DDP overwrites the other ranks' buffers with rank zero's, so a bad buffer is on all of them.
        everywhere = (
            fault.cause == "state" and fault.form in dict(pl_module.named_buffers()) and not units_of(pl_module)
        )
        if batch_idx not in fault.batches or not (everywhere or trainer.global_rank == fault.rank):
            return
        self._due = batch_idx
        if fault.cause in ("kernel", "transient"):
            bad_op = SimulatedBadOp(fault)
            self._installed.callback(lambda: bad_op.struck and self._strike())
            self._installed.enter_context(visiting_results(pl_module, [fault.form], bad_op))
        elif fault.cause == "optimizer":
            optimizer = getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0])  # ZeRO's wraps the real one
            self._installed.enter_context(optimizer.register_step_post_hook(self._corrupt_update))
        elif fault.cause == "state":
            state = pl_module.state_dict(keep_vars=True)[fault.form]
            corrupt(values_here(state), fault)
            if is_partitioned(state) and values_here(state) is state:  # or the next gather would mend it
                corrupt(state.ds_tensor, fault)
            self._strike()
        elif fault.cause == "data":
            unknown_sample = fault.spot % SAMPLES | 1
            corrupt(batch[fault.form][unknown_sample if fault.phase == "backward" else slice(None)], fault)
            self._strike()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._installed.close()
        self._due = None

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self.on_train_batch_end()

    def _strike(self) -> bool:
        if self._due is not None:
            self.struck.add(self._due)
        return self._due is not None

    def _corrupt_update(self, optimizer: Optimizer, *args: Any) -> None:
        if not optimizer.param_groups[0]["lr"]:
            return  # a sharded checkpoint makes the optimizer's state by a step of size 0
        name, _, key = self._fault.form.partition(":")
        weight = self._model.get_parameter(name)
        if is_zeros(weight):  # this rank's part of all masters stands for it
            (weight,) = optimizer.param_groups[0]["params"]
        corrupt(optimizer.state[weight][key] if key else weight, self._fault)
        self._strike()
