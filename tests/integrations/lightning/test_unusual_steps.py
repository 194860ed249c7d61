"""Steps with several passes, steps that read their gradients, and models that change while they train."""

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard
from tests.toys import Toy, assert_same_state, fit, mlp, regression, summary


def by_hand(kind, *args):
    model = kind(*args)
    model.automatic_optimization = False
    return model


def all_finite(model):
    return all(value.isfinite().all() for value in model.state_dict().values())


class Adversarial(Toy):
    """Its second pass starts from the gradient of its first."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        optimizer = self.optimizers()
        optimizer.zero_grad()
        x = x.clone().requires_grad_()
        self.manual_backward(self.loss([x, y]))
        self.manual_backward(self.loss([x.detach() + 0.01 * x.grad / x.grad.norm(), y]))
        optimizer.step()


def test_an_overflow_of_the_scale_is_no_incident_though_the_next_pass_uses_the_gradient():
    fit(model := by_hand(Adversarial, mlp(), regression(3)), guard := AmpGuard(init_scale=2.0**24))
    assert guard.incidents == [] and guard.status.loss_scale < 2**24 and all_finite(model)


class ReadsGradients(Toy):
    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self.loss(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.log("norm", self.net[0].weight.grad.norm())
        self.optimizers().step()

    def on_train_batch_end(self, *_):
        self.net[0].weight.grad.norm()


@pytest.mark.parametrize("automatic", [True, False])
def test_the_gradients_of_a_skipped_batch_can_be_read_and_are_not_applied(automatic):
    batches = regression(4, nan_in=[2])
    guarded, without = (ReadsGradients(mlp(), each) for each in (batches, batches[:2] + batches[3:]))
    for model in (guarded, without):
        model.automatic_optimization = automatic
        fit(model, AmpGuard())
    assert_same_state(guarded, without)


def test_a_lazy_batch_norms_first_statistics_are_restored():
    model = Toy(mlp(nn.LazyBatchNorm1d()), regression(3, nan_in=[0]))
    fit(model, guard := AmpGuard())
    assert summary(guard)[0][::3] == (0, "skipped") and all_finite(model)


class Grows(Toy):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 5:
            self.net.append(nn.BatchNorm1d(2, affine=False).to(self.device))


def test_a_module_that_is_added_in_the_middle_of_an_epoch_is_restored():
    fit(model := Grows(mlp(), regression(8, nan_in=[6])), AmpGuard())
    assert all_finite(model) and model.net[-1].num_batches_tracked == 2


def test_a_setting_of_one_of_torchs_layers_is_changed_once_for_each_batch_that_counts():
    def loss(module, batch):
        module.net[1].p /= 2
        return nn.functional.mse_loss(module.net(batch[0]), batch[1])

    model = Toy(mlp(nn.Dropout(0.5)), regression(8, nan_in=[0, 6]), loss=loss)
    fit(model, AmpGuard())
    assert model.net[1].p == 0.5 / 2**6


def test_a_step_that_raises_leaves_none_of_its_hooks_behind():
    def loss(module, batch):
        handle = module.net[0].register_forward_hook(lambda _, __, output: 2 * output)
        likelihood = torch.distributions.Normal(module.net(batch[0]), 1.0).log_prob(batch[1])
        handle.remove()
        return -likelihood.mean()

    batches = regression(3, nan_in=[1])
    guarded, without = (Toy(mlp(), each, loss=loss) for each in (batches, batches[::2]))
    for model in (guarded, without):
        fit(model, AmpGuard())
    assert_same_state(guarded, without)
