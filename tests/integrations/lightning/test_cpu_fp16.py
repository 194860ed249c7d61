import copy
import pickle
import shutil

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from amp_recipes.integrations.lightning.cpu_fp16 import CpuFp16
from tests.dispatcher import dispatcher_state

pytestmark = pytest.mark.cpu_only("CpuFp16 refuses any other device")


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 16), nn.Softplus(), nn.LayerNorm(16)
        )
        self.head = nn.Linear(16, 2)
        self.dtypes = {}

    def features(self, images):
        return self.body(images)

    def step(self, batch, stage):
        logits = self.head(self.features(batch[0]))
        self.dtypes[stage] = (logits.dtype, logits.exp().dtype)
        return F.cross_entropy(logits, batch[1])

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "validate")

    def test_step(self, batch, batch_idx):
        self.step(batch, "test")

    def predict_step(self, batch, batch_idx):
        return self.step(batch, "predict")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def batches():
    images = torch.randn(32, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(images, (images.mean((1, 2, 3)) > 0).long()), batch_size=8)


def make_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return pl.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False, **quiet, **options})


def plugin():
    return CpuFp16(scaler=torch.amp.GradScaler("cpu", init_scale=256.0))


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def trained(model, **options):
    make_trainer(**options).fit(model, batches())
    return weights(model)


def assert_same_training(actual, expected):
    start = weights(Classifier())
    assert (actual - expected).norm() < 0.01 * (expected - start).norm()


def test_every_stage_runs_in_fp16_with_cudas_policy_and_leaves_nothing():
    before = dispatcher_state()
    model, trainer = Classifier(), make_trainer(plugins=[CpuFp16()])
    for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        run(model, batches())
        assert dispatcher_state() == before
    assert trainer.precision == "16-mixed"
    assert model.dtypes == dict.fromkeys(["train", "validate", "test", "predict"], (torch.float16, torch.float32))


def test_training_follows_fp32_but_is_not_fp32():
    half, full = trained(Classifier(), plugins=[plugin()]), trained(Classifier())
    assert_same_training(half, full)
    assert not torch.equal(half, full)


def test_gradients_overflow_and_the_scaler_backs_off():
    precision = CpuFp16(scaler=torch.amp.GradScaler("cpu", init_scale=2.0**30))
    assert torch.equal(trained(Classifier(), plugins=[precision]), weights(Classifier()))
    assert precision.scaler.get_scale() == 2.0**26


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("hook", ["on_fit_start", "training_step", "on_after_backward"])
def test_nothing_is_left_after_an_exception(hook, error, monkeypatch):
    def fail(self, *arguments):
        raise error

    monkeypatch.setattr("signal.signal", lambda *arguments: None)  # after Ctrl-C, Lightning ignores SIGINT for good
    before = dispatcher_state()
    trainer = make_trainer(plugins=[CpuFp16()])
    with pytest.raises((error, SystemExit)):
        trainer.fit(type("Failing", (Classifier,), {hook: fail})(), batches())
    assert dispatcher_state() == before


def test_the_step_context_works_outside_a_run():
    before = dispatcher_state()
    with CpuFp16().train_step_context():
        assert torch.ones(2).half().exp().dtype == torch.float32
    assert dispatcher_state() == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(reentrant):
    class Checkpointed(Classifier):
        def features(self, images):
            return checkpoint(self.body, images.requires_grad_(), use_reentrant=reentrant)

    assert torch.equal(trained(Checkpointed(), plugins=[plugin()]), trained(Classifier(), plugins=[plugin()]))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_has_no_graph_break_and_keeps_the_policy(backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    model = Classifier()
    model.features = torch.compile(model.features, backend=backend, fullgraph=True)
    seen = []
    model.head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].dtype))
    try:
        compiled = trained(model, plugins=[plugin()])
    finally:
        torch.compiler.reset()
    assert set(seen) == {torch.float32}  # layer_norm's result; CPU autocast would leave it in fp16
    assert_same_training(compiled, trained(Classifier(), plugins=[plugin()]))


class ChecksItsDtypes(Classifier):
    def on_train_end(self):
        assert self.dtypes["train"] == (torch.float16, torch.float32)


@pytest.mark.slow
def test_two_spawned_ranks_train_as_one_does():
    # Each batch holds all the data, so that the ranks' mean gradient is the single process's.
    data = DataLoader(batches().dataset, batch_size=32)
    spawned, single = ChecksItsDtypes(), Classifier()
    make_trainer(plugins=[plugin()], strategy="ddp_spawn", devices=2, max_epochs=2).fit(spawned, data)
    make_trainer(plugins=[plugin()], max_epochs=2).fit(single, data)
    assert_same_training(weights(spawned), weights(single))


def test_a_copy_made_during_a_run_holds_no_kernels():
    class Copying(Classifier):
        def on_train_start(self):
            for duplicate in (copy.deepcopy, lambda original: pickle.loads(pickle.dumps(original))):
                inside = dispatcher_state()
                duplicate(self.trainer.precision_plugin).teardown()
                assert dispatcher_state() == inside != before

    before = dispatcher_state()
    trained(Copying(), plugins=[CpuFp16()])
    assert dispatcher_state() == before


def test_a_detector_trains_and_predicts_through_nms_and_roi_align():
    class Detector(Classifier):
        def __init__(self):
            super().__init__()
            backbone = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU())
            backbone.out_channels = 8
            self.detector = FasterRCNN(
                backbone,
                num_classes=2,
                min_size=32,
                max_size=32,
                rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
                box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
            )

        def training_step(self, images, batch_idx):
            target = {"boxes": torch.tensor([[4.0, 4.0, 20.0, 20.0]]), "labels": torch.tensor([1])}
            return sum(self.detector(list(images), [target] * len(images)).values())

        def predict_step(self, images, batch_idx):
            return self.detector(list(images))[0]

    model, trainer = Detector(), make_trainer(plugins=[plugin()])
    data, start = DataLoader(torch.rand(4, 3, 32, 32), batch_size=2), weights(model.detector.backbone)
    trainer.fit(model, data)
    found = trainer.predict(model, data)[0]["boxes"]
    assert not torch.equal(weights(model.detector.backbone), start)
    assert len(found) > 0 and found.isfinite().all()


def test_a_scaler_of_the_wrong_type_is_refused():
    with pytest.raises(TypeError, match=r"GradScaler\('cpu'\) or None, but got 1024"):
        CpuFp16(scaler=1024)


def test_a_model_on_another_device_is_refused():
    with pytest.raises(ValueError, match=r"model is on meta.*accelerator='cpu'"):
        CpuFp16().connect(nn.Linear(1, 1, device="meta"), [], [])
