"""Ops that assert on their values: an ordinary error on a CPU, and the end of the device on CUDA."""

import traceback

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn import functional as F

from amp_recipes import AmpGuard, Guard, diagnose
from amp_recipes.torch_hooks.device_asserts import keeping_first_error, ordinary_errors
from tests import simulated
from tests.toys import DEVICE, Toy, assert_same_state, fit, mlp, overflowing_mlp, regression, summary, trainer


def sampled(module, batch, samples=1):
    logits = module.net(batch[0]).float()
    actions = torch.multinomial(logits.softmax(-1), samples, replacement=True)
    return -logits.log_softmax(-1).gather(1, actions).mean()


def bce(module, batch):
    logits = module.net(batch[0])
    with torch.autocast(logits.device.type, enabled=False):
        return F.binary_cross_entropy(logits.float().sigmoid(), batch[1].float().sigmoid())


def categorical(module, batch):
    policy = torch.distributions.Categorical(logits=module.net(batch[0]).float())
    return -policy.log_prob(policy.sample()).mean()


each_loss = pytest.mark.parametrize("loss", [sampled, lambda m, batch: sampled(m, batch, 3), bce, categorical])


@each_loss
def test_an_overflow_that_reaches_an_assert_is_pinned(loss):
    fit(Toy(overflowing_mlp(), regression(3), loss=loss), guard := AmpGuard())
    assert summary(guard) == [(0, "precision", "net.0", "pinned")]


@each_loss
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true"])
def test_nan_data_that_reaches_an_assert_is_skipped(loss, precision):
    batches = regression(5, nan_in=[1, 3])
    fit(model := Toy(mlp(nn.BatchNorm1d(16)), batches, loss=loss), guard := AmpGuard(), precision=precision)
    fit(clean := Toy(mlp(nn.BatchNorm1d(16)), batches[::2], loss=loss), precision=precision)
    assert [(step, cause, action) for step, cause, _, action in summary(guard)] == [
        (n, "data", "skipped") for n in (1, 3)
    ]
    assert_same_state(model, clean)


def own_check(module, batch):
    if batch[0].isnan().any():
        raise RuntimeError("the user's own")
    return module.net(batch[0]).mean()


@pytest.mark.parametrize("precision", ["16-mixed", "32-true"])
@pytest.mark.parametrize(
    ("loss", "message"), [(own_check, "the user's own"), (lambda m, batch: m.net(batch[0].T), "cannot be multiplied")]
)
def test_other_errors_on_a_batch_with_nan_pass_through(loss, message, precision):
    with pytest.raises(RuntimeError, match=message):
        fit(Toy(mlp(), regression(2, nan_in=[0]), loss=loss), guard := AmpGuard(), precision=precision)
    assert guard.incidents == []


@each_loss
def test_diagnose_names_an_overflow_that_reaches_an_assert(loss):
    model, batch = Toy(overflowing_mlp(), []).to(DEVICE), [field.to(DEVICE) for field in regression(1)[0]]

    def step():
        with torch.autocast(batch[0].device.type, torch.float16):
            return loss(model, batch)

    incident = diagnose(model, step)
    assert (incident.cause, incident.module) == ("precision", "net.0")


CALLS = {
    "one sample": lambda p: torch.multinomial(p, 1),
    "with replacement": lambda p: torch.multinomial(p, 3, True),
    "without replacement": lambda p: p.multinomial(2),
    "multinomial out": lambda p: torch.multinomial(p, 1, out=p.new_empty(0, dtype=torch.long)),
    "input": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
    "target": lambda p: F.binary_cross_entropy(torch.ones_like(p) / 2, p),
    "bce out": lambda p: torch.ops.aten.binary_cross_entropy.out(p, torch.ones_like(p), out=torch.empty_like(p)),
}


@pytest.mark.simulated
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "row", [[0.5, 0.5], [0.0, 1.0], [0.0, 0.0], [0.5, 2.0], [-0.1, 1], [torch.nan, 1], [torch.inf, 1]]
)
def test_the_simulated_device_refuses_what_a_cpu_refuses_and_lives_on(call, row):
    @keeping_first_error
    def result(device):
        torch.manual_seed(0)
        try:
            return CALLS[call](torch.tensor([[0.25, 0.75], row], device=device)).cpu().shape
        except RuntimeError:
            return None

    device = torch.device(DEVICE)
    with ordinary_errors(device):
        with ordinary_errors(device):
            pass
        assert result(device) == result("cpu")
    assert not simulated.is_lost()


@pytest.mark.simulated
def test_the_checks_cost_one_read_for_each_call_and_end_with_the_context():
    @keeping_first_error
    def reads():
        with simulated.counting() as usage:
            F.binary_cross_entropy((ones @ ones).sigmoid(), ones)
        return usage.reads

    ones = torch.ones(2, 2, device=DEVICE)
    before = reads()
    with ordinary_errors(ones.device):
        assert reads() == before + 1
    assert reads() == before


@pytest.mark.simulated
def test_a_guard_reads_nothing_outside_its_steps():
    def reads():
        with simulated.counting() as usage:
            F.binary_cross_entropy(ones, ones)
            ones.multinomial(1)
        return usage.reads

    ones, model = torch.ones(2, 4, device=DEVICE), nn.Linear(4, 1).to(DEVICE)
    unguarded = reads()
    with Guard(model) as guard:
        assert reads() == unguarded
        with pytest.raises(KeyError):
            guard.run(lambda x: {}[model(x)], ones)
        assert reads() == unguarded


@pytest.mark.simulated
def test_nothing_is_read_while_a_graph_is_captured(monkeypatch):
    ones = torch.ones(2, 2, device=DEVICE)
    with simulated.counting() as unchecked:
        ones.multinomial(1)
    monkeypatch.setattr(
        torch.get_device_module(ones.device), "is_current_stream_capturing", lambda: True, raising=False
    )
    with ordinary_errors(ones.device), simulated.counting() as checked:
        keeping_first_error(ones.multinomial)(1)
    assert checked.reads == unchecked.reads


@pytest.mark.simulated
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("when", ["forward", "backward", "update", "replay", "behind another error"])
def test_a_lost_simulated_device_ends_the_run_with_the_users_error_and_advice(when, precision):
    def lose(moment):
        if moment == when and model.global_step == 1:
            simulated.lose_device()
            if when == "behind another error":
                raise KeyError("the user's own")
            torch.ones(1, device=DEVICE).item()

    def loss(module, batch):
        lose("replay" if guard.replaying else "forward")
        lose("behind another error")
        outputs = module.net(batch[0])
        outputs.register_hook(lambda _: lose("backward"))
        return F.mse_loss(outputs, batch[1])

    guard, told = AmpGuard(), []
    model = Toy(overflowing_mlp(), regression(3, nan_in=[1] * (when == "replay")), loss=loss)
    later = LambdaCallback(
        on_before_optimizer_step=lambda *_: lose("update"), on_exception=lambda *args: told.append(args[-1])
    )
    run = trainer(guard, later, precision=precision)
    with pytest.raises((RuntimeError, KeyError)):  # Lightning's own teardown may raise again
        run.fit(model)
    (error,) = told
    assert "lose" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    assert ["CUDA_LAUNCH_BLOCKING=1" in note for note in error.__notes__] == [True]
    assert guard.status.loss_scale > 1
    assert "training_step" not in vars(run.strategy)
