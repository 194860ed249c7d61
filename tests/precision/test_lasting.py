"""What a pin does once its run is over, and how it comes off."""

import copy
import pickle

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, Guard, keep_in_fp32, remove_pins
from amp_recipes.precision.pins.modes import pins_of
from tests.toys import DEVICE, Toy, assert_same_state, fit, mlp, overflowing_mlp, regression

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
STEEPNESS = 2000.0


def fp16():
    return torch.autocast(DEVICE.type, torch.float16)


def steep():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    net[0].weight.data *= STEEPNESS
    return net.to(DEVICE)


def derivative(net, order):
    x = (torch.linspace(-1, 1, 9)[:, None] / STEEPNESS).to(DEVICE).requires_grad_()
    value = net(x)
    for _ in range(order):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    return value / STEEPNESS**order


@pytest.mark.parametrize("order", [2, 3])
def test_a_pin_keeps_a_derivative_that_is_taken_under_autocast(order):
    with fp16():
        assert not derivative(steep(), order).isfinite().all()
        found = derivative(keep_in_fp32(steep(), [""]), order)
        assert torch.is_autocast_enabled(DEVICE.type)
    torch.testing.assert_close(found, derivative(steep(), order))


def test_the_pin_that_cured_an_inner_derivative_goes_on_curing_it():
    def step():
        with fp16():
            loss = derivative(net, 2).square().mean()
        guard.scaler.scale(loss).backward()
        return loss

    with Guard(net := steep(), init_scale=1) as guard:
        cured = guard.run(step)
    assert guard.fp32_modules == {"0": "all"}
    with fp16():
        torch.testing.assert_close(derivative(net, 2).square().mean(), cured, rtol=1e-2, atol=0)


def gram(out):
    return ((1e3 * out) @ (1e3 * out).T).mean() * 1e-6


def test_the_pin_of_a_lightning_step_lasts():
    model = Toy(mlp(), regression(1), loss=lambda model, batch: gram(model.net(batch[0])))
    fit(model, guard := AmpGuard())
    assert guard.fp32_modules == pins_of(model) == {"": "own"}
    assert "outside the model" not in guard.incidents[0].message
    batch = [each.to(DEVICE) for each in regression(1)[0]]
    model.log = lambda *args, **kwargs: None  # it has no Trainer
    exact = model.to(DEVICE).training_step(batch, 0)
    with fp16():
        torch.testing.assert_close(model.training_step(batch, 0), exact, rtol=1e-2, atol=0)
        assert not remove_pins(model).training_step(batch, 0).isfinite()


def test_the_pin_of_a_loss_outside_the_model_comes_with_the_change_that_replaces_it():
    def loss(x):
        with guard.autocast():
            return gram(net(x))

    with Guard(net := mlp().to(DEVICE)) as guard:
        cured = guard.evaluate(loss, X.to(DEVICE))
    assert "enabled=False), and call .float()" in guard.incidents[0].message
    with fp16():
        out = net(X.to(DEVICE))
        assert not gram(out).isfinite()
        with torch.autocast(DEVICE.type, enabled=False):
            torch.testing.assert_close(gram(out.float()), cured, rtol=1e-2, atol=0)


def test_a_model_that_is_made_from_the_class_of_a_pinned_one_is_plain(tmp_path):
    class Sized(Toy):
        def __init__(self, width=2):
            super().__init__(overflowing_mlp(), regression(1))
            self.save_hyperparameters()

    fit(model := Sized(7), AmpGuard(), precision="16-true").save_checkpoint(tmp_path / "run.ckpt")
    loaded = type(model).load_from_checkpoint(tmp_path / "run.ckpt", map_location="cpu")
    assert (type(loaded), loaded.hparams.width) == (Sized, 7)
    assert loaded.net(X).isfinite().all()


def mixed():
    """In fp16, but for a buffer that its author keeps in fp32."""
    model = mlp(nn.BatchNorm1d(16), nn.Identity()).half().eval()
    model[0].register_buffer("exact", torch.ones(1))
    model[2].register_buffer("table", torch.ones(1).half())
    return model


@pytest.mark.parametrize("pins", [["0"], [""], {"": "own", "2": "all"}, []])
@pytest.mark.parametrize("carry", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("by_guard", [False, True])
def test_removing_the_pins_gives_back_every_class_and_dtype(pins, carry, by_guard):
    model = mixed()
    Guard(model, fp32_modules=pins).close() if by_guard else keep_in_fp32(model, pins)
    model = remove_pins(carry(model))
    assert_same_state(model, mixed())
    for module, plain in zip(model.modules(), mixed().modules(), strict=True):
        assert (type(module), vars(module).keys()) == (type(plain), vars(plain).keys())


def test_the_pins_come_off_a_copy_that_was_made_during_the_run():
    with Guard(model := mlp(nn.LayerNorm(16)).half(), fp32_modules=["0"]):
        twin = copy.deepcopy(model)
    assert_same_state(remove_pins(twin), mlp(nn.LayerNorm(16)).half())


def test_pins_that_were_removed_after_a_cast_follow_that_cast():
    assert_same_state(remove_pins(keep_in_fp32(mlp().half(), ["0"]).float()), mlp().half().float())


def test_the_state_of_a_closed_guard_has_the_exact_pinned_weights():
    with Guard(model := mlp().half(), fp32_modules=["0"]) as guard:
        model[0].weight.data += 1e-6
    assert torch.equal(guard.state_dict()["masters"]["0.weight"], model[0].weight)
