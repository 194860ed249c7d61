"""fp32 masters behind half-precision weights."""

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, Fp32Fallback, MasterWeights, NonFiniteCheck
from tests.toys import Apply, Toy, fit, mlp, regression, summary

HALVED = {
    "16-true": ("16-true", torch.float32),
    "bf16-true": ("bf16-true", torch.float32),
    "half() under 16-mixed": ("16-mixed", torch.float16),
    "half() under 32-true": ("32-true", torch.float16),
    "bfloat16() under bf16-mixed": ("bf16-mixed", torch.bfloat16),
}
OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9),
    "AdamW": lambda p: torch.optim.AdamW(p, 1e-3),
    "fused Adam": lambda p: torch.optim.Adam(p, 1e-3, fused=True),
    "foreach RMSprop": lambda p: torch.optim.RMSprop(p, 1e-4, foreach=True),
    "Adagrad": lambda p: torch.optim.Adagrad(p, 1e-3),
    "Adafactor": lambda p: torch.optim.Adafactor(p, 1e-3),
}


def saved_weights(fitted, tmp_path):
    fitted.save_checkpoint(tmp_path / "last.ckpt")
    return torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]


def distance_from_fp32(make, tmp_path, precision, dtype, **options):
    """How far the guarded run ends from the fp32 run, as a share of the way that the latter went."""
    start, reference = (make().to(dtype).float() for _ in range(2))
    fit(reference, precision="32-true", **options)
    ended = saved_weights(fit(make().to(dtype), AmpGuard(), precision=precision, **options), tmp_path)
    ours, exact, first = (
        torch.cat([state[name].float().flatten() for name, _ in start.named_parameters()])
        for state in (ended, reference.state_dict(), start.state_dict())
    )
    return (ours - exact).norm() / (exact - first).norm()


def smooth(**options):
    torch.manual_seed(0)
    return Toy(
        nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 2)), regression(12), **options
    )


@pytest.mark.parametrize("how", HALVED)
def test_updates_too_small_for_half_precision_add_up(tmp_path, how):
    def make():
        return smooth(optimizer=lambda module: torch.optim.Adam(module.parameters(), lr=1e-5))

    assert distance_from_fp32(make, tmp_path, *HALVED[how], gradient_clip_val=0.1) < 0.05


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("how", ["16-true", "half() under 16-mixed"])
def test_any_optimizer_follows_fp32(tmp_path, name, how):
    def groups(module):
        return [{"params": module.net[0].parameters()}, {"params": module.net[1:].parameters(), "weight_decay": 0.1}]

    def make():
        return smooth(optimizer=lambda module: OPTIMIZERS[name](groups(module)))

    assert distance_from_fp32(make, tmp_path, *HALVED[how]) < 0.05


def test_an_optimizer_that_evaluates_again_sees_its_new_weights():
    batches = regression(1)
    model = Toy(nn.Linear(4, 2), batches, optimizer=lambda module: torch.optim.LBFGS(module.parameters()))
    fit(model, MasterWeights(), precision="bf16-true")
    assert F.mse_loss(model.float().net(batches[0][0]), batches[0][1]) < 1e-3


def test_the_step_is_half_and_the_update_is_fp32():
    seen = {}

    def loss(module, batch):
        hidden = module.net[:2](batch[0])
        value = F.mse_loss(module.net[2:](hidden), batch[1])
        seen["step"] = (module.net[0].weight.dtype, module.net[1].weight.dtype, hidden.dtype, value.dtype)
        return value

    class Look(L.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            weights = [*module.parameters(), *optimizer.param_groups[0]["params"]]
            seen["update"] = {tensor.dtype for weight in weights for tensor in (weight, weight.grad)}
            seen["reference"] = (half_weight.dtype, half_weight.grad.dtype)

    model = smooth(loss=loss)
    half_weight = model.net[0].weight
    fitted = fit(model, MasterWeights(), Look(), precision="16-true")
    assert seen["step"] == (torch.float16, torch.float32, torch.float16, torch.float32)
    assert (seen["update"], seen["reference"]) == ({torch.float32}, (torch.float32, torch.float32))
    assert fitted.optimizers[0].state[half_weight]["exp_avg"].dtype == torch.float32
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


@pytest.mark.parametrize("weights_only", [False, True])
def test_masters_start_from_the_fp32_values_and_are_what_a_checkpoint_holds(tmp_path, weights_only):
    model = smooth(optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
    model.net[3].requires_grad_(False)
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, save_weights_only=weights_only)
    fit(model, MasterWeights(), saver, precision="16-true", enable_checkpointing=True)
    saved = torch.load(saver.best_model_path, "cpu", weights_only=True)["state_dict"]
    torch.testing.assert_close(dict(saved), dict(smooth().state_dict()), rtol=0, atol=0)


def test_accumulated_gradients_are_summed_in_fp32(tmp_path):
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    model = Toy(
        net,
        512 * [torch.tensor([0.01 * 512])],
        loss=lambda module, x: module.net(x).float().sum(),
        optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1.0),
    )
    fitted = fit(model, MasterWeights(), precision="bf16-true", accumulate_grad_batches=512)
    assert saved_weights(fitted, tmp_path)["net.weight"].item() == pytest.approx(-5.12, rel=4e-3)


def test_tied_weights_and_layers_unfrozen_later_follow_fp32(tmp_path):
    class Late(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 4:
                self.trainer.optimizers[0].add_param_group({"params": self.net[0].requires_grad_().parameters()})

    def make():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))
        net[2].weight = net[1].weight
        return Late(net, regression(12), optimizer=lambda module: torch.optim.Adam(module.net[1:].parameters(), 1e-4))

    assert distance_from_fp32(make, tmp_path, *HALVED["16-true"]) < 0.05


def test_the_masters_follow_what_the_user_writes_to_the_weights(tmp_path):
    class Prune(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 5:
                module.net[0].weight.data[0] = 7

    model = smooth(optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=0.0))
    saved = saved_weights(fit(model, MasterWeights(), Prune(), precision="16-true"), tmp_path)["net.0.weight"]
    assert saved[0].tolist() == 4 * [7]
    assert torch.equal(saved[1:], smooth().net[0].weight[1:])


def test_a_model_that_is_halved_in_a_hook_gets_masters():
    class Halved(Toy):
        def on_train_start(self):
            self.half()

    model, guard = Halved(mlp(), regression()), AmpGuard()
    fit(model, guard, precision="32-true")
    assert guard.incidents == []
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_frozen_half_precision_teacher_leaves_an_fp32_run_as_it_is():
    def make():
        model = smooth(loss=lambda m, batch: F.mse_loss(m.net(batch[0]), m.teacher(batch[0].half()).float()))
        model.teacher = mlp(nn.LayerNorm(16)).half().requires_grad_(False)
        return model

    guarded, unguarded = make(), make()
    fit(guarded, AmpGuard(), precision="32-true")
    fit(unguarded, precision="32-true")
    assert torch.equal(guarded.net[0].weight, unguarded.net[0].weight)


@pytest.mark.parametrize("guard", [AmpGuard, Fp32Fallback])
def test_a_pin_among_half_weights_takes_a_batch_that_fp16_cannot_hold(guard):
    batches, guard = regression(), guard()
    batches[3][0][0, 0] = 9e5
    model = Toy(mlp(nn.LayerNorm(16)), batches, optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.01, momentum=0.9))
    fit(model, guard, precision="16-true")
    assert summary(guard) == [(3, "precision", "net.0", "pinned")]


def test_a_pinned_layer_follows_fp32_too(tmp_path):
    def make():
        net = mlp(Apply(lambda x: 1e6 * x), nn.LayerNorm(16))
        return Toy(net, regression(12), optimizer=lambda module: torch.optim.SGD(module.parameters(), lr=1e-4))

    assert distance_from_fp32(make, tmp_path, *HALVED["16-true"]) < 0.05


def test_fp16_weights_under_a_scaler_without_masters_are_refused():
    with pytest.raises(ValueError, match=r"Add MasterWeights\(\)"):
        fit(smooth().half(), NonFiniteCheck())


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["AdamW", "fused Adam"])
def test_masters_follow_fp32_on_cuda(tmp_path, name):
    def make():
        return smooth(optimizer=lambda module: OPTIMIZERS[name](module.parameters()))

    assert distance_from_fp32(make, tmp_path, *HALVED["16-true"], accelerator="cuda") < 0.05
