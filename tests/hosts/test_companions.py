"""In every host, what a step reaches beside the model is restored, traced, pinned and named."""

import copy
import io
from collections import deque

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.hosts.driver import assert_same_training, squared_error
from tests.toys import DEVICE, assert_same_state, mlp, overflowing_mlp, regression

TOO_HIGH = 2.0**21  # a first loss scale that overflows a few times


class CenteredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(2))
        self.calls = 0

    def forward(self, predicted, target):
        self.calls += 1
        self.center.lerp_(predicted.detach().float().mean(0), 0.1)
        return F.mse_loss(predicted - self.center, target)


def distilling(teacher):
    def loss(net, batch):
        with torch.no_grad():
            target = teacher(batch[0])
        return F.mse_loss(net(batch[0]), target)

    return loss


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_an_overflow_in_a_teacher_is_named_and_pinned_there_alone(host, precision):
    teacher = overflowing_mlp().to(DEVICE, torch.float16 if precision == "16-true" else torch.float32)
    run = host(mlp(), distilling(teacher), precision).train(regression())
    assert run.incidents == [(0, "precision", "teacher.0", "pinned")]
    assert (run.pins, run.guard.fp32_modules_in(teacher)) == ({}, {"0": "all"})
    assert "overflow in teacher.0 (Linear)" in run.guard.incidents[0].message
    assert (run.guard.status.skipped_batches, run.guard.status.fp32_share) == (0, 0)


def test_a_copy_of_the_model_gets_its_pins_and_stays_equal(host):
    def loss(net, batch):
        x = batch[0].half().float()  # Fabric casts the model's inputs, and not the reference's
        difference = net(x) - reference(x).detach()
        return difference.abs().sum() * 1e3 + 0 * squared_error(net, batch)

    net = overflowing_mlp()
    reference = copy.deepcopy(net).to(DEVICE)
    run = host(net, loss).train(regression(3))
    assert run.incidents == [(0, "precision", "0", "pinned")]
    assert run.guard.fp32_modules_in(reference) == run.pins == {"0": "all"}
    assert_same_state(net.cpu(), overflowing_mlp())  # any difference would have given a gradient


def test_a_loss_module_is_updated_once_for_each_batch_that_counts(host):
    def with_criterion(criterion):
        return lambda net, batch: criterion(net(batch[0]), batch[1])

    criterion, clean_criterion = CenteredLoss().to(DEVICE), CenteredLoss().to(DEVICE)
    batches = regression(nan_in=[3])
    run = host(mlp(), with_criterion(criterion), scale=TOO_HIGH).train(batches)
    host(mlp(), with_criterion(clean_criterion), scale=TOO_HIGH).train(batches[:3] + batches[4:])
    assert run.guard.status.retried_steps > 0 and criterion.calls == 5
    assert_same_state(criterion, clean_criterion)


def test_iterators_generators_and_objects_move_once_for_each_batch(host):
    class Bank:
        def __init__(self):
            self.features, self.count = deque(maxlen=3), 0

    def loss(net, batch):
        extra = net((next(stream) + torch.randn(8, 4, generator=noise)).to(DEVICE))
        bank.features.append(extra.detach())
        bank.count += 1
        losses.append(extra.float().mean().item())
        return squared_error(net, batch) + extra.float().square().mean()

    stream, noise, bank, losses = iter(torch.randn(6, 8, 4)), torch.Generator().manual_seed(0), Bank(), []
    run = host(overflowing_mlp(), loss, scale=TOO_HIGH).train(regression())
    assert run.incidents == [(0, "precision", "0", "pinned")] and run.guard.status.skipped_batches == 0
    assert (bank.count, len(losses), next(stream, None)) == (6, 6, None)
    assert all(features.isfinite().all() for features in bank.features)
    expected = torch.Generator().manual_seed(0)
    for _ in range(6):
        torch.randn(8, 4, generator=expected)
    assert noise.get_state().equal(expected.get_state())


def logging_to(log):
    def loss(net, batch):
        log.write(".")
        return squared_error(net, batch)

    return loss


def test_beside_an_effect_that_cannot_be_undone_a_routine_overflow_is_a_grad_scalers(host):
    log = io.StringIO()
    run = host(mlp(), logging_to(log), scale=TOO_HIGH).train(regression(8))
    assert (run.incidents, log.getvalue()) == ([], 8 * ".") and run.guard.status.skipped_batches > 0
    assert_same_training(run, host(mlp(), scale=TOO_HIGH, options=None).train(regression(8)))


def test_an_incident_says_what_ran_twice(host):
    run = host(overflowing_mlp(), logging_to(io.StringIO())).train(regression(2))
    assert run.incidents == [(0, "precision", "0", "pinned")]
    assert "so did what it does to log." in run.guard.incidents[0].message


def test_a_companions_pins_survive_a_resume(host, tmp_path):
    host(mlp(), distilling(overflowing_mlp().to(DEVICE))).train(regression(2), save_to=tmp_path / "run")
    teacher = overflowing_mlp().to(DEVICE)
    resumed = host(mlp(), distilling(teacher)).train(regression(2), resume_from=tmp_path / "run")
    assert resumed.incidents == [(0, "precision", "teacher.0", "pinned")]
    assert resumed.guard.fp32_modules_in(teacher) == {"0": "all"}
