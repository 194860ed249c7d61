"""Healthy models and optimizers with habits that a careless guard would break."""

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, MasterWeights
from tests.toys import DEVICE, Apply, Toy, assert_same_state, fit, loader, mlp, regression, summary, trainer


class Lookout(torch.optim.Optimizer):
    """Takes its gradient a little way off, as SAM does, if ``distance`` is not zero."""

    def __init__(self, params, distance):
        super().__init__(params, {})
        self.distance = distance

    @torch.no_grad()
    def step(self, closure):
        weights = self.param_groups[0]["params"]
        for weight in weights if self.distance else ():
            weight += self.distance
        loss = closure()
        for weight in weights:
            weight -= self.distance + 0.1 * weight.grad + 0.01 * weight
        return loss


class Manual(Toy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.optimizers().step(lambda: torch.enable_grad()(lambda: self.manual_backward(self.loss(batch)))())


@pytest.mark.parametrize("kind", [Toy, Manual])
def test_an_optimizer_that_moves_the_weights_before_its_closure_is_unchanged(kind):
    guarded, unguarded = (
        kind(mlp(), regression(), optimizer=lambda m: Lookout(m.parameters(), 0.05)) for _ in range(2)
    )
    fit(guarded, AmpGuard(), precision="32-true")
    fit(unguarded, precision="32-true")
    assert_same_state(guarded, unguarded)


@pytest.mark.parametrize("kind", [Toy, Manual])
@pytest.mark.parametrize("distance", [0, 0.05])
def test_such_an_optimizer_survives_a_bad_batch(kind, distance):
    def make(batches):
        return kind(mlp(), batches, optimizer=lambda module: Lookout(module.parameters(), distance))

    guarded, clean = make(regression(nan_in=[5])), make(regression()[:5])
    fit(guarded, AmpGuard(), precision="32-true")
    fit(clean, precision="32-true")
    decay = 0.99 if distance else 1  # once it has moved the weights, its step must be finished
    torch.testing.assert_close(guarded.net[0].weight, decay * clean.net[0].weight, atol=1e-3 * bool(distance), rtol=0)


def test_with_masters_such_an_optimizer_gets_the_gradient_at_its_own_weights():
    def make():
        return Toy(mlp(), regression(), optimizer=lambda module: Lookout(module.parameters(), 0.2))

    guarded, exact = make(), make()
    fit(guarded, MasterWeights(), precision="16-true")
    fit(exact, precision="32-true")
    torch.testing.assert_close(guarded.net[0].weight.float(), exact.net[0].weight, atol=2e-3, rtol=0)


def test_new_tensors_of_a_true_half_step_are_half():
    guard = AmpGuard()
    scatter = Apply(lambda x: torch.zeros(x.shape, device=DEVICE).index_add_(0, torch.arange(len(x), device=DEVICE), x))
    fit(Toy(mlp(scatter), regression()), guard, precision="16-true")
    assert guard.incidents == []


def test_clipping_scaled_gradients_that_lightning_does_not_scale_warns():
    class Clips(Toy):
        def on_after_backward(self):
            nn.utils.clip_grad_value_(self.parameters(), 1.0)

    with pytest.warns(UserWarning, match="Move the code to on_before_optimizer_step"):
        fit(Clips(mlp(), regression(2)), AmpGuard(), precision="16-true")


def test_a_list_of_weights_does_not_undo_an_update_that_has_landed():
    class TwoNets(Manual):
        def training_step(self, batch):
            for optimizer, net, factor in zip(self.optimizers(), self.net, (1, 1e3), strict=True):
                optimizer.zero_grad()
                self.manual_backward(factor * F.mse_loss(net(batch[0]), batch[1]))
                optimizer.step()

    nets = nn.ModuleList([mlp(), mlp()])
    guard = AmpGuard()
    model = TwoNets(nets, regression(1), optimizer=lambda m: [torch.optim.Adam(n.parameters(), 0.01) for n in m.net])
    model.first_weights = list(nets[0].parameters())
    fit(model, guard)
    assert guard.status.retried_steps == 1
    assert (nets[0][2].bias - mlp()[2].bias).abs().tolist() == pytest.approx([0.01, 0.01], rel=1e-3)


def test_a_second_stream_of_batches_is_replayed_too():
    def make():
        model = Toy(mlp(), regression(4), loss=lambda m, batch: m.net(next(m.stream)[0]).float().square().mean())
        model.stream = iter(loader([[x.to(DEVICE)] for x, _ in regression(4, nan_in=[2], seed=2)]))
        return model

    guard, model = AmpGuard(), make()
    stream = model.stream
    assert fit(model, guard, scale=2.0**24).global_step == 4
    assert summary(guard) == [(2, "data", "net.0", "skipped")]
    assert "next(self.stream)" in guard.incidents[0].message
    assert model.stream is stream


def test_a_learning_rate_set_in_the_step_is_set_once():
    def loss(module, batch):
        module.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
        return F.mse_loss(module.net(batch[0]), batch[1])

    fitted = fit(Toy(mlp(), regression(2), loss=loss), AmpGuard(), scale=2.0**24)
    assert fitted.optimizers[0].param_groups[0]["lr"] == 1e-2 / 4


@pytest.mark.parametrize(
    ("function", "precision"),
    [
        (lambda x: torch.func.jvp(lambda y: y * x, (x,), (x,))[1], "16-mixed"),
        (lambda x: x.cumprod(1) + x.prod(), "32-true"),
    ],
)
def test_ops_that_behave_differently_under_a_dispatch_mode_are_unchanged(function, precision):
    guarded, unguarded = (Toy(mlp(Apply(function)), regression()) for _ in range(2))
    fit(guarded, AmpGuard(), precision=precision)
    fit(unguarded, precision=precision)
    assert_same_state(guarded, unguarded)


def test_an_optimizer_finds_norm_layers_by_type_and_reads_the_weights_own_attributes():
    found = []

    def optimizer(module):
        found.extend(m for m in module.modules() if type(m) is nn.LayerNorm)
        module.net[0].weight.lr_factor = 2
        made = torch.optim.SGD(module.parameters())
        made.register_step_pre_hook(lambda *_: found.append(made.param_groups[0]["params"][0].lr_factor))
        return made

    model = Toy(mlp(nn.LayerNorm(16)), regression(1), optimizer=optimizer)
    fit(model, MasterWeights(), precision="bf16-true")
    assert found == [model.net[1], 2]


def test_a_skipped_batch_does_not_log_the_values_of_the_one_before(tmp_path):
    steps = []

    class Steps(CSVLogger):
        def log_metrics(self, metrics, step=None):
            steps.extend([step] * ("loss_step" in metrics))

    fit(Toy(mlp(), regression(3, nan_in=[1])), AmpGuard(), logger=Steps(tmp_path), log_every_n_steps=1)
    assert steps == [0, 2]


def test_predictions_that_are_padded_with_nan_are_no_incident():
    class Pads(L.LightningModule):
        def predict_step(self, batch):
            return F.pad(batch[0], (0, 1), value=torch.nan)

    guard = AmpGuard()
    predicted = torch.cat(trainer(guard).predict(Pads(), loader(regression(2))))
    assert guard.incidents == []
    assert predicted[:, -1].isnan().all()
