"""Loops as in DeepSpeed's and accelerate's tutorials. They run on each rank of a `pair`, on the same batches."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from torch import nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from amp_recipes import Guard, attach
from benchmarks.campaign.zero import deepspeed_on_these_ranks, state_on_this_rank, zero_config
from tests.hosts.accelerate_driver import fresh_state
from tests.hosts.driver import Driver

DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32}


def take_back(engine):
    """Leave the engine's model with whole weights of its own. A collective."""
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        whole = {
            id(weight): nn.Parameter(weight.detach().clone(), weight.requires_grad) for weight in engine.parameters()
        }
    engine.destroy()
    for module in engine.module.modules():
        module._parameters = {name: whole.get(id(weight)) for name, weight in module._parameters.items()}


class DeepSpeed(Driver):
    """DeepSpeed casts the weights in any half precision, so "16-mixed" is "16-true" here."""

    stage: int
    further: ClassVar = {}  # of DeepSpeed's config

    @property
    def incidents(self):
        """Both ranks have the same batches, and some faults are told for each."""
        return list(dict.fromkeys(super().incidents))

    def train(self, batches, *, resume_from=None, save_to=None):
        with self._running() as engine:
            if resume_from:
                engine.load_checkpoint(resume_from)

            def forward_backward(batch):
                loss = self.loss(engine, batch)
                engine.backward(loss)
                return loss

            torch.manual_seed(0)
            for batch in map(self._cast, batches):
                self.guard.run(forward_backward, batch) if self.guard else forward_backward(batch)
                engine.step()
            if save_to:
                engine.save_checkpoint(save_to)
        return self

    def evaluate(self, batches):
        def predict(batch):
            return engine(batch[0])

        with self._running() as engine, torch.no_grad():
            engine.eval()
            return [
                self.guard.evaluate(predict, each) if self.guard else predict(each) for each in map(self._cast, batches)
            ]

    @property
    def dtype(self):
        return DTYPES[self.precision.partition("-")[0]]

    @property
    def config(self):
        growth = {"loss_scale_window": self.growth_interval}
        sizes = {"gradient_accumulation_steps": self.accumulate, "gradient_clipping": self.clip or 0.0}
        return zero_config(self.stage, self.dtype, scale=self.scale, fp16=growth, **sizes) | self.further

    @contextmanager
    def _running(self):
        with deepspeed_on_these_ranks() as deepspeed, ExitStack() as stack:
            optimizer = self.make_optimizer(self.net.to(self.dtype).parameters())
            scheduler = self.scheduler and self.scheduler(optimizer)
            parts = {"optimizer": optimizer, "lr_scheduler": scheduler}
            engine, *_ = deepspeed.initialize(model=self.net, config=self.config, **parts)
            stack.callback(self._keep_results, engine)
            if self.options is not None:
                self.guard = Guard(engine, log_dir=self.log_dir, **self.options)
            with self.guard or nullcontext():
                yield engine

    def _keep_results(self, engine):
        state = state_on_this_rank(engine)
        self.optimizer = SimpleNamespace(state_dict=lambda: state)
        self.final_scale = engine.optimizer.loss_scale
        self.skipped_updates = engine.skipped_steps
        take_back(engine)
        dist.barrier()  # rank zero may still be writing the pins

    def _cast(self, batch):
        return [x.to(self.dtype) if x.is_floating_point() else x for x in batch]


@contextmanager
def accelerate_on_these_ranks():
    """accelerate offers DeepSpeed only on accelerators, so it is told by hand to take gloo."""
    backend = patch.object(PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_CPU))
    with deepspeed_on_these_ranks(), backend, fresh_state():
        try:
            yield
        finally:
            unset_hf_deepspeed_config()


class DeepSpeedAccelerate(DeepSpeed):
    def train(self, batches, *, resume_from=None, save_to=None):
        with self._running() as engine:
            accelerator = self._accelerator
            if resume_from:
                accelerator.load_state(resume_from)

            def forward_backward(batch):
                accelerator.backward(self.loss(engine, batch))

            torch.manual_seed(0)
            for batch in map(self._cast, batches):
                with accelerator.accumulate(engine):
                    self.guard.run(forward_backward, batch) if self.guard else forward_backward(batch)
            if save_to:
                accelerator.save_state(save_to)
        return self

    @contextmanager
    def _running(self):
        with accelerate_on_these_ranks(), ExitStack() as stack:
            accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=self.config, zero3_init_flag=False))
            self._accelerator = accelerator
            optimizer = self.make_optimizer(self.net.to(self.dtype).parameters())
            scheduler = self.scheduler and self.scheduler(optimizer)
            if self.options is not None:
                self.guard = attach(accelerator, self.net, log_dir=self.log_dir, **self.options)
            engine, *_ = accelerator.prepare(self.net, optimizer)
            engine.lr_scheduler = scheduler  # so that it waits for the updates that are applied
            stack.callback(self._keep_results, engine)
            with self.guard or nullcontext():
                yield engine


def at_stage(driver, stage, **further):
    return type(f"{driver.__name__}{stage}", (driver,), {"stage": stage, "further": further})
