"""FSDP2 with the models and settings that people bring, and the memory that a rank needs."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from amp_recipes import keep_in_fp32
from benchmarks import sharded_memory
from tests.distributed.sharded import blocks, data_of, shard, train, whole
from tests.distributed.test_fsdp import assert_same, slow
from tests.toys import summary


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


class LanguageModel(nn.Module):
    """Its head is tied to its embedding, and both stay with the root."""

    def __init__(self, loud):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 15, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, use_cache=False, **sizes))
        self.llama.gradient_checkpointing_enable({"use_reentrant": False})
        if loud:
            mlp = self.llama.model.layers[1].mlp
            mlp.gate_proj.weight.data.mul_(3e3), mlp.up_proj.weight.data.mul_(3e3), mlp.down_proj.weight.data.div_(100)

    def forward(self, x):
        tokens = (x.nan_to_num().abs() * 4).long() % 11
        return self.llama(tokens).logits[:, -1, :2] + x[:, :2]


def checkpointed(mode, loud):
    return shard(Checkpointed(*blocks(loud=loud)), mode)


def kept_gathered(mode, loud):
    return shard(blocks(loud=loud), mode, reshard_after_forward=False)


def language_model(mode, loud):
    return shard(LanguageModel(loud), mode, lambda net: net.llama.model.layers)


def batch_norm(mode, loud):
    net = blocks(nn.BatchNorm1d(16), loud=loud)
    fully_shard(net[0][1], mesh=init_device_mesh("cpu", (2,)))  # its weights must have the dtype of its statistics
    return shard(net, mode)


def healthy_then_faulty(rank, make, mode):
    guard = train(guarded := make(mode, False), mode, data_of(rank), options={})
    train(unguarded := make(mode, False), mode, data_of(rank))
    assert_same(guarded, unguarded)
    assert not guard.incidents
    data = data_of(rank, nan_in=[2] * rank)
    guard = train(cured := make(mode, True), mode, data, options={})
    by_hand = keep_in_fp32(make(mode, True), guard.fp32_modules)
    train(by_hand, mode, data[:2] + data[3:], options={"audit_every": 0})
    assert_same(cured, by_hand)
    return list(dict.fromkeys((step, cause, action) for step, cause, _, action in summary(guard)))


@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (checkpointed, "fp16 policy"),
        slow(checkpointed, "fp16 autocast"),
        slow(kept_gathered, "fp16 policy"),
        slow(batch_norm, "fp16 policy"),
        slow(language_model, "fp16 policy"),
        slow(language_model, "fp16 autocast"),
    ],
)
def test_it_is_left_alone_when_healthy_and_cured_when_not(pair, make, mode):
    assert pair.run(healthy_then_faulty, make, mode) == [[(0, "precision", "pinned"), (2, "data", "skipped")]] * 2


def widened(rank):
    """The weights are exact in fp16, so that gathering them rounds nothing."""

    def gradients(net, x):
        net(x).sum().backward()
        return [weight.grad for weight in net.parameters()]

    sharded, plain = (blocks().half().float() for _ in range(2))
    found = gradients(keep_in_fp32(shard(sharded, "fp16 policy"), [""]), x := data_of(0)[0][0])
    torch.testing.assert_close([g.full_tensor() for g in found], gradients(plain, x), rtol=1e-3, atol=1e-6)


def test_a_pin_under_a_policy_gives_the_gradients_of_fp32(pair):
    pair.run(widened)


def replicas_apart(rank, all_reduce):
    class Loop(nn.Sequential):
        def set_requires_gradient_sync(self, on):
            self[0].set_requires_all_reduce(on)

    mode, mesh = "bf16 autocast", init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    net = Loop(shard(blocks(), mode, mesh=mesh))
    train(net, mode, data_of(rank, 6, nan_in=[2] * rank), options={}, accumulate=3, sync=all_reduce)
    return whole(net)


def test_a_bad_last_micro_batch_leaves_what_the_replicas_have_not_shared_yet(pair):
    torch.testing.assert_close(*(pair.run(replicas_apart, all_reduce)[0] for all_reduce in (False, True)))


def peak(rank, fault):
    return sharded_memory.measure(sharded_memory.Run(fault=fault), True, 12, rank)


@pytest.mark.slow
def test_a_replay_in_fp32_never_holds_the_whole_model(pair):
    (healthy, _), (replayed, _) = pair.run(peak, None), pair.run(peak, "math")
    assert replayed.gathered == healthy.gathered < 0.2
    assert replayed.device - healthy.device < 12 * sharded_memory.WIDTH**2  # a quarter of the weights' bytes
