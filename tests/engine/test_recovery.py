"""Each cause of a failed forward pass, and its remedy."""

import linecache
import math
from dataclasses import FrozenInstanceError, dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import MeanSquaredError

from amp_recipes import AmpGuard, Fp32Fallback, NonFiniteCheck
from tests.toys import Apply, Glitch, Logged, Toy, assert_same_state, fit, mlp, overflowing_mlp, regression, summary


def source_line(incident):
    file, _, line = incident.source.rpartition(":")
    return linecache.getline(file, int(line))


def test_an_incident_names_the_op_the_line_and_the_cure():
    def inflate(x):
        huge = x * 1e6
        return huge / 1e6

    guard = AmpGuard()
    fit(Toy(mlp(Apply(inflate)), regression()), guard)
    (incident,) = guard.incidents
    assert (incident.stage, incident.phase, incident.module, incident.op) == ("train", "forward", "net.1", "mul")
    assert "x * 1e6" in source_line(incident)
    for part in ("step 0: fp16 overflow in net.1 (Apply)", "65504", 'keep_in_fp32(model, ["net.1"])'):
        assert part in incident.message
    with pytest.raises(FrozenInstanceError):
        incident.cause = "data"


def test_a_method_other_than_forward_is_blamed_and_pinned():
    class Head(nn.Module):
        def energy(self, x):
            return ((x * 300) * (x * 300) + 7e4).log().mean()

    guard = AmpGuard()
    model = Toy(mlp(), regression(), loss=lambda m, batch: m.head.energy(m.net(batch[0])))
    model.head = Head()
    fit(model, guard)
    assert guard.fp32_modules == {"head": "all"}


def test_rounding_upstream_of_the_failing_op_is_pinned():
    net = mlp(Apply(lambda x: x.sigmoid() * 1e-9), Apply(lambda x: x.float().log()), nn.LayerNorm(16))
    guard = AmpGuard()
    fit(Toy(net, regression()), guard)
    assert summary(guard)[0] == (0, "precision", "net.2", "pinned")
    assert "net.2" not in guard.fp32_modules
    assert len(guard.fp32_modules) == 1


def test_an_overflow_beside_nan_marked_targets_is_not_the_data():
    def loss(module, batch):
        squares = (1000 * module.net(batch[0]) - batch[1].half()) * (1000 * module.net(batch[0]).detach())
        return squares[~batch[1].isnan()].mean() / 1e6

    batches = regression()
    for _, targets in batches:
        targets[0] = torch.nan
    guard = AmpGuard()
    fit(Toy(mlp(), batches, loss=loss), guard)
    assert summary(guard)[0] == (0, "precision", "", "pinned")
    assert guard.status.skipped_batches == 0


def test_a_buffer_corrupted_under_a_finite_loss_is_cured():
    class Energy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total += (x.detach().abs() * 6e4).sum()
            return x

    guard, model = AmpGuard(audit_every=0), Toy(mlp(Energy()), regression())
    fit(model, guard)
    assert summary(guard) == [(0, "precision", "net.1", "pinned")]
    assert 1e6 < model.net[1].total < math.inf


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true", "16-true"])
@pytest.mark.parametrize("bad", [[0], [2, 3], [5]])
def test_a_skipped_batch_leaves_no_trace(precision, bad):
    class Scored(Toy):
        def __init__(self, batches):
            super().__init__(mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), batches)
            self.error = MeanSquaredError()

        def loss(self, batch):
            predicted = self.net(batch[0])
            self.error.update(predicted, batch[1])
            self.log("error", self.error, on_step=False, on_epoch=True)
            return F.mse_loss(predicted, batch[1])

        def on_train_batch_end(self, outputs, *_):
            self.log("again", outputs["loss"], on_step=False, on_epoch=True, batch_size=1)

    guard, guarded = AmpGuard(), Scored(regression(nan_in=bad))
    dirty = fit(guarded, guard, precision=precision)
    reference = Scored([batch for index, batch in enumerate(regression()) if index not in bad])
    clean = fit(reference, *[AmpGuard()] * (precision == "16-true"), precision=precision)
    assert summary(guard) == [(step, "data", "net.0", "skipped") for step in bad]
    assert_same_state(guarded, reference)
    torch.testing.assert_close(*(t.optimizers[0].state_dict()["state"] for t in (dirty, clean)), rtol=0, atol=0)
    for name in ("loss_epoch", "error", "again"):
        assert dirty.callback_metrics[name] == clean.callback_metrics[name]


@dataclass
class Sample:
    inputs: dict
    targets: torch.Tensor


def test_bad_data_is_named_by_field_and_sample():
    batches = [Sample({"pixels": x}, y) for x, y in regression(nan_in=[1])]
    batches[1].inputs["pixels"][6, 0] = torch.inf
    guard = AmpGuard()
    fit(Toy(mlp(), batches, loss=lambda m, b: F.mse_loss(m.net(b.inputs["pixels"]), b.targets)), guard)
    assert "batch 1: samples 3, 6 of `batch.inputs['pixels']` hold NaN" in guard.incidents[0].message


def test_a_known_data_fault_costs_one_replay():
    guard, replays = AmpGuard(), []

    def loss(module, batch):
        replays.extend([module.global_step] * guard.replaying)
        return F.mse_loss(module.net(batch[0]), batch[1])

    fit(Toy(mlp(), regression(nan_in=[1, 3, 5]), loss=loss), guard)
    assert [replays.count(step) for step in (3, 5)] == [1, 1]


def test_a_nan_loss_with_finite_gradients_lands_and_stays_out_of_the_epoch_mean():
    def loss(module, batch):
        predicted = module.net(batch[0])
        return F.mse_loss(predicted, batch[1]) + 0 * predicted[: module.global_step % 2].float().mean()

    guard, logged = AmpGuard(), Logged()
    guarded, unguarded = Toy(mlp(), regression(), loss=loss), Toy(mlp(), regression(), loss=loss)
    fit(guarded, guard, logged)
    fit(unguarded)
    assert summary(guard) == [(step, "math", "", "reported") for step in (0, 2, 4)]
    assert_same_state(guarded, unguarded)
    assert logged.values["loss_epoch"] == [pytest.approx(sum(logged.values["loss_step"][1:6:2]) / 3)]


def test_a_fault_that_comes_from_the_random_numbers_does_not_repeat_for_ever():
    def loss(module, batch):
        return F.mse_loss(module.net(batch[0]), batch[1]) / (torch.rand(()) > 0.2)

    guard = AmpGuard()
    fit(Toy(mlp(), regression(40), loss=loss), guard, precision="32-true")
    assert 0 < guard.status.skipped_batches < 25


@pytest.mark.parametrize(
    ("guard", "hint"),
    [(NonFiniteCheck, "would have cured it"), (lambda: AmpGuard(max_fp32_share=0.1), "max_fp32_share")],
)
def test_where_no_pin_is_allowed_the_batch_is_skipped(guard, hint):
    guard = guard()
    fit(Toy(overflowing_mlp(), regression(2)), guard)
    assert summary(guard) == [(step, "precision", "net.0", "skipped") for step in (0, 1)]
    assert guard.fp32_modules == {}
    assert hint in guard.incidents[0].message


def test_modules_can_be_pinned_from_the_start():
    guard = Fp32Fallback(fp32_modules=["*.0"])
    fit(Toy(overflowing_mlp(), regression()), guard)
    assert (guard.incidents, guard.fp32_modules) == ([], {"net.0": "all"})
    assert guard.status.fp32_share == pytest.approx(80 / 146)


def test_the_users_assert_on_a_simulated_transient_fault_is_retried():
    def checked(x):
        assert not x.isnan().any()
        return x

    guard = AmpGuard()
    with Glitch("relu", 4):
        fit(Toy(mlp(nn.ReLU(), Apply(checked)), regression()), guard)
    assert [(incident.cause, incident.action) for incident in guard.incidents] == [("transient", "retried")]


def test_a_narrow_pin_needs_no_run_of_the_whole_model_in_fp32():
    dtypes, net = set(), overflowing_mlp()
    net[3].register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    fit(Toy(net, regression()), AmpGuard())
    assert dtypes == {torch.float16}


def test_a_failed_diagnosis_says_so_and_protects_the_weights(monkeypatch):
    monkeypatch.setattr("amp_recipes.audit.schedule.Tracer", None)  # a simulated fault in the guard itself
    guard, model = AmpGuard(audit_every=0), Toy(overflowing_mlp(), regression(2))
    fit(model, guard)
    assert [(incident.cause, incident.action) for incident in guard.incidents] == 2 * [("unknown", "skipped")]
    assert "The diagnosis itself failed" in guard.incidents[0].message
    assert_same_state(model.net, overflowing_mlp())


@pytest.mark.cuda
def test_an_overflow_is_cured_on_cuda():
    guard = AmpGuard()
    fit(Toy(overflowing_mlp(), regression(nan_in=[2])), guard, accelerator="cuda", plugins=[], precision=16)
    assert summary(guard) == [(0, "precision", "net.0", "pinned"), (2, "data", "net.0", "skipped")]
