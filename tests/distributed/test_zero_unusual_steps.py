"""What works under DeepSpeed without the guard works with it: wild data, other weights, steps that change the model."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from amp_recipes import Guard
from amp_recipes.incident import UsageError
from benchmarks.campaign.zero import deepspeed_on_these_ranks, state_on_this_rank
from tests.distributed.test_zero import engine_of
from tests.toys import mlp, regression


def train(engine, batches, *, guarded, before=lambda index: None):
    """Return this rank's masters, and the loss scale."""

    def forward_backward(x, y, index):
        before(index)
        engine.backward((engine(x.half()).float() - y).square().mean())

    with Guard(engine) if guarded else nullcontext() as guard:
        step = guard.protect(forward_backward) if guarded else forward_backward
        for index, batch in enumerate(batches):
            step(*batch, index)
            engine.step()
    return state_on_this_rank(engine)["state"], engine.optimizer.loss_scale


def wild_batches(rank, wild, fp16):
    def run(guarded):
        batches = regression(wild.stop + 14, seed=rank)
        for index in wild:
            batches[index][0].mul_(600)
        engine = engine_of(deepspeed, mlp(), scale=2.0**15, fp16=fp16)
        engine.optimizer.param_groups[0]["momentum"] = 0
        return train(engine, batches, guarded=guarded)

    with deepspeed_on_these_ranks() as deepspeed:
        torch.testing.assert_close(run(guarded=True), run(guarded=False), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("wild", "fp16"), [(range(40, 48), {}), (range(1, 2), {"loss_scale": 2**15})], ids=["a burst", "a static scale"]
)
def test_wild_batches_that_deepspeed_would_drop_are_not_applied(pair, wild, fp16):
    pair.run(wild_batches, wild, fp16)


class NoGradientForWeight(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        return x * weight

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return NoGradientForWeight.apply(x, self.weight)


def weights_without_gradients(rank):
    def run(guarded):
        engine = engine_of(deepspeed, mlp(Gate()))
        first = engine.module[0]
        return train(engine, regression(4, seed=rank), guarded=guarded, before=lambda i: first.requires_grad_(i < 2))

    with deepspeed_on_these_ranks() as deepspeed:
        torch.testing.assert_close(run(guarded=True), run(guarded=False), rtol=0, atol=0)


def test_a_step_may_freeze_a_layer_and_a_function_may_give_a_weight_no_gradient(pair):
    pair.run(weights_without_gradients)


def head_outside(rank, stage):
    def run(batches):
        engine = engine_of(deepspeed, mlp(), stage, torch.bfloat16)
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        with Guard(engine) as guard:
            for x, y in batches:
                guard.run(lambda x, y: engine.backward((weight * engine(x.bfloat16()) - y).square().mean()), x, y)
                engine.step()
                optimizer.step()
                optimizer.zero_grad()
        return weight

    batches = regression(5, seed=rank, nan_in=[2])
    with deepspeed_on_these_ranks() as deepspeed:
        weight = run(batches)
        assert torch.equal(weight, run(batches[:2] + batches[3:])) and (weight != 1).all()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_weight_outside_the_engine_keeps_no_gradient_of_a_skipped_batch(pair, stage):
    pair.run(head_outside, stage)


def two_engines(rank):
    with deepspeed_on_these_ranks() as deepspeed:
        engine = engine_of(deepspeed, mlp())
        critic = engine_of(deepspeed, nn.Linear(2, 1))
        with Guard(engine) as guard, pytest.raises(UsageError, match="second DeepSpeed engine"):
            guard.run(lambda: engine.backward(critic(engine(torch.ones(1, 4).half())).sum()))


def test_a_backward_pass_through_a_second_engine_is_refused(pair):
    pair.run(two_engines)
