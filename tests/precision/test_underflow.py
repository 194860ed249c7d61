"""Gradients that fp16 rounds to zero are warned of, and those that are truly zero are not."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, LossScaling, NonFiniteCheck
from tests import simulated
from tests.integrations.lightning import models
from tests.integrations.lightning.models import ByHand, make_batches
from tests.toys import Toy, assert_same_state, fit, mlp, regression


def warnings_of(model, *callbacks, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(model, *callbacks, **options)
    return [str(warning.message) for warning in caught if "gradients underflow" in str(warning.message)]


def weighted(weight, count=12):
    """The loss of step i is multiplied by ``weight(i)``."""

    def loss(module, batch):
        return F.mse_loss(module.net(batch[0]).float(), batch[1].float()) * weight(module.global_step)

    return Toy(mlp(), regression(count), loss=loss, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.01))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize(("guard", "onset", "seen"), [(AmpGuard, 0, 0), (AmpGuard, 5, 6), (LossScaling, 0, 1)])
def test_lost_gradients_are_warned_of_once_whenever_they_begin(guard, onset, seen, precision):
    (message,) = warnings_of(weighted(lambda step: 1e-14 if step >= onset else 1.0), guard(), precision=precision)
    assert message.startswith(f"At step {seen} ")
    assert "min_scale=" in message


def test_lost_gradients_are_warned_of_under_manual_optimization():
    class Fades(ByHand):
        def loss(self, batch):
            return super().loss(batch).float() * (1e-14 if self.global_step else 1.0)

    with pytest.warns(UserWarning, match="gradients underflow"):
        models.fit(Fades(), make_batches(), AmpGuard())


def test_the_remedy_in_the_warning_works():
    (message,) = warnings_of(weighted(lambda _: 1e-11), AmpGuard())
    model, scale = weighted(lambda _: 1e-11), float(message.partition("min_scale=")[2].split()[0])
    assert not warnings_of(model, AmpGuard(min_scale=scale))
    assert all(weight.grad.any() for weight in model.parameters())


def test_half_weights_without_a_scale_are_told_to_get_one():
    (message,) = warnings_of(weighted(lambda _: 1e-9), NonFiniteCheck(), precision="16-true")
    assert "has no loss scale" in message


def test_gradients_in_fp32_do_not_hide_that_the_fp16_layers_have_none():
    def loss(module, batch):
        weight = 1e-14 if module.global_step > 1 else 1.0
        return weight * F.mse_loss(module.net[0](batch[0]), batch[1]) + sum(p.square().sum() for p in module.net[1])

    net = nn.ModuleList([mlp(), nn.ParameterList(torch.ones(3) for _ in range(9))])
    assert len(warnings_of(Toy(net, regression(12), loss=loss), AmpGuard())) == 1


def test_underflow_is_found_after_a_stretch_of_true_zeros():
    assert len(warnings_of(weighted(lambda step: 1e-14 * (step >= 30), count=40), AmpGuard())) == 1


TRUE_ZEROS = {
    "muted": lambda module, batch: F.mse_loss(module.net(batch[0]), batch[1]) * (module.global_step % 4 == 3),
    "hinge": lambda module, batch: F.relu(module.net(batch[0]) - 100).mean(),
    "cancelling": lambda module, batch: module.net[-1].bias[0] - module.net[-1].bias[1],
    "faint side loss": lambda m, batch: m.net[0](batch[0]).float().mean() * 1e-14 + m.net(batch[0]).float().mean() / 9,
}


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("loss", TRUE_ZEROS)
def test_gradients_that_are_not_lost_give_no_warning(loss, precision):
    assert not warnings_of(Toy(mlp(), regression(12), loss=TRUE_ZEROS[loss]), AmpGuard(), precision=precision)


def test_a_watched_run_equals_the_unguarded_one_and_runs_each_batch_once():
    calls = []

    def loss(module, batch):
        calls.append(module.global_step)
        return F.mse_loss(module.net(batch[0]), batch[1]) * (module.global_step % 2)

    guarded, unguarded = (Toy(mlp(nn.Dropout(0.2)), regression(12), loss=loss) for _ in range(2))
    fit(guarded, AmpGuard())
    fit(unguarded)
    assert calls == [*range(12)] * 2
    assert_same_state(guarded, unguarded)


@pytest.mark.simulated
def test_a_watched_step_reads_the_simulated_device_no_more_than_any_other():
    def reads(weight):
        with simulated.counting() as usage:
            fit(weighted(lambda _: weight), AmpGuard(audit_every=0))
        return usage.reads

    assert reads(0.0) == reads(1.0)
