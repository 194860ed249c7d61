"""In every host, each cause is traced to its module and gets its remedy. All device faults here are simulated."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from amp_recipes import NumericsError, keep_in_fp32, remove_pins
from tests.audit.models import Waves
from tests.hosts.conftest import HOSTS
from tests.hosts.driver import assert_same_training, sgd, squared_error
from tests.toys import Apply, Glitch, assert_same_state, mlp, overflowing_mlp, regression


class FaultyHalfTanh(TorchDispatchMode):
    """A simulated faulty kernel, which gives NaN in fp16 alone."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * torch.nan if func is torch.ops.aten.tanh.default and result.dtype == torch.float16 else result


def rms_norm(x):
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)


def refuses_half(x):
    if x.dtype != torch.float32:
        raise ValueError("no")
    return x


def with_zeros(batches, index):
    batches[index][0].zero_()
    return batches


def is_finite(net):
    return all(tensor.isfinite().all() for tensor in net.state_dict().values())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_overflow_is_pinned_and_the_run_equals_one_pinned_by_hand(host, accumulate):
    run = host(overflowing_mlp(), accumulate=accumulate).train(regression())
    assert (run.incidents, run.pins) == ([(0, "precision", "0", "pinned")], {"0": "all"})
    assert run.guard.incidents[0].phase == "forward"
    by_hand = host(keep_in_fp32(overflowing_mlp(), ["0"]), accumulate=accumulate, options=None)
    assert_same_training(run, by_hand.train(regression()))
    assert type(remove_pins(run.net)[0]) is type(mlp()[0])


def test_an_overflow_in_the_backward_pass_that_no_scale_cures_is_pinned(host):
    run = host(mlp(Apply(lambda x: (x * 1e-4 * 1e-4).abs().add(1e-12).sqrt() + x))).train(regression())
    assert run.incidents == [(0, "precision", "1", "pinned")]
    assert (run.guard.incidents[0].phase, run.guard.status.skipped_batches) == ("backward", 0)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "16-true"])
def test_an_exception_that_only_half_precision_causes_is_pinned(host, precision):
    run = host(mlp(Apply(refuses_half)), precision=precision).train(regression())
    assert run.incidents == [(0, "precision", "1", "pinned")]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_an_overflow_in_the_loss_code_is_pinned_as_the_empty_path(host, precision):
    def loss(net, batch):
        error = 1000 * net(batch[0])
        return (error * error).mean() / 1e6

    run = host(mlp(), loss, precision).train(regression())
    assert (run.incidents, list(run.pins)) == ([(0, "precision", "", "pinned")], [""])
    assert is_finite(run.net)


def test_a_loss_that_autocast_refuses_is_pinned(host):
    def loss(net, batch):
        return F.binary_cross_entropy(net(batch[0]).sigmoid(), batch[1].sigmoid())

    assert host(mlp(), loss).train(regression()).incidents == [(0, "precision", "", "pinned")]


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_the_audit_pins_an_overflow_that_a_norm_hides(host, precision):
    batches = [[x * (1000 if index >= 2 else 1), y] for index, (x, y) in enumerate(regression())]
    run = host(mlp(Apply(rms_norm)), precision=precision, options={"audit_every": 4}).train(batches)
    assert run.incidents == [(4, "precision", "1", "pinned")]
    assert "A later op hid it" in run.guard.incidents[0].message


def test_a_simulated_faulty_kernel_is_pinned(host):
    with FaultyHalfTanh():
        run = host(mlp(nn.Tanh())).train(regression())
    assert run.incidents == [(0, "kernel", "1", "pinned")]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("op", ["tanh", "tanh_backward"])
def test_a_simulated_transient_fault_is_retried_and_leaves_no_trace(host, op, accumulate):
    run, clean = (host(mlp(nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Tanh()), accumulate=accumulate) for _ in range(2))
    with Glitch(op, 3):
        run.train(regression())
    assert [(step, cause, action) for step, cause, _, action in run.incidents] == [
        (3 // accumulate, "transient", "retried")
    ]
    assert_same_training(run, clean.train(regression()))


def test_bad_data_is_skipped_and_named(host):
    run = host(mlp()).train(regression(nan_in=[2]))
    assert run.incidents == [(2, "data", "0", "skipped")]
    assert run.first_input in run.guard.incidents[0].message and "sample 3" in run.guard.incidents[0].message


def test_what_fails_in_fp32_too_is_skipped(host):
    net = nn.Sequential(Apply(lambda x: x.float().abs().log()), *mlp())
    run = host(net).train(with_zeros(regression(), 3))
    assert (run.incidents, run.pins) == ([(3, "math", "0", "skipped")], {})


def test_a_nan_loss_with_finite_gradients_is_reported_and_counts(host):
    def loss(net, batch):
        return squared_error(net, batch) + 0 * net(batch[0])[:0].float().mean()

    run = host(mlp(), loss).train(regression(2))
    assert run.incidents == [(step, "math", "", "reported") for step in (0, 1)]
    assert_same_training(run, host(mlp(), loss, options=None).train(regression(2)))


def test_a_bad_weight_stops_the_run(host):
    run = host(mlp())
    with torch.no_grad():
        run.net[2].bias[1] = torch.nan
    with pytest.raises(NumericsError, match=r"2\.bias was not finite") as caught:
        run.train(regression())
    assert run.incidents == [(0, "state", "2", "stopped")]
    assert pickle.loads(pickle.dumps(caught.value)).incident == run.guard.incidents[0]


@pytest.mark.parametrize("batches", [3, 6], ids=["the last update", "an earlier one"])
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "32-true"])
def test_an_update_that_ruins_the_weights_stops_the_run_before_a_checkpoint(host, precision, batches, tmp_path):
    def ruinous(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: torch.inf if step == 2 else 1)

    run = host(mlp(), precision=precision, make_optimizer=sgd, scheduler=ruinous)
    with pytest.raises(NumericsError, match="the optimizer wrote"):
        run.train(regression(batches), save_to=tmp_path / "last.pt")
    assert run.incidents == [(2, "optimizer", "0", "stopped")]
    assert not (tmp_path / "last.pt").exists()


def test_without_replays_no_batch_runs_twice_and_the_cause_may_be_unknown(host):
    calls = []
    run = host(mlp(Apply(lambda x: calls.append(1) or x), nn.BatchNorm1d(16)), options={"replay": False})
    with Glitch("relu", 3):
        run.train(regression(nan_in=[1]))
    assert run.incidents == [(1, "data", None, "skipped"), (3, "unknown", None, "skipped")]
    assert (len(calls), run.net[2].num_batches_tracked) == (6, 4)


@pytest.mark.parametrize("error", [KeyError("field"), torch.OutOfMemoryError("simulated"), RuntimeError("shapes")])
@pytest.mark.parametrize(("after", "times"), [(0, 100), (2, 100), (2, 1)])
def test_any_other_exception_passes_through(host, error, after, times):
    batches, left = regression(), [error] * times

    def loss(net, batch):
        if left and batch[1].cpu().equal(batches[after][1]):
            raise left.pop()
        return squared_error(net, batch)

    run = host(mlp(), loss)
    with pytest.raises(type(error)) as caught:
        run.train(batches)
    assert (caught.value, run.incidents) == (error, [])


def test_patience_counts_skipped_batches_in_a_row(host):
    batches = regression(9, nan_in=[0, 1, 3, 4, 5])
    run = host(mlp(), options={"patience": 4}).train(batches)
    assert ([action for *_, action in run.incidents], run.guard.status.skipped_batches) == (5 * ["skipped"], 5)
    run = host(mlp(), options={"patience": 3})
    with pytest.raises(NumericsError, match="3 skipped batches in a row"):
        run.train(batches)
    assert run.incidents == [*((step, "data", "0", "skipped") for step in (0, 1, 3, 4)), (5, "data", "0", "stopped")]


def test_stop_on_incident_explains_but_does_not_cure(host):
    run = host(overflowing_mlp(), options={"stop_on_incident": True})
    with pytest.raises(NumericsError, match="To cure it: keep_in_fp32"):
        run.train(regression())
    assert (run.incidents, run.pins) == ([(0, "precision", "0", "stopped")], {})
    assert_same_state(run.net.cpu(), overflowing_mlp())


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_an_evaluation_is_cured(host, precision):
    run = host(overflowing_mlp(), precision=precision)
    outputs = torch.stack(run.evaluate(regression())).float()
    assert run.incidents == [(0, "precision", "0", "pinned")]
    exact = torch.stack([overflowing_mlp()(x) for x, _ in regression()])
    torch.testing.assert_close(outputs, exact, rtol=0, atol=0.01)


def test_an_evaluation_that_cannot_be_cured_is_reported_and_unchanged(host):
    run, batches = host(mlp()), regression(nan_in=[2])
    unguarded = host(mlp(), options=None).evaluate(batches)
    torch.testing.assert_close(run.evaluate(batches), unguarded, rtol=0, atol=0, equal_nan=True)
    assert run.incidents == [(0, "data", "0", "reported")]


@pytest.mark.parametrize("other", HOSTS[1:])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_all_hosts_give_the_same_incidents_and_weights(other, accumulate):
    def eventful(host):
        batches = with_zeros(regression(10, nan_in=[1]), 7)
        batches[4][0][:, 0] *= 5e4
        net = nn.Sequential(Apply(lambda x: x + 0 * x.abs().log()), *mlp(nn.LayerNorm(16)))
        with Glitch("relu", 0):
            return host(net, accumulate=accumulate, clip=1.0, scale=2.0**20).train(batches)

    def details(run):
        return [(each.stage, each.phase, each.op, each.source) for each in run.guard.incidents]

    first, second = eventful(HOSTS[0]), eventful(other)
    assert [cause for _, cause, _, _ in first.incidents] == ["transient", "data", "precision", "math"]
    assert (first.incidents, details(first), first.pins) == (second.incidents, details(second), second.pins)
    assert first.guard.scale_history == second.guard.scale_history
    assert_same_training(first, second)


def test_rounding_is_pinned_and_the_run_equals_one_pinned_by_hand(host):
    run = host(mlp(Waves()), precision="bf16-mixed").train(regression(2))
    assert (run.incidents, run.pins) == ([(0, "rounding", "1", "pinned")], {"1": "all"})
    by_hand = host(keep_in_fp32(mlp(Waves()), ["1"]), precision="bf16-mixed", options=None)
    assert_same_training(run, by_hand.train(regression(2)))


def test_rounding_in_an_evaluation_is_cured_in_its_first_batch(host):
    run = host(mlp(Waves()), precision="bf16-mixed")
    (outputs,) = run.evaluate(regression(1))
    assert run.incidents == [(0, "rounding", "1", "pinned")]
    torch.testing.assert_close(outputs.float(), mlp(Waves())(regression(1)[0][0]), atol=0.02, rtol=0)
