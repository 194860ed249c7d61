"""The loss scale, and failures in the backward pass."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, LossScaling, NumericsError
from tests.toys import DEVICE, Apply, Toy, assert_same_state, fit, mixed_precision, mlp, regression, summary, trainer


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_run_from_too_high_a_scale_loses_no_batch(precision, accumulate):
    options = {"precision": precision, "accumulate_grad_batches": accumulate}
    guard, model = AmpGuard(init_scale=2.0**24), Toy(mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), regression())
    fit(model, guard, **options)
    fitting = guard.scale_history[1][1]
    reference = Toy(mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), regression())
    fit(reference, AmpGuard(init_scale=fitting), **options)
    assert fitting < 2.0**20
    assert (guard.incidents, guard.status.skipped_batches) == ([], 0)
    assert model.net[1].num_batches_tracked == 6
    assert_same_state(model, reference)


def one_weight(slopes):
    """Batch i has the gradient ``slopes[i]``, through an fp16 product; the weight is minus the sum that landed."""
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    return Toy(
        net,
        [torch.tensor([float(slope)]) for slope in slopes],
        loss=lambda module, slope: (module.net(torch.ones(1, device=module.device)).float() * slope).sum(),
        optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1.0),
    )


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_the_scale_grows_to_its_ceiling_and_falls_to_the_first_that_fits(precision):
    guard = LossScaling(init_scale=64, growth_factor=4, backoff_factor=0.25, growth_interval=2, max_scale=512)
    model = one_weight([1, 1, 200, 1, 1, 1, 1000, 1])
    fit(model, guard, precision=precision)
    assert guard.scale_history == [(0, 64), (1, 256), (3, 512), (6, 32), (7, 128)]
    assert model.net.weight.item() == -1206


def test_a_lower_scale_in_the_middle_of_an_accumulation_keeps_the_sum():
    model = one_weight([1, 2, 1024, 1])
    fit(model, AmpGuard(), accumulate_grad_batches=4)
    assert model.net.weight.item() == -257


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true", "16-true", "bf16-true"])
@pytest.mark.parametrize("bad", [0, 1, 3])
def test_a_bad_micro_batch_costs_only_itself(precision, bad):
    slopes = [1, 2, 4, 8]
    model = one_weight([torch.nan if index == bad else slope for index, slope in enumerate(slopes)])
    fit(model, AmpGuard(), precision=precision, accumulate_grad_batches=4)
    assert model.net.weight.item() == -(15 - slopes[bad]) / 4


def test_a_loss_that_is_simply_large_takes_the_scale_below_one():
    guard, model = AmpGuard(), one_weight([2**18])
    fit(model, guard)
    assert (guard.status.loss_scale, guard.incidents, model.net.weight.item()) == (2**-3, [], -(2**18))


def test_the_scale_never_sinks_under_its_floor():
    guard, model = AmpGuard(min_scale=16), one_weight([2**14])
    fit(model, guard)
    assert guard.status.loss_scale >= 16
    assert summary(guard) == [(0, "precision", "", "pinned")]
    assert model.net.weight.item() == -(2**14)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = mlp(), nn.Linear(4, 1)

    def forward(self, batch):
        return F.mse_loss(self.small(batch[0]), batch[1]) + 1e8 * self.large(batch[0]).float().square().mean()


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_the_module_that_drags_the_scale_down_is_pinned(precision):
    guard = AmpGuard()
    fit(Toy(TwoHeads(), regression(), loss=lambda m, batch: m.net(batch)), guard, precision=precision)
    assert guard.fp32_modules == {"net.large": "all"}
    assert guard.status.loss_scale >= 1024


def test_without_pins_the_module_that_drags_the_scale_down_is_named():
    guard = LossScaling()
    fit(Toy(TwoHeads(), regression(1), loss=lambda m, batch: m.net(batch)), guard)
    assert [(incident.cause, incident.action) for incident in guard.incidents] == [("precision", "reported")]
    assert "net.large" in guard.incidents[0].message
    assert guard.status.loss_scale < 1


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true"])
def test_a_backward_failure_is_traced_to_its_forward_op_and_leaves_the_scale_alone(precision):
    def root(x):
        return (x - x.detach()).abs().sqrt()

    guard, model = AmpGuard(), Toy(mlp(Apply(root)), regression(2))
    fit(model, guard, precision=precision, gradient_clip_val=1.0)
    assert summary(guard) == [(step, "math", "net.1", "skipped") for step in (0, 1)]
    incident = guard.incidents[0]
    assert (incident.phase, incident.op) == ("backward", "sqrt")
    assert incident.source == f"{__file__}:{root.__code__.co_firstlineno + 1}"
    assert guard.status.loss_scale == (1024 if precision == "16-mixed" else None)
    assert_same_state(model.net, mlp(Apply(root)))


def test_after_a_skipped_batch_neither_the_optimizer_nor_the_scheduler_steps():
    calls = []

    def optimizers(module):
        optimizer = sgd(module)
        optimizer.register_step_pre_hook(lambda *_: calls.append(module.global_step))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    fitted = fit(Toy(mlp(), regression(nan_in=[1, 4]), optimizer=optimizers), AmpGuard(), precision="32-true")
    assert calls == [0, 2, 3, 5]
    assert fitted.lr_scheduler_configs[0].scheduler.last_epoch == 4


def test_the_users_scaler_keeps_its_settings_and_shows_the_scale():
    scaler, guard = torch.amp.GradScaler(DEVICE.type, 2.0**10, backoff_factor=0.125, growth_interval=3), LossScaling()
    fitted = fit(one_weight([1, 100, 1, 1]), guard, plugins=[mixed_precision(scaler)])
    assert fitted.precision_plugin.scaler is scaler
    assert [scale for _, scale in guard.scale_history] == [1024, 128, 256]
    assert scaler.get_scale() == 256
    assert "step" not in vars(scaler)


def test_hooks_see_each_batchs_gradients_once_and_finite():
    seen = []

    class Hook(L.Callback):
        def on_after_backward(self, trainer, module):
            seen.append(module.net.weight.grad.item() / trainer.precision_plugin.scaler.get_scale())

    fit(one_weight([1, 4096, torch.nan, 2]), AmpGuard(), Hook())
    assert seen == [1, 4096, 2]


def test_a_hook_that_corrupts_the_gradients_is_still_caught_by_the_scaler():
    class Corrupt(L.Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 1:
                module.net.weight.grad.fill_(torch.nan)

    model = one_weight([1, 2, 4])
    fit(model, AmpGuard(), Corrupt())
    assert model.net.weight.item() == -5


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_an_unguarded_checkpoints_scale_is_picked_up(tmp_path, precision):
    fit(one_weight([1, 1]), scale=8.0).save_checkpoint(tmp_path / "unguarded.ckpt")
    guard = AmpGuard(init_scale=2048)
    plugins = {"plugins": [mixed_precision()]} if precision == "16-mixed" else {}
    trainer(guard, max_epochs=2, precision=precision, **plugins).fit(
        one_weight([1, 1]), ckpt_path=tmp_path / "unguarded.ckpt"
    )
    assert guard.scale_history == [(2, 8.0)]


def test_without_replays_an_overflow_costs_its_batch_as_without_the_guard():
    guard, model = AmpGuard(replay=False), one_weight([1, 64, 64])
    fit(model, guard)
    assert (guard.incidents, guard.status.skipped_batches, model.net.weight.item()) == ([], 1, -65)


def test_a_diverging_run_ends_with_advice_about_the_learning_rate():
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)), nn.Linear(4, 2))
    model = Toy(net, regression(200), optimizer=lambda m: torch.optim.SGD(m.parameters(), lr=3.0))
    with pytest.raises(NumericsError, match="learning rate"):
        fit(model, AmpGuard())


def test_settings_for_a_scale_that_does_not_exist_warn():
    with pytest.warns(UserWarning, match="has no loss scale"):
        fit(one_weight([1]), LossScaling(init_scale=8), precision="bf16-mixed")
