"""The lean update of bf16 weights, against the same optimizer on fp32 weights."""

import copy
import logging
from functools import partial

import pytest
import torch
from torch import nn, optim

from amp_recipes import Guard, UsageError
from amp_recipes.precision.masters import remainders
from tests import simulated
from tests.simulated.launches import Launches
from tests.toys import DEVICE

OPTIMIZERS = {
    **{
        f"{name}{', foreach' * foreach}": partial(getattr(optim, name), lr=1e-5, foreach=foreach)
        for name in ("AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "ASGD", "Rprop", "Adafactor")
        for foreach in (False, True)
    },
    "Adadelta": partial(optim.Adadelta, lr=1e-2),
    "SGD with momentum": partial(optim.SGD, lr=1e-5, momentum=0.9, nesterov=True, weight_decay=0.1),
    "fused SGD": partial(optim.SGD, lr=1e-5, momentum=0.9, fused=True),
    "fused Adam": partial(optim.Adam, lr=1e-5, amsgrad=True, fused=True),
    "Muon": partial(optim.Muon, lr=1e-4),
}


class SignSgd(optim.Optimizer):
    """One that the guard does not know."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad.sign(), alpha=1e-5)


def matrices(*shapes):
    torch.manual_seed(0)
    return nn.ParameterList(0.05 * torch.randn(shape) for shape in shapes).bfloat16().to(DEVICE)


def slopes(weights, step):
    """The gradients of a step, which are exact in bf16 and the same for any weights."""
    generator = torch.Generator().manual_seed(step)
    return [(0.5 + torch.randn(weight.shape, generator=generator)).bfloat16().to(weight) for weight in weights]


def backward(weights, gradients):
    sum((weight * slope).sum() for weight, slope in zip(weights, gradients, strict=True)).backward()


def train(weights, optimizer, steps, guard=None):
    for step in steps:
        optimizer.zero_grad()
        gradients = slopes(weights, step)
        guard.run(partial(backward, weights), gradients) if guard else backward(weights, gradients)
        guard.scaler.step(optimizer) if guard else optimizer.step()


def guard_of(weights, **options):
    return Guard(weights, dtype=torch.bfloat16, audit_every=0, **options)


def exact(weights, guard):
    """From the stored form: a remainder counts steps of fp32's grid."""
    state = guard.state_dict()
    values = dict(state["masters"])
    for name, remainder in state["remainders"].items():
        values[name] = (weights[int(name)].detach().cpu().float().view(torch.int32) + remainder).view(torch.float32)
    return torch.cat([values[str(index)].flatten() for index in range(len(weights))])


def flat(weights):
    return torch.cat([weight.detach().cpu().float().flatten() for weight in weights])


def error_of_the_change(make_optimizer, weights, steps=10):
    """The distance from the fp32 run, as a share of the way that it went."""
    start = flat(weights)
    reference = copy.deepcopy(weights).float()
    train(reference, make_optimizer(reference.parameters()), range(steps))
    with guard_of(weights) as guard:
        train(weights, make_optimizer(weights.parameters()), range(steps), guard)
        assert guard.incidents == []
        return (exact(weights, guard) - flat(reference)).norm() / (flat(reference) - start).norm()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_of_torchs_optimizers_follows_fp32(name):
    assert error_of_the_change(OPTIMIZERS[name], matrices((16, 8), (5, 3))) < 0.02


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_the_optimizer_lists_twice_follows_fp32():
    assert error_of_the_change(lambda weights: optim.SGD(2 * list(weights), lr=1e-5), matrices((5, 3), (4,))) < 0.02


def test_weights_that_are_cut_across_batches_follow_fp32():
    weights = matrices((3, 5), (600, 1000), (8, 4, 3, 3), (7,)).to(memory_format=torch.channels_last)
    assert error_of_the_change(OPTIMIZERS["AdamW, foreach"], weights, steps=3) < 0.01


@pytest.mark.cpu_only("bitsandbytes has no kernels for the simulated device")
def test_the_optimizers_of_transformers_and_bitsandbytes_follow_fp32():
    from bitsandbytes.optim import AdamW8bit
    from transformers.optimization import Adafactor

    adafactor = partial(Adafactor, lr=1e-5, relative_step=False, scale_parameter=False)
    for make in (adafactor, partial(AdamW8bit, lr=1e-5)):
        assert error_of_the_change(make, matrices((128, 64), (7,)), steps=4) < 0.01


def test_a_second_moment_decays_though_each_update_is_below_half_a_step_of_bf16():
    weights = matrices((4,))
    optimizer = optim.Adam(weights.parameters(), lr=1e-5)
    with guard_of(weights) as guard:
        for step in range(301):
            optimizer.zero_grad()
            guard.run(partial(backward, weights), [torch.full_like(weights[0], step == 0)])
            guard.scaler.step(optimizer)
    second = optimizer.state[weights[0]]["exp_avg_sq"]
    assert (second.dtype, second[0].item()) == (torch.bfloat16, pytest.approx(0.001 * 0.999**300, rel=0.02))


def test_a_remainder_gives_an_fp32_value_back_and_never_moves_a_weight_that_was_overwritten():
    values = torch.randn(4096, generator=torch.Generator().manual_seed(0)) * torch.logspace(-30, 30, 4096)
    remainder = remainders.remainder_of(values)
    assert torch.equal(remainders.with_remainder(values.bfloat16(), remainder), values)
    for written in (0.0, -0.0, 1.0, -3.5, -torch.inf):
        weight = torch.full((4096,), written, dtype=torch.bfloat16)
        assert torch.equal(remainders.with_remainder(weight, remainder).bfloat16(), weight)


def test_hooks_and_schedulers_see_one_step_of_the_models_own_weights():
    weights = matrices((600, 1000), (3,))
    optimizer = optim.AdamW(weights.parameters(), lr=1e-5)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    seen = []
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda each, *_: seen.append(list(map(id, each.param_groups[0]["params"]))))
    with guard_of(weights) as guard:
        train(weights, optimizer, range(1), guard)
        scheduler.step()
    assert seen == 2 * [list(map(id, weights))]
    assert [optimizer.state[weight]["step"].item() for weight in weights] == [1, 1]
    assert optimizer.param_groups[0]["lr"] == 5e-6


def test_a_bare_step_of_the_optimizer_is_a_lean_one():
    ends = []
    for bare in (False, True):
        weights = matrices((16, 8))
        optimizer = optim.AdamW(weights.parameters(), lr=1e-5)
        with guard_of(weights) as guard:
            for step in range(3):
                optimizer.zero_grad()
                guard.run(partial(backward, weights), slopes(weights, step))
                optimizer.step() if bare else guard.scaler.step(optimizer)
            ends.append(exact(weights, guard))
    assert torch.equal(*ends)


def test_an_unknown_optimizer_gets_masters_whose_size_is_said(caplog):
    with caplog.at_level(logging.INFO, "amp_recipes"):
        assert error_of_the_change(SignSgd, matrices((50, 20))) == 0
    (said,) = caplog.messages
    assert "which SignSgd needs" in said and "4.0 kB" in said and "master_weights=False" in said


def test_a_state_dict_that_is_held_follows_the_updates_of_masters_and_outlasts_a_diagnosis():
    torch.manual_seed(0)
    model = nn.Linear(4, 4).to(DEVICE, torch.bfloat16)
    held, first = model.state_dict(), model.weight.detach().clone()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with guard_of(model, master_weights=True) as guard:
        for value in (1.0, torch.nan, 1.0):
            optimizer.zero_grad()
            guard.run(lambda x: model(x).sum().backward(), first.new_full((4,), value))
            guard.scaler.step(optimizer)
            assert torch.equal(held["weight"], model.weight)
    assert len(guard.incidents) == 1
    torch.testing.assert_close(model.weight, first - 0.2, rtol=0, atol=0.01)


def test_a_bare_step_of_an_unknown_optimizer_is_refused():
    weights = matrices((4,))
    with guard_of(weights) as guard, pytest.raises(UsageError, match="master weights"):
        guard.run(partial(backward, weights), slopes(weights, 0))
        SignSgd(weights.parameters()).step()


def test_weights_keep_their_values_from_one_kind_of_optimizer_to_the_other():
    def run(weights, guard=None):
        for make in (OPTIMIZERS["ASGD"], SignSgd, OPTIMIZERS["ASGD"]):
            train(weights, make(weights.parameters()), range(2), guard)

    weights = matrices((16, 8))
    run(reference := copy.deepcopy(weights).float())
    with guard_of(weights) as guard:
        run(weights, guard)
        assert torch.equal(exact(weights, guard), flat(reference))


@pytest.mark.simulated
@pytest.mark.parametrize("how", ["foreach", "fused"])
def test_adamw_takes_at_most_ten_and_a_half_bytes_a_weight(how):
    def backward_of_ones():
        sum(weight.sum() for weight in weights).backward()

    with simulated.counting() as usage:
        weights = matrices((1024, 512), *16 * [(256, 256)])
        optimizer = optim.AdamW(weights.parameters(), **{how: True})
        with guard_of(weights) as guard:
            for _ in range(3):
                optimizer.zero_grad()
                guard.run(backward_of_ones)
                guard.scaler.step(optimizer)
    assert 10 <= usage.peak_bytes / sum(map(torch.numel, weights)) <= 10.5


@pytest.mark.simulated
def test_the_launches_of_an_update_do_not_grow_with_the_number_of_tensors():
    def launches(count):
        weights = matrices(*count * [(2**16 // count,)])
        optimizer = optim.AdamW(weights.parameters(), fused=True)
        with guard_of(weights) as guard:
            train(weights, optimizer, range(2), guard)
            optimizer.zero_grad()
            guard.run(partial(backward, weights), slopes(weights, 2))
            with Launches() as counted:
                guard.scaler.step(optimizer)
        return counted.ops

    assert launches(128) == launches(4)


@pytest.mark.simulated
def test_an_out_of_memory_error_says_what_the_guard_adds():
    weights = matrices((500, 1000))
    optimizer = optim.AdamW(weights.parameters())
    with guard_of(weights) as guard:
        guard.run(partial(backward, weights), slopes(weights, 0))
        with simulated.capacity(1000), pytest.raises(torch.OutOfMemoryError) as raised:
            guard.scaler.step(optimizer)
    (note,) = raised.value.__notes__
    assert "adds 1.0 MB" in note and "master_weights=False" in note


def test_an_fp32_input_that_meets_bf16_weights_is_cured_by_a_pin():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 64)).to(DEVICE, torch.bfloat16)
    with guard_of(model) as guard:
        guard.run(lambda x: model(x).sum().backward(), torch.ones(4, device=DEVICE))
    assert guard.fp32_modules == {"0": "all"}
