"""Find the places at which a fault can be put, by watching one step of unguarded Lightning."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from amp_recipes.torch_hooks.private_deepspeed import values_here
from amp_recipes.torch_hooks.private_fsdp import local_shard
from benchmarks.campaign.device import OPS, visiting_results
from benchmarks.campaign.models import Task, make_batches
from benchmarks.campaign.plan import Job, Phase, Setup
from benchmarks.campaign.reference import ReferenceTask
from benchmarks.campaign.training import make_trainer, surroundings


class OpCall(NamedTuple):
    """The ``number``-th call of an op in a module. ``kept`` says whether autograd keeps its result unchanged."""

    module: str
    phase: Phase
    op: str
    dtype: torch.dtype
    number: int
    kept: bool


@dataclass
class Places:
    """The ops that run, the dtype in which each module's code ends, and the tensors that the loss depends on."""

    calls: list[OpCall] = field(default_factory=list)
    outputs: dict[str, torch.dtype] = field(default_factory=dict)
    weights: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)


class _Surveyor(Callback):
    def __init__(self) -> None:
        self.places = Places()
        self._results: list[tuple[str, Phase, str, Tensor, Tensor]] = []
        self._saved: list[Tensor] = []
        self._installed = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._installed.enter_context(visiting_results(pl_module, OPS, self._see_result))
        self._installed.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor))
        for path, module in pl_module.named_modules():
            self._installed.enter_context(module.register_forward_hook(partial(self._see_output, path)))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any) -> None:
        self._installed.close()
        saved = {tensor.untyped_storage().data_ptr() for tensor in self._saved}
        counts: Counter[tuple[str, Phase, str, torch.dtype]] = Counter()
        for module, phase, op, result, copy in self._results:
            key = (module, phase, op, result.dtype)
            kept = result.untyped_storage().data_ptr() in saved and torch.equal(result, copy)
            self.places.calls.append(OpCall(*key, counts[key], kept))
            counts[key] += 1
        self.places.weights = [name for name, w in pl_module.named_parameters() if local_shard(values_here(w)).numel()]
        # Running statistics do not reach the result of a training step.
        self.places.buffers = [n for n, b in pl_module.named_buffers() if b.is_floating_point() and "running" not in n]

    def _see_result(self, module: str, phase: Phase, op: str, results: list[Tensor]) -> None:
        self._results.append((module, phase, op, results[0].data, results[0].data.clone()))

    def _save(self, tensor: Tensor) -> Tensor:
        self._saved.append(tensor.detach())
        return self._saved[-1]

    def _see_output(self, path: str, module: Any, args: Any, output: Any) -> None:
        self.places.outputs[path] = (output[0] if isinstance(output, tuple) else output).dtype


def survey(setup: Setup, rank: int) -> Places:
    task, surveyor = Task(setup) if setup.zero else ReferenceTask(Job(setup)), _Surveyor()
    with surroundings(setup):
        make_trainer(setup, callbacks=[surveyor], reference=True).fit(task, make_batches(setup, rank))
    for path, module in task.named_modules():
        if (
            setup.half_weights and not setup.zero and isinstance(module, torch.nn.LayerNorm)
        ):  # all its code runs in fp32
            surveyor.places.outputs[path] = torch.float32
    return surveyor.places
