"""One of two ranks raises. The ranks go on together if that is certain to work; if not, it raises its own error."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from amp_recipes import AmpGuard, Guard
from amp_recipes.diagnosis import diagnostician
from amp_recipes.torch_hooks.private_ddp import collectives_so_far
from tests.distributed import sharded, two_ranks
from tests.distributed.test_plain_ddp import Script, agreed, train
from tests.divergence import runs
from tests.integrations.lightning.models import PIN, Net, PinAt, assert_same, make_batches
from tests.toys import Apply, is_traced, short_of_memory, summary

NOT_FINITE = (ValueError, "The features are not finite.")
NO_MEMORY = (torch.OutOfMemoryError, "Out of memory (simulated).")


def raised_by(rank, scenario, *args, **kwargs):
    """A rank that raises leaves, and so ends the other's wait, as a dying process does."""
    try:
        scenario(rank, *args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def assert_rank_one_raised(errors, expected):
    (kind, message), own = errors
    assert own == expected
    assert kind is RuntimeError and "by peer" in message


def in_plain_loop(rank, faults, **setup):
    return train(rank, {}, faults, count=4, **setup)


def under_lightning(rank, faults, **setup):
    return two_ranks.train(rank, AmpGuard, faults, count=4, **setup)


each_host = pytest.mark.parametrize("host", [in_plain_loop, under_lightning])


class CallsTwice(Script):
    def loss(self, batch, model=None):
        return (super().loss(batch, model) + super().loss(batch, model)) / 2


def frozen_norm(width):
    norm = nn.BatchNorm1d(width).eval()
    norm.train = lambda mode=True: norm
    return norm


@pytest.mark.parametrize(("norm", "at"), [(frozen_norm, 1), (frozen_norm, 3), (nn.Identity, 1)])
def test_an_exception_in_the_first_of_two_calls_of_the_wrapper_is_cured(pair, norm, at):
    faults, setup = {1: {at: "raises"}}, {"script": CallsTwice, "model": partial(Net, norm=norm)}
    guarded = agreed(pair.run(train, {}, faults, **setup))
    assert guarded.story == [(1, "precision", "pinned")]
    assert_same(guarded.state, pair.run(train, None, faults, pin_at=at, **setup)[0].state)


class TalksFirst(Net):
    def features(self, batch):
        dist.all_reduce(torch.ones(3))
        return super().features(batch)


class TalksLast(Net):
    def features(self, batch):
        hidden = super().features(batch)
        dist.all_reduce(torch.ones(3))
        return hidden


def test_an_exception_after_the_steps_own_collective_is_cured(pair):
    faults = {1: {2: "raises"}}
    guarded = two_ranks.agreed(pair.run(under_lightning, faults, model=TalksFirst))
    assert guarded.story == [(1, 2, "precision", "pinned")]
    unguarded = pair.run(two_ranks.train, None, faults, count=4, model=TalksFirst, extra=[PinAt(2)])[0]
    assert_same(guarded.state, unguarded.state)
    assert agreed(pair.run(in_plain_loop, faults, model=TalksFirst)).status.fp32_modules == PIN


@each_host
def test_an_exception_before_the_steps_own_collective_is_raised(pair, host):
    assert_rank_one_raised(pair.run(raised_by, host, {1: {2: "raises"}}, model=TalksLast), NOT_FINITE)


def collectives_on_the_way_out(rank):
    """With half weights, closing the guard gives the wrapper a new reducer."""
    script = Script({}, model=TalksLast, half=True)
    with pytest.raises((ValueError, RuntimeError)), script:
        try:
            script.train({1: {2: "raises"}})
        finally:
            before = collectives_so_far()
    return collectives_so_far() - before


def test_a_rank_that_raises_makes_no_collective_on_its_way_out(pair):
    assert pair.run(collectives_on_the_way_out) == [0, 0]


def test_ranks_that_raise_at_the_same_place_are_cured_together(pair):
    guarded = agreed(pair.run(in_plain_loop, {0: {2: "raises"}, 1: {2: "raises"}}, model=TalksLast))
    assert guarded.story == [(0, "precision", "pinned")]


def refuse(gradient):
    raise ValueError("In the backward pass.")


class RaisesInBackward(Net):
    def features(self, batch):
        hidden = super().features(batch)
        if "glitch" in batch:
            hidden.register_hook(refuse)
        return hidden


@each_host
def test_an_exception_in_a_backward_pass_is_raised(pair, host):
    errors = pair.run(raised_by, host, {1: {2: "glitch"}}, model=RaisesInBackward)
    assert_rank_one_raised(errors, (ValueError, "In the backward pass."))


class ShortInReplays(Net):
    """Simulated, on rank one, once it has seen rank zero's overflow."""

    def __init__(self, talks_first):
        super().__init__()
        self.talks_first = talks_first

    def features(self, batch):
        if self.talks_first:
            dist.all_reduce(torch.ones(3))
        hidden = short_of_memory(lambda: dist.get_rank() == 1 and "glitch" in batch and is_traced())(
            super().features(batch)
        )
        if not self.talks_first:
            dist.all_reduce(torch.ones(3))
        return hidden

    def forward(self, batch):
        return self.head(self.features(batch))


@each_host
def test_too_little_memory_in_a_replay_is_raised_only_if_a_collective_is_left(pair, host):
    faults = {0: {2: "overflow"}, 1: {2: "glitch"}}
    assert_rank_one_raised(pair.run(raised_by, host, faults, model=partial(ShortInReplays, False)), NO_MEMORY)
    for result in pair.run(host, faults, model=partial(ShortInReplays, True)):
        assert [(incident.cause, incident.action) for incident in result.incidents] == [("unknown", "skipped")]


def with_a_failing_diagnosis(rank, target, name, scenario, *args, **kwargs):
    if rank == 0:
        return scenario(rank, *args, **kwargs)
    with mock.patch.object(target or diagnostician, name, side_effect=KeyError("simulated")):
        return scenario(rank, *args, **kwargs)


@each_host
@pytest.mark.parametrize(
    ("target", "name"),
    [(None, "PinSearch"), (diagnostician.PinSearch, "simplest")],
    ids=["between-replays", "after-the-last"],
)
def test_a_diagnosis_that_fails_on_one_rank_ends_on_both(pair, host, target, name):
    first, second = pair.run(with_a_failing_diagnosis, target, name, host, {0: {2: "overflow"}})
    (incident,) = first.incidents
    assert (second.incidents, incident.action) == ([incident], "skipped")
    assert "The diagnosis itself failed: KeyError" in incident.message
    assert_same(first.state, second.state)


def test_a_diagnosis_that_fails_while_the_other_rank_communicates_is_raised(pair):
    arguments = None, "PinSearch", in_plain_loop, {0: {2: "overflow"}}
    errors = pair.run(raised_by, with_a_failing_diagnosis, *arguments, model=TalksFirst)
    assert_rank_one_raised(errors, (KeyError, "'simulated'"))


def diverge(rank):
    """Nothing fails, so the first replay is the one that tries the restore point's weights."""

    def layer(x):
        x = short_of_memory(lambda: rank == 1 and guards[0].replaying)(x)
        dist.all_reduce(torch.ones(3))
        return x

    guards = []
    wrapper = nn.parallel.DistributedDataParallel(sharded.blocks(Apply(layer)))
    wrapper.set_requires_gradient_sync = lambda _: None
    sharded.train(
        wrapper,
        "bf16 autocast",
        runs.batches(32, seed=rank),
        options={"on_divergence": "roll_back", "audit_every": 0},
        rate=lambda step: 30.0 if step == 22 else 0.02,
        before=lambda guard, _: guards.append(guard),
    )


def test_too_little_memory_in_a_rollbacks_probe_is_raised_if_a_collective_is_left(pair):
    assert_rank_one_raised(pair.run(raised_by, diverge), NO_MEMORY)


class ChecksFirst(Script):
    def loss(self, batch, model=None):
        if "raises" in batch and not self.guard.replaying:
            raise ValueError("Before the model.")
        return super().loss(batch, model)


def evaluate_through_the_wrapper(rank):
    with ChecksFirst({}, model=partial(Net, norm=nn.BatchNorm1d)) as script:
        script.evaluate(make_batches({0: "raises"} if rank == 1 else None, count=1))


def test_an_evaluation_that_raises_before_the_wrapper_shares_its_buffers_is_raised(pair):
    assert_rank_one_raised(pair.run(raised_by, evaluate_through_the_wrapper), (ValueError, "Before the model."))


# FSDP2


class Routed(nn.Module):
    """``route`` has its units in the order of their calls, and what else happens between them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.units = nn.ModuleList(nn.Linear(4, width) for width in (4, 9, 17))
        self.check = Check()

    def forward(self, x, route):
        for stop in route:
            if stop == "talk":
                dist.all_reduce(torch.ones(3))
            elif stop == "raise":
                x = self.check(x)
            elif stop == "raise in backward":
                if dist.get_rank() == 1:
                    x.register_hook(refuse)
            else:
                x = self.units[stop](x)[:, :4]
        return x


class Check(nn.Module):
    def forward(self, x):
        if dist.get_rank() == 1 and x.dtype != torch.float32:
            raise ValueError("In half precision.")
        return x


def routed(rank, route, prefetch=False, **settings):
    net = sharded.shard(Routed(), "bf16 autocast", units=lambda net: net.units, **settings)
    if prefetch:
        net.units[1].set_modules_to_forward_prefetch([net.units[2]])
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def forward_backward(x, route):
        with guard.autocast():
            loss = net(x, route).float().square().mean()
        loss.backward()

    with Guard(net, dtype=torch.bfloat16) as guard:
        for (x, _), each in zip(sharded.data_of(rank, 3), [(0, 1, 2), route, (0, 1, 2)], strict=True):
            guard.run(forward_backward, x, each)
            optimizer.step()
            optimizer.zero_grad()
    return summary(guard)


@pytest.mark.parametrize(
    ("route", "settings"),
    [
        ((0, "raise", 2, 1), {}),
        ((0, "raise", 2), {}),
        ((0, "raise", 1, 1, 0, 2), {}),
        ((0, "raise", 1, 1, 0, 2), {"reshard_after_forward": False}),
        ((0, "raise", 1, 2), {"prefetch": True}),
        ((0, "talk", "raise", 1, 2), {}),
    ],
    ids=["reordered", "skipped", "twice", "twice-and-kept", "prefetched", "after-a-collective"],
)
def test_a_rank_that_raises_follows_the_others_through_the_units(pair, route, settings):
    assert pair.run(routed, route, **settings) == [[(1, "precision", "check", "pinned")]] * 2


@pytest.mark.parametrize(
    ("route", "message"),
    [((0, "raise", 1, "talk", 2), "In half precision."), ((0, 1, "raise in backward", 2), "In the backward pass.")],
    ids=["before-a-collective", "in-backward"],
)
def test_a_rank_that_cannot_follow_the_others_through_the_units_raises(pair, route, message):
    assert_rank_one_raised(pair.run(raised_by, routed, route), (ValueError, message))


# Communication hooks


def power_sgd():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    return state, powerSGD_hook.powerSGD_hook


def carry_over(carried, bucket):
    """Half of each gradient waits for the next step."""
    total = bucket.buffer().add_(carried.get(bucket.buffer().numel(), 0)).div_(2)
    carried[total.numel()] = total.clone()
    return allreduce_hook(None, bucket)


def in_its_state():
    return {}, carry_over


def in_its_closure():
    carried = {}
    return None, lambda _, bucket: carry_over(carried, bucket)


def in_a_variable():
    def hook(_, bucket):
        nonlocal level
        level = (level + bucket.buffer().abs().mean()) / 2
        bucket.buffer().clamp_(-100 * level, 100 * level)
        return allreduce_hook(None, bucket)

    level = torch.tensor(1.0)
    return None, hook


def with_a_hook(rank, make_hook, faults, **setup):
    with Script({}, **setup) as script:
        script.model.register_comm_hook(*make_hook())
        script.train(faults, range(9))
        return script.result()


@pytest.mark.parametrize("make_hook", [power_sgd, in_its_state, in_its_closure, in_a_variable])
def test_a_hook_with_state_keeps_nothing_of_a_failed_step(pair, make_hook):
    guarded = agreed(pair.run(with_a_hook, make_hook, {1: {4: "nan"}}))
    assert (guarded.story, guarded.status.retried_steps, guarded.updates) == ([(1, "data", "skipped")], 0, 9)


def compressed_steps(rank):
    state, hook = power_sgd()
    with Script({}) as script:
        script.model.register_comm_hook(state, hook)
        compressed = []
        for index in range(9):
            script.train({1: {4: "raises"}}, [index])
            compressed += [index] if state.error_dict else []
        return compressed, script.result().story


def test_power_sgd_waits_until_a_new_reducer_has_settled_its_buckets(pair):
    assert pair.run(compressed_steps) == [([2, 3, 7, 8], [(1, "precision", "pinned")])] * 2


def with_an_optimizer_in_the_hook(rank):
    with Script({}) as script:
        script.model._register_fused_optim(torch.optim.SGD, 0.1)
        script.train()


def test_a_hook_that_updates_the_weights_is_refused(pair):
    for _, message in pair.run(raised_by, with_an_optimizer_in_the_hook):
        assert "updates the weights during the backward pass" in message
