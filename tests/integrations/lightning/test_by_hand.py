"""Manual optimization that goes round Lightning: the scaler's own calls, bare backward passes, unwrapped optimizers."""

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard
from tests.distributed.two_ranks import agreed, train
from tests.integrations.lightning.models import PIN, CountUpdates, Net, assert_same, fit, make_batches, story


def by_recipe(model, loss, optimizer, scaler):
    model.manual_backward(loss)
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    scaler.step(optimizer)
    scaler.update()


def scaled_by_hand(model, loss, optimizer, scaler):
    scaler.scale(loss / 2).backward(retain_graph=True)
    scaler.scale(loss / 2).backward()
    scaler.step(optimizer)
    scaler.update()


def unscaled_and_stepped_directly(model, loss, optimizer, scaler):
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    optimizer.step()
    scaler.update()


def bare(model, loss, optimizer, scaler):
    loss.backward()
    optimizer.step()


def bare_with_closure(model, loss, optimizer, scaler):
    optimizer.step(loss.backward)


def set_by_hand(model, loss, optimizer, scaler):
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient
    optimizer.step()


def scaled_and_set_by_hand(model, loss, optimizer, scaler):
    weights = list(model.parameters())
    for weight, gradient in zip(weights, torch.autograd.grad(scaler.scale(loss), weights), strict=True):
        weight.grad = gradient
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(weights, 0.05)
    scaler.step(optimizer)
    scaler.update()


each_way = pytest.mark.parametrize(
    "way", [by_recipe, scaled_by_hand, unscaled_and_stepped_directly, bare, bare_with_closure]
)


class Own(Net):
    def __init__(self, way, *, wrapped=False, **options):
        super().__init__(**options)
        self.automatic_optimization = False
        self.way, self.wrapped = way, wrapped

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=self.wrapped)
        optimizer.zero_grad()
        self.way(self, self.loss(batch), optimizer, getattr(self.trainer.precision_plugin, "scaler", None))

    def on_fit_start(self):
        if (scaler := getattr(self.trainer.precision_plugin, "scaler", None)) is not None:
            scaler.set_growth_interval(2)

    def on_train_end(self):
        if (scaler := getattr(self.trainer.precision_plugin, "scaler", None)) is not None:
            self.register_buffer("scale", torch.tensor(scaler.get_scale()))


@each_way
def test_a_healthy_run_and_its_scale_are_unchanged(way):
    state = fit(Own(way), make_batches(), guard := AmpGuard(growth_interval=2))
    assert guard.incidents == []
    assert_same(state, fit(Own(way), make_batches()))


@each_way
def test_a_bad_batch_steps_nothing_and_a_retried_one_steps_once(way):
    guard, counter = AmpGuard(growth_interval=2), CountUpdates()
    state = fit(Own(way), make_batches({1: "nan", 2: "glitch", 3: "root"}), guard, counter)
    assert [action for _, _, action in story(guard)] == ["skipped", "retried", "skipped"]
    assert counter.updates == [[1], [0], [1], [0], [1]]
    assert_same(state, fit(Own(way), make_batches(without=[1, 3])))


@each_way
def test_an_overflow_and_a_high_scale_cost_no_update(way):
    guard, counter = AmpGuard(init_scale=2**30), CountUpdates()
    fit(Own(way), make_batches({2: "overflow"}), guard, counter)
    assert (guard.fp32_modules, counter.updates) == (PIN, [[1]] * 5)


@pytest.mark.parametrize("way", [set_by_hand, scaled_and_set_by_hand])
def test_gradients_that_are_set_by_hand_are_applied_only_if_finite(way):
    assert_same(fit(Own(way), make_batches(), AmpGuard(growth_interval=2)), fit(Own(way), make_batches()))
    fit(Own(way), make_batches({1: "nan"}), AmpGuard(), counter := CountUpdates())
    assert counter.updates == [[1], [0], [1], [1], [1]]


def test_the_recipe_works_with_lightnings_wrapper_too():
    state = fit(Own(by_recipe, wrapped=True), make_batches({1: "nan"}), AmpGuard(growth_interval=2))
    assert_same(state, fit(Own(by_recipe), make_batches(without=[1])))


def test_an_unwrapped_optimizer_steps_the_masters():
    state = fit(Own(bare), make_batches({1: "nan"}), AmpGuard(), precision="16-true")
    exact = fit(Own(bare), make_batches(without=[1]), precision="32-true")
    torch.testing.assert_close(state, exact, rtol=0, atol=1e-3, check_dtype=False)


class WithProbe(Own):
    """The Trainer knows nothing of the probe's optimizer, which may run on the first rank alone."""

    def __init__(self):
        super().__init__(by_recipe)
        self.probe = [torch.ones(4, requires_grad=True)]
        self.for_probe = torch.optim.Adam(self.probe)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.for_probe, 0.5)

    def training_step(self, batch, batch_idx):
        if self.global_rank == 0:
            self.for_probe.zero_grad()
            (batch["x"].cpu() * self.probe[0]).square().mean().backward()
            self.for_probe.step()
        super().training_step(batch, batch_idx)

    def on_train_end(self):
        self.register_buffer("probed", self.probe[0].detach())


def test_an_optimizer_that_the_model_holds_steps_once_for_a_batch():
    state = fit(WithProbe(), make_batches({1: "overflow", 2: "nan"}), AmpGuard())
    assert_same(state["probed"], fit(WithProbe(), make_batches(without=[2]))["probed"])


def test_a_bare_pass_on_one_rank_holds_no_one_up(pair):
    results = pair.run(train, AmpGuard, {1: {1: "overflow"}}, model=WithProbe)
    assert agreed(results).updates == [[1]] * 6
    assert_same(results[0].state["probed"], pair.run(train, model=WithProbe)[0].state["probed"])
