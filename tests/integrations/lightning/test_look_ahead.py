"""Optimizers that move the weights before they call their closure."""

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard
from tests.integrations.lightning.models import PIN, Net, assert_same, fit, make_batches
from tests.integrations.lightning.test_manual_optimization import WithClosure


class Ahead(torch.optim.SGD):
    """It writes through `.data`, and holds its weights across the closure."""

    def __init__(self, weights):
        super().__init__(weights, lr=0.1)

    def step(self, closure):
        weights = list(self.param_groups[0]["params"])
        for weight in weights:
            weight.data.add_(0.25 + self.state[weight].setdefault("speed", torch.zeros_like(weight)))
        loss = closure()
        for weight in weights:
            weight.data.sub_(0.25)
            if weight.grad is not None:
                self.state[weight]["speed"].mul_(0.5).sub_(0.1 * weight.grad)
                weight.data.sub_(0.1 * weight.grad)
        return loss


def model(kind):
    made = kind(optimizer=Ahead)
    made.unused = nn.Linear(2, 2)
    made.register_buffer("calls", torch.tensor(0))
    made.head.register_forward_hook(lambda *_: made.calls.add_(1) and None)
    return made


each_kind = pytest.mark.parametrize("kind", [Net, WithClosure], ids=["automatic", "manual"])


@each_kind
def test_without_masters_the_run_is_unchanged(kind):
    guarded = fit(model(kind), make_batches(), AmpGuard(), precision="bf16-mixed")
    assert_same(guarded, fit(model(kind), make_batches(), precision="bf16-mixed"))


@pytest.mark.parametrize(("kind", "accumulate"), [(Net, 1), (Net, 2), (WithClosure, 1)])
@pytest.mark.parametrize(("precision", "tolerance"), [("16-true", 2e-3), ("bf16-true", 2e-2)])
def test_with_masters_and_a_scale_the_run_follows_fp32(kind, accumulate, precision, tolerance):
    options = {"accumulate_grad_batches": accumulate}
    guard = AmpGuard(init_scale=256) if precision == "16-true" else AmpGuard()
    guarded = fit(model(kind), make_batches(), guard, precision=precision, **options)
    exact = fit(model(kind), make_batches(), precision="32-true", **options)
    torch.testing.assert_close(guarded, exact, rtol=0, atol=tolerance, check_dtype=False)


def test_a_pin_may_come_inside_the_closure():
    batches = make_batches({2: "overflow"})
    guarded = fit(model(Net), batches, guard := AmpGuard(), precision="16-true")
    assert guard.fp32_modules == PIN
    torch.testing.assert_close(
        guarded, fit(model(Net), batches, precision="32-true"), rtol=0, atol=2e-3, check_dtype=False
    )


@each_kind
@pytest.mark.parametrize("precision", ["16-true", "bf16-mixed"])
def test_after_a_bad_first_batch_the_weights_are_back_where_they_were(kind, precision):
    state = fit(kind(optimizer=Ahead), make_batches({0: "nan"}, count=1), AmpGuard(), precision=precision)
    torch.testing.assert_close(state, Net().state_dict(), rtol=0, atol=1e-3, check_dtype=False, check_device=False)


class SharpnessAware(torch.optim.Optimizer):
    """In two halves, around a second backward pass. The optimizer inside makes the update."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.inner = torch.optim.SGD(self.param_groups, lr=0.1, momentum=0.9)

    def climb(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["start"] = weight.data.clone()
            weight.data.add_(weight.grad)
        self.zero_grad()

    def descend(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.copy_(self.state[weight].pop("start"))
        self.inner.step()
        self.zero_grad()


class InTwoHalves(Net):
    def __init__(self):
        super().__init__(optimizer=SharpnessAware)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        self.optimizers().optimizer.climb()
        self.manual_backward(self.loss(batch))
        self.optimizers().optimizer.descend()


def test_an_optimizer_inside_another_steps_once_and_on_good_gradients():
    state = fit(InTwoHalves(), make_batches({1: "nan", 3: "glitch"}), AmpGuard(), precision="bf16-mixed")
    assert_same(state, fit(InTwoHalves(), make_batches(without=[1]), precision="bf16-mixed"))
