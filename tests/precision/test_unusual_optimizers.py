"""Optimizers that wrap another or move the weights outside their step, and weights that share their memory."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn, optim

from amp_recipes import AmpGuard, Guard
from amp_recipes.precision.masters.optimizer_state import loading_whole
from tests.toys import DEVICE, Toy, fit, mlp, regression


class Wrapper(optim.Optimizer):
    """Like timm's Lookahead, it shares the groups of the optimizer that it holds, and skips `Optimizer.__init__`."""

    def __init__(self, weights):
        self.inner = optim.AdamW(weights)
        self.param_groups = self.inner.param_groups
        self.defaults = self.inner.defaults
        self.state = defaultdict(dict)

    def step(self, closure=None):
        return self.inner.step(closure)

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class ScheduleFree(optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for weight in self.param_groups[0]["params"]:
            fast = self.state[weight].setdefault("fast", weight.clone())
            weight.lerp_(fast.lerp_(weight - weight.grad.sign().lerp(weight.grad, 0.5), 0.01), 0.5)
        return loss

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.lerp_(state["fast"], -0.1)


def train(model, optimizer, steps, *, guarded=True):
    guard = Guard(model, dtype=torch.bfloat16) if guarded else None
    for x, y in regression(steps):
        optimizer.zero_grad()

        def forward_backward(x=x, y=y):
            (model(x.to(DEVICE, torch.bfloat16)).float() - y.to(DEVICE)).square().mean().backward()

        guard.run(forward_backward) if guard else forward_backward()
        guard.scaler.step(optimizer) if guard else optimizer.step()
    if guard:
        guard.close()


def test_a_wrapped_optimizer_saves_its_state_and_goes_on_from_it():
    model = mlp().to(DEVICE, torch.bfloat16)
    train(model, first := Wrapper(model.parameters()), 3)
    with loading_whole(second := Wrapper(model.parameters())):
        second.load_state_dict(copy.deepcopy(first.state_dict()))
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    train(model, second, 2)
    assert [int(state["step"]) for state in second.state_dict()["state"].values()] == [5] * 4


def test_a_schedule_free_optimizer_trains_and_evaluates_as_without_the_guard(caplog):
    def weights(guarded):
        model = mlp().to(DEVICE, torch.bfloat16)
        train(model, optimizer := ScheduleFree(model.parameters()), 3, guarded=guarded)
        optimizer.eval()
        return list(model.parameters())

    assert all(map(torch.equal, weights(True), weights(False)))
    assert "ScheduleFree also moves the weights outside its step" in caplog.text


@pytest.mark.cpu_only("one device is enough")
def test_a_schedule_free_optimizer_gets_bf16_gradients_after_a_long_accumulation():
    model = Toy(mlp(), regression(80), optimizer=lambda toy: ScheduleFree(toy.parameters()))
    fit(model, guard := AmpGuard(), precision="bf16-true", accumulate_grad_batches=40)
    assert guard.incidents == [] and not torch.equal(model.net[0].weight, mlp()[0].weight.bfloat16())


def test_weights_that_share_their_memory_each_get_their_update():
    def tied(guarded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)).to(DEVICE, torch.bfloat16)
        model[1].weight = nn.Parameter(model[0].weight.t())
        model.register_forward_hook(lambda _, __, output: output[:, :2])
        train(model, optim.SGD(model.parameters(), 0.1, foreach=False), 3, guarded=guarded)
        return model[0].weight

    assert torch.equal(tied(True), tied(False))


def test_a_second_moment_that_an_optimizer_never_uses_is_left_alone():
    model = mlp().to(DEVICE)
    optimizer = optim.SGD([{"params": model.parameters(), "eps": 1e-8}], 0.1)
    for weight in model.parameters():
        optimizer.state[weight].update(exp_avg=torch.rand_like(weight) / 3, exp_avg_sq=torch.zeros_like(weight))
    with Guard(model, dtype=torch.float32) as guard:
        guard.run(lambda: model(torch.ones(4, device=DEVICE)).sum().backward())
        optimizer.step()
    assert guard.incidents == [] and not any(state["exp_avg_sq"].any() for state in optimizer.state.values())
