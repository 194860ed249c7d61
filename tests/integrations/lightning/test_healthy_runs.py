"""A healthy run is unchanged, and so is one that a passing fault has hit."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torchmetrics import MeanAbsoluteError

from amp_recipes import AmpGuard, Fp32Fallback, LossScaling, MasterWeights, NonFiniteCheck
from tests.toys import DEVICE, Apply, Glitch, Logged, Toy, assert_same_state, fit, mlp, regression, summary


class Busy(Toy):
    """Has every kind of state that a step may change."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(
            mlp(nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.Dropout(0.3)), regression()
        )
        self.error = MeanAbsoluteError()
        self.teacher = nn.Linear(4, 16).requires_grad_(False)
        self.samples, self.history, self.totals = 0, [], {"loss": torch.zeros((), device=DEVICE)}

    def training_step(self, batch, batch_idx):
        x, y = batch
        x.mul_(1.5)
        self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
        predicted = self.net(x + 0.1 * random.random() + 0.1 * np.random.randn())
        loss = F.mse_loss(predicted, y)
        self.error(predicted, y)
        self.samples += len(x)
        self.history.append(loss.item())
        self.totals["loss"] += loss.detach()
        self.log_dict({"loss": loss, "error": self.error}, on_step=True, on_epoch=True)
        return loss


def run_busy(*callbacks, **options):
    model, logged = Busy(), Logged()
    fit(model, logged, *callbacks, max_epochs=2, **options)
    return model, (dict(logged.values), model.samples, model.history, model.totals["loss"].item())


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true", "64-true"])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_healthy_run_is_unchanged_bit_for_bit(precision, accumulate):
    options = {"precision": precision, "accumulate_grad_batches": accumulate, "gradient_clip_val": 0.1}
    unguarded, unguarded_values = run_busy(**options)
    guard = AmpGuard(audit_every=2)
    guarded, values = run_busy(guard, **options)
    assert_same_state(guarded, unguarded)
    assert values == unguarded_values
    assert guard.incidents == []


@pytest.mark.parametrize("order", list(itertools.permutations([NonFiniteCheck, Fp32Fallback, LossScaling]))[::2])
def test_the_callbacks_work_together_in_any_order(order):
    guards = [kind() for kind in (*order, MasterWeights)]
    fit(Toy(mlp(), regression(nan_in=[2])), *guards)
    assert [summary(guard) for guard in guards] == 4 * [[(2, "data", "net.0", "skipped")]]


@pytest.mark.parametrize("precision", ["16-mixed", "32-true"])
@pytest.mark.parametrize(("step", "relu"), [(0, "net.2"), (3, "net.2"), (3, "net.5")])
def test_a_simulated_transient_fault_is_located_and_leaves_no_trace(precision, step, relu):
    unguarded, unguarded_values = run_busy(precision=precision)
    guard = AmpGuard()
    with Glitch("relu", 2 * step + (relu == "net.5")):
        guarded, values = run_busy(guard, precision=precision)
    assert summary(guard) == [(step, "transient", relu, "retried")]
    assert guard.incidents[0].op.startswith("relu")
    assert_same_state(guarded, unguarded)
    assert values == unguarded_values


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_simulated_transient_fault_in_backward_does_not_lower_the_scale(accumulate):
    unguarded, _ = run_busy(accumulate_grad_batches=accumulate)
    guard = AmpGuard()
    with Glitch("mm", 11):
        guarded, _ = run_busy(guard, accumulate_grad_batches=accumulate)
    assert [(i.phase, i.cause) for i in guard.incidents] == [("backward", "transient")]
    assert guard.status.loss_scale == 1024
    assert_same_state(guarded, unguarded)


def test_replaying_is_false_once_for_each_batch():
    guard, seen = AmpGuard(), []
    net = mlp(Apply(lambda x: seen.append(guard.replaying) or x))
    fit(Toy(net, regression(nan_in=[1])), guard)
    assert seen.count(False) == 6
    assert seen.count(True) > 0
    assert not guard.replaying


def test_a_healthy_step_runs_once_and_carries_no_hooks():
    hooks = []

    def count_hooks(x):
        own = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in net.modules())
        hooks.append(own + len(nn.modules.module._global_forward_hooks))
        return x

    net = mlp(Apply(count_hooks))
    fit(Toy(net, regression()), AmpGuard())
    assert hooks == 6 * [0]


def test_values_that_are_non_finite_by_design_raise_no_alarm():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.tensor([0.0, -torch.inf]).repeat(8))
            self.register_buffer("lowest", torch.full((16,), torch.finfo(torch.float32).min))
            self.register_buffer("late_mask", torch.zeros(16))

        def forward(self, x):
            self.late_mask[0] = -torch.inf
            return (x + self.mask + self.late_mask).softmax(-1)

    guard = AmpGuard()
    guarded, unguarded = Toy(mlp(Masked()), regression()), Toy(mlp(Masked()), regression())
    fit(guarded, guard)
    fit(unguarded)
    assert guard.incidents == []
    assert_same_state(guarded, unguarded)


class Reads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a device."""

    NAMES = frozenset({"item", "tolist", "__bool__", "__float__", "__int__", "equal", "nonzero", "cpu"})
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed", "32-true"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_healthy_micro_batch_reads_from_the_device_twice(precision, accumulate):
    counts = []

    class Counting(Toy):
        def on_train_batch_start(self, *_):
            counts.append(reads.count)

    # SGD, since Adam reads its own step counts, which lie on the host.
    model = Counting(mlp(nn.BatchNorm1d(16)), regression(12), optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.01))
    with Reads() as reads:
        fit(
            model,
            AmpGuard(init_scale=64 if precision == "16-true" else None, audit_every=100),
            precision=precision,
            accumulate_grad_batches=accumulate,
        )
    assert set(np.diff(counts[2:])) == {2}


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize(
    "layer",
    [lambda: torch.jit.script(nn.BatchNorm1d(16)), lambda: nn.Sequential(nn.LazyLinear(16), nn.LazyBatchNorm1d())],
)
def test_scripted_and_lazy_layers_are_guarded_like_any_other(precision, layer):
    guard, model = AmpGuard(), Toy(mlp(layer()), regression(nan_in=[2]))
    fit(model, guard, precision=precision)
    assert summary(guard) == [(2, "data", "net.0", "skipped")]
    assert [int(count) for name, count in model.named_buffers() if name.endswith("tracked")] == [5]
