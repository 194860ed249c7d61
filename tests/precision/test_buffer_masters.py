"""Buffers keep their fp32 values while Lightning moves the model, which on an accelerator replaces them."""

import lightning as L
import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, remove_pins
from tests.toys import Toy, fit, mlp, regression, summary, trainer

EXACT = torch.tensor([1.0001, 0.333333, 1e5, 1e-9])


class Table(nn.Module):
    def __init__(self, *, used=False, persistent=True):
        super().__init__()
        self.register_buffer("table", EXACT.clone(), persistent=persistent)
        self.used = used

    def forward(self, x):
        return x * (self.table[2] / 1e5).to(x.dtype) if self.used else x


class Look(L.Callback):
    def on_train_end(self, trainer, module):
        self.table, self.state = module.net[1].table.cpu().clone(), trainer.strategy.lightning_module_state_dict()


def toy(**options):
    return Toy(mlp(Table(**options), nn.LayerNorm(16)), regression(3))


@pytest.mark.parametrize("pins", [[], ["net.1"]])
def test_a_checkpoint_holds_the_exact_buffer_during_the_run_and_after_it(tmp_path, pins):
    model = toy()
    fitted = fit(model, AmpGuard(fp32_modules=pins), look := Look(), precision="16-true")
    fitted.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"]
    assert torch.equal(look.state["net.1.table"], EXACT) and torch.equal(saved["net.1.table"], EXACT)
    remove_pins(model)
    assert (model.net[1].table.dtype, model.net[1].table.device.type) == (torch.float16, "cpu")


@pytest.mark.parametrize("persistent", [True, False])
def test_a_pin_brings_back_a_buffer_that_fp16_cannot_hold(persistent):
    fit(toy(used=True, persistent=persistent), guard := AmpGuard(init_scale=8.0), look := Look(), precision="16-true")
    assert summary(guard) == [(0, "precision", "net.1", "pinned")]
    assert torch.equal(look.table, EXACT)


@pytest.mark.parametrize("persistent", [True, False])
def test_the_next_run_has_the_exact_buffer_too(persistent):
    model, guard = toy(used=True, persistent=persistent), AmpGuard(init_scale=8.0, fp32_modules=["net.1"])
    for _ in range(2):
        fit(model, guard, look := Look(), precision="16-true")
        assert torch.equal(look.table, EXACT)


def test_a_resumed_half_precision_model_takes_the_buffer_from_the_checkpoint(tmp_path):
    fit(toy(), AmpGuard(), precision="16-true").save_checkpoint(tmp_path / "last.ckpt")
    resumed = trainer(AmpGuard(), look := Look(), precision="16-true", max_epochs=2)
    resumed.fit(toy().half(), ckpt_path=tmp_path / "last.ckpt")
    assert torch.equal(look.state["net.1.table"], EXACT)


def test_a_buffer_that_the_user_replaces_is_saved_as_it_is():
    class Replace(L.Callback):
        def on_train_start(self, trainer, module):
            module.net[1].table = torch.full_like(module.net[1].table, 7)

    fit(toy(), AmpGuard(), Replace(), look := Look(), precision="16-true")
    assert look.state["net.1.table"].tolist() == 4 * [7]


@pytest.mark.simulated
def test_a_checkpoint_with_masters_is_all_on_the_host():
    fit(toy(), AmpGuard(fp32_modules=["net.0"]), look := Look(), precision="16-true")
    assert {tensor.device.type for tensor in look.state.values()} == {"cpu"}


def test_a_trial_in_fp32_leaves_a_buffer_that_each_step_replaces_in_half_precision():
    class Averaging(Table):
        def forward(self, x):
            self.table = 0.5 * self.table.clamp(max=1) + x.detach().mean().to(self.table.dtype)
            return x

    tables = []
    for batches in (regression(3, nan_in=[1]), regression(3)[::2]):
        fit(Toy(mlp(Averaging()), batches), AmpGuard(init_scale=8.0), look := Look(), precision="16-true")
        tables.append(look.table)
    torch.testing.assert_close(*tables, rtol=0, atol=0)
