"""Each way in which rounding corrupts a finite result is found, placed and cured; and what looks like one is not."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import nms

from amp_recipes import diagnose, keep_in_fp32
from tests.audit import models
from tests.hosts.driver import assert_same_training, squared_error
from tests.hosts.plain_driver import PlainLoop
from tests.toys import DEVICE, Apply, mlp, regression


def run(net, precision="bf16-mixed", batches=2, **options):
    return PlainLoop(net, precision=precision, **options).train(regression(batches))


@pytest.mark.parametrize(
    ("layer", "precision", "op", "pins"),
    [
        (models.Waves, "bf16-mixed", "mm", {"1": "all"}),
        (models.Waves, "16-mixed", "mm", {"1": "all"}),
        (models.WavesInPlace, "bf16-mixed", "copy_", {"1": "all"}),
        (models.Variance, "bf16-mixed", "mm", {"1": "all"}),
        (models.NearestCode, "bf16-mixed", "addmm", {"1": "all"}),
        (models.CausalMean, "bf16-mixed", "_to_copy", {"1": "all"}),
        (models.Lookup, "bf16-mixed", "_to_copy", {"1": "all"}),
    ],
)
def test_the_module_that_rounds_is_pinned_and_the_run_equals_one_pinned_by_hand(layer, precision, op, pins):
    guarded = run(mlp(layer()), precision)
    assert (guarded.incidents, guarded.pins) == ([(0, "rounding", "1", "pinned")], pins)
    (incident,) = guarded.guard.incidents
    assert (incident.op, incident.pins) == (op, pins)
    assert "models.py" in incident.source
    assert_same_training(guarded, run(keep_in_fp32(mlp(layer()), pins), precision, options=None))


def test_the_message_gives_both_lines_and_the_error_with_and_without_the_pin():
    message = run(mlp(models.Waves())).guard.incidents[0].message
    first = models.Waves.forward.__code__.co_firstlineno
    assert f"mm at models.py:{first + 1} rounds to bf16, so that cos at models.py:{first + 2} is off by" in message
    assert re.search(r"100% \((0|0\.\d)% with the cure\)", message)
    assert "the gradients differ by" in message


def test_a_child_whose_rounding_its_parent_magnifies_is_pinned():
    guarded = run(mlp(models.WavesFromChild()))
    assert guarded.incidents == [(0, "rounding", "1.project", "pinned")]
    assert set(guarded.pins) <= {"1", "1.project"}


def test_values_that_underflow_are_followed_to_where_they_fit_again():
    guarded = run(
        mlp(Apply(lambda x: x * 1e-4 * 1e-4), nn.Linear(16, 16, False), Apply(lambda x: x * 1e4 * 1e4)), "16-mixed"
    )
    assert guarded.incidents == [(0, "rounding", "1", "pinned")]
    assert list(guarded.pins) == ["1", "2"]


def test_the_code_of_the_loss_is_pinned_as_the_empty_path():
    def loss(net, batch):
        far = net(batch[0]) + 300
        return ((far - 300 - batch[1]) ** 2).mean()

    guarded = run(mlp(), loss=loss)
    assert (guarded.incidents, guarded.pins) == ([(0, "rounding", "", "pinned")], {"": "own"})


def test_repeated_blocks_share_one_incident_and_other_faults_get_their_own():
    guarded = run(mlp(models.Waves(), models.Waves(2500), nn.Linear(16, 16), models.NearestCode()))
    assert [module for _, _, module, _ in guarded.incidents] in (["1", "4"], ["2", "4"])
    assert list(guarded.pins) == ["1", "2", "4"]


def test_code_that_picks_its_own_dtype_is_reported_once_and_nothing_changes():
    guarded = run(mlp(models.WavesInOwnDtype()), batches=10)
    assert (guarded.incidents, guarded.pins) == ([(0, "rounding", "1", "reported")], {})
    assert "No pin reaches it" in guarded.guard.incidents[0].message
    assert_same_training(guarded, run(mlp(models.WavesInOwnDtype()), batches=10, options=None))


def test_a_cure_beyond_the_allowed_share_is_reported():
    net = mlp(models.Waves())
    net[1].scale = nn.Parameter(torch.ones(100))
    assert run(net, options={"max_fp32_share": 0.1}).incidents == [(0, "rounding", "1", "reported")]


def test_an_error_that_does_not_reach_the_result_is_left_alone():
    def make():
        waves = models.Waves()
        net = mlp(Apply(lambda x: x + 1e-6 * waves(x)), nn.Dropout(0.2), nn.BatchNorm1d(16))
        net[1].waves = waves
        return net

    guarded = run(make())
    assert guarded.incidents == []
    assert_same_training(guarded, run(make(), options=None))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_choices_that_flip_on_near_ties_are_ordinary(precision):
    batches = [[x, x[:, :2]] for x in torch.randn(3, 512, 4, generator=torch.Generator().manual_seed(0))]

    def make():
        torch.manual_seed(0)
        return mlp(models.Router(), nn.Dropout(0.2), nn.BatchNorm1d(16))

    guarded = PlainLoop(make(), precision=precision, options={"audit_every": 1}).train(batches)
    assert guarded.incidents == []
    assert_same_training(guarded, PlainLoop(make(), precision=precision, options=None).train(batches))


@pytest.mark.parametrize("loss", [squared_error, lambda net, batch: ((net(batch[0]) - batch[1]) ** 2).mean()])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_regression_that_has_reached_the_noise_of_bf16_is_left_alone(loss, precision):
    net = mlp()
    with torch.no_grad():
        batches = [[x, net(x)] for x in 8 * torch.randn(2, 64, 4)]
    assert PlainLoop(net, loss, precision).train(batches).incidents == []


def test_a_kernel_that_writes_unseen_raises_no_alarm():
    def double_through_numpy(x):
        wide = (x * 1.1).float().cpu()
        wide.detach().numpy()[:] *= 2
        return wide.to(x.device) + 1

    assert run(mlp(Apply(double_through_numpy))).incidents == []


def test_the_audit_runs_none_of_the_models_code_twice():
    calls = []
    run(mlp(Apply(lambda x: calls.append(None) or x)), batches=3, options={"audit_every": 1})
    assert len(calls) == 3


@pytest.mark.parametrize("backward", [True, False])
def test_diagnose_finds_the_same(backward):
    net, x = mlp(models.Waves()).to(DEVICE), torch.randn(8, 4).to(DEVICE)

    def step():
        with torch.autocast(DEVICE.type, torch.bfloat16), torch.set_grad_enabled(backward):
            return F.mse_loss(net(x), x[:, :2]) if backward else net(x)

    incident = diagnose(net, step)
    assert (incident.cause, incident.module, incident.pins) == ("rounding", "1", {"1": "all"})
    assert diagnose(keep_in_fp32(net, incident.pins), step) is None


@pytest.mark.parametrize("layer", [models.Waves, models.Variance, models.NearestCode])
def test_tensors_too_large_to_copy_whole_are_judged_by_their_last_rows(layer):
    x = torch.randn(20_000, 4, generator=torch.Generator().manual_seed(0))
    guarded = PlainLoop(mlp(layer()), precision="bf16-mixed").train([[x, x[:, :2]]])
    assert guarded.incidents == [(0, "rounding", "1", "pinned")]


class Detector(nn.Module):
    """64 boxes in a row that hardly overlap, from ``start`` on. Their scores differ by less than fp16 can tell."""

    def __init__(self, start):
        super().__init__()
        corners = start + 2.0 * torch.arange(64)
        self.register_buffer("boxes", torch.stack([corners, 0 * corners, corners + 2, 0 * corners + 2], 1))
        self.register_buffer("scores", 1 + 1e-5 * torch.randn(64, 1, generator=torch.Generator().manual_seed(0)))

    def forward(self):
        boxes, scores = (self.boxes @ torch.eye(4)).float(), (self.scores @ torch.eye(1)).float()
        boxes = boxes + torch.tensor([0, 0, 1, 0])
        return nms(boxes, scores[:, 0], 0.5).float()


@pytest.mark.cpu_only("the simulated device has no torchvision kernels")
@pytest.mark.parametrize(("start", "cause"), [(0.0, None), (20_000.0, "rounding")])
def test_non_maximum_suppression_is_judged_by_what_it_keeps_and_not_by_the_order(start, cause):
    model = Detector(start)
    incident = diagnose(model, torch.no_grad()(torch.autocast("cpu", torch.float16)(model)))
    assert (incident and incident.cause) == cause


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        pytest.param(models.Scan, "cumsum", marks=pytest.mark.cpu_only("CUDA's autocast runs cumsum in fp32")),
        (lambda: Apply(lambda x: x + (x.float() + 300).to(x.dtype).flip(0).sin()), "_to_copy"),
    ],
)
def test_the_message_names_the_op_that_rounds_and_none_that_only_passes_its_error_on(layer, op):
    assert [incident.op for incident in run(mlp(layer()), batches=1).guard.incidents] == [op]


def test_the_message_gives_the_true_share_of_wrong_values():
    message = run(mlp(models.Lookup(start=253)), batches=1).guard.incidents[0].message
    assert "25% of the results of a cast" in message  # 257 and 259, of eight
