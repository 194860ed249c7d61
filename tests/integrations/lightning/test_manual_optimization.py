from functools import partial

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, NonFiniteCheck, NumericsError
from tests.integrations.lightning.models import (
    PIN,
    ByHand,
    CountUpdates,
    Net,
    PinAt,
    TwoOptimizers,
    assert_same,
    each_guard,
    each_pinning_guard,
    fit,
    loader,
    make_batch,
    make_batches,
    make_trainer,
    story,
)

toggled_or_not = pytest.mark.parametrize("toggle", [False, True], ids=["plain", "toggled"])


def with_second(fault, at=2):
    """Batches of which one fails after the first optimizer has stepped."""
    batches = make_batches()
    batches[at]["second"] = make_batch(at, fault)
    return batches


@each_guard
@toggled_or_not
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_healthy_run_is_unchanged(make_guard, toggle, precision):
    model = partial(TwoOptimizers, toggle=toggle, dropout=0.2, norm=nn.BatchNorm1d)
    assert_same(
        fit(model(), make_batches(), make_guard(), precision=precision),
        fit(model(), make_batches(), precision=precision),
    )


@each_guard
@toggled_or_not
@pytest.mark.parametrize(("fault", "cause"), [("nan", "data"), ("root", "math")])
def test_a_bad_batch_steps_no_optimizer(make_guard, toggle, fault, cause):
    model = partial(TwoOptimizers, toggle=toggle, dropout=0.2, norm=nn.BatchNorm1d)
    guard, counter = make_guard(), CountUpdates()
    state = fit(model(), make_batches({2: fault}), guard, counter)
    assert story(guard) == [(4, cause, "skipped")]
    assert counter.updates[2] == [0, 0]
    assert_same(state, fit(model(), make_batches(without=[2])))


@each_pinning_guard
@toggled_or_not
@pytest.mark.parametrize("fault", ["overflow", "raises"])
def test_an_overflow_before_any_update_is_cured_as_if_pinned_by_hand(make_guard, toggle, fault):
    model, batches = partial(TwoOptimizers, toggle=toggle, dropout=0.2), make_batches({2: fault})
    state = fit(model(), batches, guard := make_guard())
    assert guard.fp32_modules == PIN
    assert_same(state, fit(model(), batches, PinAt(2)))


@toggled_or_not
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize(
    ("fault", "action", "updates"),
    [
        ("overflow", "pinned", [1, 1]),
        ("raises", "pinned", [1, 1]),
        ("glitch", "retried", [1, 1]),
        ("nan", "skipped", [1, 0]),
        ("root", "skipped", [1, 0]),
    ],
)
def test_no_optimizer_steps_twice_when_the_second_half_of_a_step_fails(toggle, precision, fault, action, updates):
    guard, counter, model = AmpGuard(init_scale=1024), CountUpdates(), TwoOptimizers(toggle=toggle)
    trainer = make_trainer(guard, counter, precision=precision)
    trainer.fit(model, loader(with_second(fault)))
    assert [incident.action for incident in guard.incidents] == [action]
    assert counter.updates == [[1, 1], [1, 1], updates, [1, 1], [1, 1]]
    assert trainer.global_step == 10
    assert all(weight.requires_grad and weight.isfinite().all() for weight in model.parameters())


@toggled_or_not
def test_a_retry_of_the_second_half_ends_with_the_weights_of_a_healthy_run(toggle):
    model = partial(TwoOptimizers, toggle=toggle, dropout=0.2)
    assert_same(fit(model(), with_second("glitch"), AmpGuard()), fit(model(), make_batches()))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_scale_that_is_too_high_costs_no_update(precision):
    guard, counter = AmpGuard(init_scale=2**30), CountUpdates()
    state = fit(TwoOptimizers(), make_batches(), guard, counter, precision=precision)
    assert (guard.incidents, counter.updates) == ([], [[1, 1]] * 5)
    fp32 = fit(TwoOptimizers(), make_batches(), precision="32-true")
    torch.testing.assert_close(state, fp32, rtol=0, atol=1e-3, check_dtype=False)


@each_guard
def test_clipping_by_hand_sees_unscaled_gradients(make_guard):
    model = partial(TwoOptimizers, clip=0.05)
    fp32 = fit(model(), make_batches(), precision="32-true")
    torch.testing.assert_close(fit(model(), make_batches(), make_guard()), fp32, rtol=0, atol=1e-4)
    assert not torch.allclose(fit(model(), make_batches())["head.weight"], fp32["head.weight"], rtol=0, atol=1e-3)


class Penalised(TwoOptimizers):
    def loss(self, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self({**batch, "x": x}).sum(), x, create_graph=True)
        return super().loss(batch) + (slope.float().norm(dim=1) - 1).square().mean() / 8


@each_guard
def test_a_gradient_penalty_is_unchanged_and_survives_a_bad_batch(make_guard):
    state = fit(Penalised(), make_batches({1: "nan"}), guard := make_guard())
    assert story(guard) == [(2, "data", "skipped")]
    assert_same(state, fit(Penalised(), make_batches(without=[1])))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_pin_holds_in_both_backward_passes_of_a_gradient_penalty(precision):
    batches = make_batches({1: "overflow"})
    state = fit(Penalised(), batches, guard := AmpGuard(init_scale=1024), precision=precision)
    assert guard.fp32_modules == PIN
    torch.testing.assert_close(
        state, fit(Penalised(), batches, precision="32-true"), rtol=0, atol=2e-3, check_dtype=False
    )


@pytest.mark.parametrize("at", [2, 3])
@pytest.mark.parametrize(("fault", "stand_in"), [("glitch", None), ("nan", "muted"), ("root", "muted")])
def test_accumulation_and_a_scheduler_by_hand_lose_only_the_bad_batch(fault, stand_in, at):
    state = fit(ByHand(), make_batches({at: fault}, count=6), AmpGuard())
    assert_same(state, fit(ByHand(), make_batches({at: stand_in}, count=6)))


class WithClosure(Net):
    def __init__(self, optimizer):
        super().__init__(optimizer=optimizer)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        self.optimizers().step(closure=closure)


@pytest.mark.parametrize("optimizer", [None, partial(torch.optim.LBFGS, max_iter=3)], ids=["sgd", "lbfgs"])
def test_a_step_in_a_closure_skips_and_retries(optimizer):
    state = fit(WithClosure(optimizer), make_batches({1: "nan", 3: "glitch"}), AmpGuard(), precision="32-true")
    assert_same(state, fit(WithClosure(optimizer), make_batches(without=[1]), precision="32-true"))


def test_an_exception_of_half_precision_in_a_closure_is_cured_under_a_profiler():
    fit(WithClosure(None), make_batches({1: "raises"}), guard := AmpGuard(), profiler="simple")
    assert story(guard) == [(1, "precision", "pinned")]


def test_a_stop_in_a_toggled_step_leaves_every_weight_trainable():
    model = TwoOptimizers(toggle=True)
    with pytest.raises(NumericsError):
        fit(model, with_second("raises"), NonFiniteCheck(stop_on_incident=True))
    assert all(weight.requires_grad for weight in model.parameters())


def test_without_replays_a_bad_batch_is_skipped():
    state = fit(TwoOptimizers(), make_batches({2: "nan"}), AmpGuard(replay=False))
    assert_same(state, fit(TwoOptimizers(), make_batches(without=[2])))
