"""Run one job through a real Trainer, on one rank, and record where it ended."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn.parallel import DistributedDataParallel

from amp_recipes import AmpGuard, CpuFp16, Incident, NumericsError
from amp_recipes.torch_hooks.private_deepspeed import is_zeros, values_here
from amp_recipes.torch_hooks.private_fsdp import local_shard
from amp_recipes.torch_hooks.private_tensors import widen_metric_states
from benchmarks.campaign.injection import SimulatedFault
from benchmarks.campaign.models import Task, make_batches
from benchmarks.campaign.plan import Job, Setup
from benchmarks.campaign.reference import ReferenceTask
from benchmarks.campaign.sharding import Sharding, gradients_of
from benchmarks.campaign.zero import DeepSpeedOnCpus, deepspeed_on_these_ranks, state_on_this_rank, zero_config

State = dict[str, np.ndarray]


@dataclass
class Result:
    """What one rank saw.

    Attributes:
        state: That at the end of the run, or for a fault of the optimizer that in the last checkpoint.
        scales: With a guard, the loss scale after each batch.
        scales_used: The one at which this rank ran each batch, which is lower if it cured that batch alone.
        shared: By batch, whether this rank took it with the others.
        shows_in: Without a guard, by batch: the pass after which a loss, a statistic or a gradient was not finite.
    """

    state: State = field(default_factory=dict)
    incidents: list[Incident] = field(default_factory=list)
    pins: dict[str, str] = field(default_factory=dict)
    struck: set[int] = field(default_factory=set)
    stopped: bool = False
    scales: list[float] = field(default_factory=list)
    scales_used: dict[int, float] = field(default_factory=dict)
    shared: dict[int, bool] = field(default_factory=dict)
    shows_in: dict[int, str] = field(default_factory=dict)


class _EndOfReference(Exception):
    pass


def _as_state(weights: dict[str, Any], optimizer: dict[str, Any], **others: Any) -> State:
    moments = {f"optimizer.{i}.{key}": value for i, held in optimizer["state"].items() for key, value in held.items()}
    values = {**weights, **moments, **others}
    return {name: local_shard(torch.as_tensor(value)).detach().double().numpy() for name, value in values.items()}


class _Checkpoints(CheckpointIO):
    def __init__(self, result: Result) -> None:
        super().__init__()
        self._result = result

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self._result.state = _as_state(checkpoint["state_dict"], checkpoint["optimizer_states"][0])

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        raise FileNotFoundError(path)

    def remove_checkpoint(self, path: Any) -> None:
        raise FileNotFoundError(path)


class _Zero(DeepSpeedOnCpus):
    """It hands its checkpoints to the ``CheckpointIO``, as other strategies do."""

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {name: values_here(value) for name, value in self.lightning_module.state_dict(keep_vars=True).items()}

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return state_on_this_rank(self.model)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, filepath)


class _Recorder(Callback):
    def __init__(self, job: Job, result: Result, guard: AmpGuard | None) -> None:
        self._job, self._result, self._guard = job, result, guard
        self._in_checkpoints = job.fault is not None and job.fault.cause == "optimizer"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        torch.manual_seed(self._job.setup.seed + trainer.global_rank)
        if self._job.setup.zero:  # as the guard does; the other references have their metric in fp32 anyway
            widen_metric_states(pl_module.get_submodule("error"))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        job, fault = self._job, self._job.fault
        if fault is None:
            return
        if self._in_checkpoints and batch_idx == fault.batches[0]:
            trainer.save_checkpoint("before the fault")
        if batch_idx == job.end_before:
            wrapper = trainer.strategy.model
            if isinstance(wrapper, DistributedDataParallel) and wrapper.will_sync_module_buffers():
                for buffer in wrapper.buffers():  # DDP does so as this batch begins, with or without a guard
                    torch.distributed.broadcast(buffer, 0)
            raise _EndOfReference
        if may_be_skipped(job) and batch_idx - 1 in fault.batches:
            # Whether a skipped batch uses up random numbers is not part of the contract.
            torch.manual_seed(job.setup.seed + trainer.global_rank + batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._guard is not None:
            step = self._guard._attachment.session.current  # type: ignore[union-attr]
            self._result.scales_used[step.position.batch_index] = step.scale
            self._result.shared[step.position.batch_index] = not step.is_alone

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._guard is not None and self._guard.status.loss_scale is not None:
            self._result.scales.append(self._guard.status.loss_scale)
        fault = self._job.fault
        if self._in_checkpoints and fault is not None and batch_idx == fault.batches[0] and fault.spot % 2:
            trainer.save_checkpoint("right after the fault")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._in_checkpoints:
            trainer.save_checkpoint("at the end")
        else:
            self._record(trainer, pl_module, logged_loss=trainer.callback_metrics.get("loss", -1.0))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._in_checkpoints and isinstance(exception, NumericsError | _EndOfReference):
            self._record(trainer, pl_module)

    def _record(self, trainer: Trainer, task: Any, **others: Any) -> None:
        metric = {f"metric.{name}": value for name, value in task.error.metric_state.items()}
        weights, optimizer = trainer.strategy.lightning_module_state_dict(), trainer.optimizers[0]
        optimizer = state_on_this_rank(trainer.model) if self._job.setup.zero else optimizer.state_dict()
        self._result.state = _as_state(weights, optimizer, samples_seen=task.samples_seen, **metric, **others)


class _Onlooker(Callback):
    def __init__(self, result: Result) -> None:
        self._result, self._batch = result, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for weight in filter(is_zeros, pl_module.parameters()):  # ZeRO takes each gradient as soon as it is made
            weight.register_hook(lambda gradient: self._look("backward", [gradient]))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._batch = batch_idx

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        self._look("forward", [loss, *(buffer for name, buffer in pl_module.named_buffers() if "running" in name)])

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._look("backward", gradients_of(pl_module))

    def _look(self, phase: str, tensors: list[torch.Tensor]) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            self._result.shows_in.setdefault(self._batch, phase)


def may_be_skipped(job: Job) -> bool:
    """Whether no precision cures the job's fault."""
    fault = job.fault
    return fault is not None and (
        fault.cause in ("data", "math") or (fault.cause, fault.dtype) == ("kernel", torch.float32)
    )


def make_trainer(
    setup: Setup, *, callbacks: list[Callback], plugins: tuple[Any, ...] = (), reference: bool = False
) -> Trainer:
    """For a ``reference``, mixed precision stands in for half-precision weights with masters."""
    precision: Any = {"16-policy": "16-mixed", "bf16-policy": "32-true"}.get(setup.precision, setup.precision)
    if setup.half_weights and reference and not setup.zero:
        precision = precision.replace("true", "mixed")
    if precision == "16-mixed":
        scaler = torch.amp.GradScaler("cpu", init_scale=setup.loss_scale)
        plugin = MixedPrecision("16-mixed", "cpu", scaler) if setup.half_weights else CpuFp16(scaler=scaler)
        precision, plugins = None, (*plugins, plugin)
    strategy: Any = Sharding(setup.ranks, 1) if setup.layout else "ddp" if setup.ranks > 1 else "auto"
    if setup.zero:
        strategy = _Zero(config=zero_config(setup.zero, setup.dtype, scale=setup.loss_scale))
    return Trainer(
        accelerator="cpu",
        devices=setup.ranks,
        strategy=strategy,
        precision=precision,
        plugins=[*plugins, LightningEnvironment()],
        callbacks=callbacks,
        accumulate_grad_batches=setup.accumulation,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def surroundings(setup: Setup) -> AbstractContextManager[Any]:
    return deepspeed_on_these_ranks() if setup.zero else nullcontext()


def train(job: Job, rank: int) -> Result:
    setup, result = job.setup, Result()
    task = Task(setup) if job.guarded or setup.zero else ReferenceTask(job)
    faults = [SimulatedFault(job.fault, task)] if job.fault is not None and job.strikes else []
    scale = setup.loss_scale if setup.precision == "16-true" and not setup.zero else None
    # The reference has the arithmetic of masters, and no unguarded run has that of the lean update.
    guards = [AmpGuard(init_scale=scale, master_weights=True)] if job.guarded else []
    callbacks = [*faults, _Recorder(job, result, guards[0] if guards else None), *guards]
    if faults and not guards:
        callbacks.append(_Onlooker(result))
    trainer = make_trainer(setup, callbacks=callbacks, plugins=(_Checkpoints(result),), reference=not job.guarded)
    try:
        with surroundings(setup):
            trainer.fit(task, make_batches(setup, rank))
    except (NumericsError, _EndOfReference):
        result.stopped = True
    for guard in guards:
        result.incidents, result.pins = list(guard.incidents), dict(guard.fp32_modules)
    for fault in faults:
        result.struck = fault.struck
    return result
