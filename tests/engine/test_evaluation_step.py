"""Validation, test and predict."""

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy

from amp_recipes import AmpGuard, CpuFp16, NonFiniteCheck, NumericsError
from amp_recipes.recipes.faults import SimulatedFaultyConvolution
from tests.toys import DEVICE, Apply, Glitch, Toy, loader, mlp, overflowing_mlp, regression, summary, trainer


class Evaluated(Toy):
    def __init__(self, net, loss=None):
        super().__init__(net, regression(), loss=loss)
        self.seen = []

    def validation_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        self.log("loss", self.loss(batch), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])


class Classifier(Toy):
    def __init__(self, net, classes):
        super().__init__(net, [])
        self.accuracy = MulticlassAccuracy(classes, average="micro")

    def test_step(self, batch):
        self.accuracy.update(self.net(batch[0]).argmax(1), batch[1])
        self.log("accuracy", self.accuracy)


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("inference_mode", [True, False])
def test_a_step_that_only_logs_is_cured(stage, inference_mode):
    guard, model = AmpGuard(), Evaluated(overflowing_mlp())
    (cured,) = getattr(trainer(guard, inference_mode=inference_mode), stage)(model, loader(regression()), verbose=False)
    (exact,) = trainer(precision="32-true").test(Evaluated(overflowing_mlp()), loader(regression()), verbose=False)
    assert [(i.stage, i.cause, i.module, i.action) for i in guard.incidents] == [
        (stage, "precision", "net.0", "pinned")
    ]
    assert cured["loss"] == pytest.approx(exact["loss"], rel=2e-3)
    assert model.seen == list(range(6))


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_predictions_are_cured(precision):
    batches = [[1e6 * x, y] for x, y in regression()]
    predicted = trainer(AmpGuard(), precision=precision).predict(Evaluated(mlp(nn.LayerNorm(16))), loader(batches))
    exact = mlp(nn.LayerNorm(16))(torch.cat([x for x, _ in batches]))
    torch.testing.assert_close(torch.cat(predicted).float(), exact, atol=5e-3, rtol=0)


def test_a_module_that_the_sanity_check_has_pinned_can_be_trained():
    guard, model = AmpGuard(), Evaluated(mlp(Apply(lambda x: x * 1e6), nn.LayerNorm(16)))
    before = model.net[0].weight.clone()
    trainer(guard, precision="16-true", num_sanity_val_steps=1).fit(model, val_dataloaders=loader(regression()))
    assert [incident.stage for incident in guard.incidents] == ["sanity_check", "train"]
    assert not torch.allclose(model.net[0].weight.float(), before, atol=1e-2)


@pytest.mark.cpu_only("the fault is put into the CPU's kernel")
def test_a_simulated_faulty_convolution_behind_an_argmax_is_named():
    torch.manual_seed(0)
    net = torchvision.models.resnet18(num_classes=10)
    images = torch.randn(2, 12, 3, 32, 32)
    for _ in range(20):
        net(images.flatten(0, 1).detach())  # settles the running statistics
    logits = net.eval()(images.flatten(0, 1))
    best, second = logits.topk(2).values.T
    # Labels that fp32 gets right, but for the images on which rounding could tip the choice.
    labels = torch.where(best - second > 0.05, logits.argmax(1), logits.argmin(1)).view(2, 12)
    batches = loader(list(zip(images, labels, strict=True)))

    def accuracy(*callbacks, **options):
        return trainer(*callbacks, **options).test(Classifier(net, 10), batches, verbose=False)[0]["accuracy"]

    def fault():
        return SimulatedFaultyConvolution([(12, 3, 32, 32)])

    guard, exact = AmpGuard(), accuracy(precision="32-true")
    assert accuracy(fault(), plugins=[CpuFp16()]) < exact - 0.3
    assert accuracy(fault(), guard, plugins=[CpuFp16()]) == exact
    assert summary(guard) == [(0, "kernel", "net.conv1", "pinned")]
    for part in ("device cpu", "CUDA", "cuDNN", "fp16[12, 3, 32, 32]", "fp16[64, 3, 7, 7]"):
        assert part in guard.incidents[0].message


def test_a_simulated_transient_fault_is_retried():
    guard = AmpGuard()
    with Glitch("relu", 2):
        result = trainer(guard).test(Evaluated(mlp()), loader(regression()), verbose=False)
    assert summary(guard) == [(0, "transient", "net.1", "retried")]
    assert result == trainer().test(Evaluated(mlp()), loader(regression()), verbose=False)


@pytest.mark.parametrize("options", [{}, {"replay": False}])
def test_an_incurable_result_is_reported_and_passes_unchanged(options):
    guard, batches = AmpGuard(**options), loader(regression(nan_in=[1, 4]))
    predicted = trainer(guard).predict(Evaluated(mlp()), batches)
    assert [(incident.cause, incident.action) for incident in guard.incidents] == 2 * [("data", "reported")]
    torch.testing.assert_close(predicted, trainer().predict(Evaluated(mlp()), batches), rtol=0, atol=0, equal_nan=True)


def test_bad_data_behind_an_argmax_is_reported():
    guard = AmpGuard()
    batches = [(x, y.argmax(1)) for x, y in regression(nan_in=[2])]
    trainer(guard, precision="32-true").test(Classifier(mlp(), 2), loader(batches), verbose=False)
    assert summary(guard) == [(0, "data", "net.0", "reported")]


def test_nan_that_the_model_masks_out_is_no_incident():
    def loss(module, batch):
        known = batch[0].isfinite().all(1)
        return F.mse_loss(module.net(batch[0])[known], batch[1][known])

    guard, batches = AmpGuard(), loader(regression(nan_in=range(6)))
    result = trainer(guard).test(Evaluated(mlp(), loss), batches, verbose=False)
    assert guard.incidents == []
    assert result == trainer().test(Evaluated(mlp(), loss), batches, verbose=False)


def test_masked_logits_among_the_predictions_are_no_incident():
    guard = AmpGuard()
    net = nn.Sequential(mlp(), Apply(lambda x: x.masked_fill(torch.tensor([True, False], device=DEVICE), -torch.inf)))
    predicted = torch.cat(trainer(guard).predict(Evaluated(net), loader(regression())))
    assert guard.incidents == []
    assert predicted[:, 0].isneginf().all()


def test_an_exception_that_may_not_be_cured_ends_with_its_explanation():
    net = mlp(Apply(lambda x: x.masked_fill(x > 9, -1e9)))
    with pytest.raises(NumericsError, match="only half precision"):
        trainer(NonFiniteCheck()).test(Evaluated(net), loader(regression()), verbose=False)
