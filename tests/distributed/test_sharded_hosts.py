"""transformers' Trainer, Fabric and Lightning's Trainer around a sharded model, on two gloo ranks.

They offer DeepSpeed, and accelerate FSDP2, only on accelerators, so they are told by hand to take that way here.
"""

import os
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from amp_recipes import AmpGuard, attach, guard_process
from amp_recipes.engine import session
from benchmarks.campaign.zero import DeepSpeedOnCpus, deepspeed_on_these_ranks, state_on_this_rank, zero_config
from tests.distributed.sharded import blocks, data_of, whole
from tests.hosts.accelerate_driver import fresh_state
from tests.hosts.deepspeed_driver import accelerate_on_these_ranks
from tests.hosts.hugging_face import LLAMA_PIN, assert_equal, llama, logged, make_trainer, story, texts
from tests.toys import Toy, loader, overflowing_mlp, regression, summary, trainer

SAVES = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}


# transformers' Trainer


FROM_TRAINER = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)


@contextmanager
def zero_trainer(model, folder, stage, *, further=None, **arguments):
    config = zero_config(stage, torch.float16, scale=256.0, **further or {}) | FROM_TRAINER
    with accelerate_on_these_ranks(), patch("tests.hosts.hugging_face.force_fp16"):
        yield make_trainer(model, texts(32), folder, deepspeed=config, use_cpu=False, **arguments)


def trainer_with_zero(rank, stage, folder):
    def run(name, *, overflows, guarded=True, resume_from=None):
        with zero_trainer(llama(overflows=overflows), folder / name, stage, **SAVES) as made:
            with attach(made) if guarded else nullcontext() as guard:
                made.train(resume_from_checkpoint=resume_from)
                loss = made.evaluate(texts(4))["eval_loss"]
            return guard, {"state": state_on_this_rank(made.deepspeed)["state"], "losses": [*logged(made), loss]}

    guard, healthy = run("guarded", overflows=False)
    assert_equal(healthy, run("unguarded", overflows=False, guarded=False)[1])
    assert guard.incidents == []
    guard, cured = run("cured", overflows=True)
    assert story(guard) == [("precision", "pinned")] and LLAMA_PIN in guard.fp32_modules
    resumed_guard, resumed = run("resumed", overflows=True, resume_from=str(folder / "cured" / "checkpoint-2"))
    assert_equal(resumed, cured)
    assert resumed_guard.incidents == guard.incidents


@pytest.mark.parametrize("stage", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_under_zero_a_trainer_is_unchanged_if_healthy_is_cured_and_resumes(pair, stage, tmp_path):
    pair.run(trainer_with_zero, stage, tmp_path)


def grpo_with_routine_overflows(rank, folder):
    from tests.integrations.test_trl import grpo, policy

    def save_and_wait(model, *args, **kwargs):
        save(model, *args, **kwargs)
        dist.barrier()  # rank zero writes the reference model, which both load

    def run(guarded):
        config = zero_config(3, torch.float16, scale=2.0**20) | FROM_TRAINER
        with accelerate_on_these_ranks(), patch("tests.hosts.hugging_face.force_fp16"):
            made = grpo(policy(lora=False), folder / str(guarded), deepspeed=config, use_cpu=False)
            with attach(made) if guarded else nullcontext():
                made.train()
            return logged(made), made.deepspeed.skipped_steps

    save = PreTrainedModel.save_pretrained
    with patch.object(PreTrainedModel, "save_pretrained", save_and_wait):
        losses, skipped = run(guarded=True)
        assert (losses, skipped) == run(guarded=False) and skipped > 0


@pytest.mark.slow
def test_under_zero_3_grpo_which_renumbers_the_modules_in_its_step_survives_a_replay(pair, tmp_path):
    pair.run(grpo_with_routine_overflows, tmp_path)


def only_evaluates(rank, folder):
    with zero_trainer(llama(overflows=True), folder, 3) as made, attach(made) as guard:
        assert 3 < made.evaluate(texts(4))["eval_loss"] < 4
    assert LLAMA_PIN in guard.fp32_modules


@pytest.mark.slow
def test_under_zero_3_a_trainer_that_only_evaluates_is_cured(pair, tmp_path):
    pair.run(only_evaluates, tmp_path)


def launched_with_offload(rank, folder):
    offload = {"zero": {"offload_optimizer": {"device": "cpu"}}, "zero_force_ds_cpu_optimizer": False}

    def train():
        with zero_trainer(llama(), folder, 2, further=offload, max_steps=2) as made:
            made.train()
        return logged(made)

    with patch.object(session, "_training", set()), guard_process(log_dir=folder):
        losses = train()
    assert losses == train()


def test_under_the_launcher_a_trainer_with_a_refused_config_runs_as_it_is(pair, tmp_path):
    pair.run(launched_with_offload, tmp_path)


def trainer_with_fsdp2(rank, folder, dtype):
    def run(name, *, nan=False, guarded=True, resume_from=None):
        with fresh_state(), patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"):
            fp16 = dtype == torch.float32
            made = make_trainer(llama(overflows=nan).to(dtype), texts(32), folder / name, fp16=fp16, **SAVES)
            plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
            if fp16:
                plugin.set_mixed_precision("fp16")
            made.accelerator.state.distributed_type = DistributedType.FSDP
            made.accelerator.state.fsdp_plugin = plugin
            made.is_fsdp_enabled = True
            with attach(made) if guarded else nullcontext() as guard:
                made.train(resume_from_checkpoint=resume_from)
                loss = made.evaluate(texts(4))["eval_loss"]
            assert hasattr(made.model.model.layers[0].mlp.up_proj.weight, "full_tensor")
            return guard, {"state": whole(made.model), "losses": [*logged(made), loss]}

    if dtype == torch.float32:  # bf16 shards get the lean update, which an unguarded run lacks
        guard, healthy = run("guarded")
        assert_equal(healthy, run("unguarded", guarded=False)[1])
        assert guard.incidents == []
    guard, cured = run("cured", nan=dtype == torch.float32)
    assert (LLAMA_PIN in guard.fp32_modules) == (dtype == torch.float32)
    assert_equal(
        run("resumed", nan=dtype == torch.float32, resume_from=str(folder / "cured" / "checkpoint-2"))[1], cured
    )


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_under_fsdp2_a_trainer_is_unchanged_if_healthy_is_cured_and_resumes(pair, tmp_path, dtype):
    pair.run(trainer_with_fsdp2, tmp_path, dtype)


# Fabric


def fabric_with_fsdp2(rank, folder, precision):
    def parallelize(net, mesh):
        for unit in (net[0], net[1], net):
            fully_shard(unit, mesh=mesh["data_parallel"])
        return net

    def run(batches, *, guarded=True, save_to=None, resume_from=None):
        strategy = ModelParallelStrategy(parallelize, data_parallel_size=2, tensor_parallel_size=1)
        fabric = L.Fabric(accelerator="cpu", devices=2, strategy=strategy, precision=precision)
        fabric.launch()
        net = blocks()
        with attach(fabric, net) if guarded else nullcontext() as guard:
            model = fabric.setup_module(net)
            optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), 1e-2))
            if resume_from:
                fabric.load(resume_from, {"model": model, "optimizer": optimizer})

            def forward_backward(x, y):
                fabric.backward((model(x).float() - y).square().mean())

            for batch in batches:
                guard.run(forward_backward, *batch) if guard else forward_backward(*batch)
                optimizer.step()
                optimizer.zero_grad()
            if save_to:
                fabric.save(save_to, {"model": model, "optimizer": optimizer})
        return guard, whole(net)

    if precision == "bf16-mixed":  # bf16 shards get the lean update, which an unguarded run lacks
        assert_equal(run(data_of(rank))[1], run(data_of(rank), guarded=False)[1])
    dirty = data_of(rank, 5, nan_in=[1] if rank else [])
    run(dirty[:3], save_to=folder / "saved")
    guard, resumed = run(dirty[3:], resume_from=folder / "saved")
    assert summary(guard) == [(1, "data", "0.0", "skipped")]
    assert_equal(resumed, run(dirty[:1] + dirty[2:])[1])


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_under_fsdp2_fabric_is_unchanged_if_healthy_skips_bad_data_and_resumes(pair, tmp_path, precision):
    pair.run(fabric_with_fsdp2, tmp_path, precision)


# Lightning's Trainer


class Validates(Toy):
    def validation_step(self, batch, batch_idx):
        self.log("validated", self.loss(batch), batch_size=1)


def lightning_with_zero(rank, stage, folder):
    def make(guard, **options):
        strategy = DeepSpeedOnCpus(config=zero_config(stage, torch.float16))
        options |= {"accumulate_grad_batches": 2, "use_distributed_sampler": False}
        return trainer(guard, precision="16-true", strategy=strategy, devices=2, **options)

    def fit(epochs, **resuming):
        module = Validates(overflowing_mlp(), regression(4, seed=rank, nan_in=[3] if rank else []))
        fitted = make(guard := AmpGuard(), max_epochs=epochs)
        fitted.fit(module, val_dataloaders=loader(regression(1)), **resuming)
        fitted.save_checkpoint(folder / f"after {epochs}")
        return summary(guard), state_on_this_rank(fitted.model)["state"]

    with deepspeed_on_these_ranks():
        incidents, unbroken = fit(2)
        assert [each[1:] for each in incidents] == [
            ("precision", "net.0", "pinned"),
            *2 * [("data", "net.0", "skipped")],
        ]
        fit(1)
        resumed_incidents, resumed = fit(2, ckpt_path=folder / "after 1")
        assert resumed_incidents == incidents
        assert_equal(resumed, unbroken)
        (result,) = make(AmpGuard()).validate(Validates(overflowing_mlp(), []), loader(regression(1)), verbose=False)
        assert result["validated"] < 10


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_lightnings_deepspeed_strategy_is_cured_resumes_and_validates(pair, stage, tmp_path):
    pair.run(lightning_with_zero, stage, tmp_path)
