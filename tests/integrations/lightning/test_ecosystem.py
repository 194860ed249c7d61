"""Lightning's own callbacks and tools, and the usual ways of saving memory."""

import copy
import io
import pickle
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.swa_utils import get_ema_avg_fn, get_ema_multi_avg_fn, get_swa_avg_fn
from torch.utils.data import DataLoader

from amp_recipes import AmpGuard, MasterWeights, keep_in_fp32
from tests.integrations.lightning.models import (
    PIN,
    Checkpointed,
    Embeds,
    Net,
    PinAt,
    assert_same,
    each_guard,
    each_pinning_guard,
    fit,
    loader,
    make_batch,
    make_batches,
    make_trainer,
    state_of,
    story,
)
from tests.toys import DEVICE

OVERFLOWS = {1: "overflow", 3: "overflow"}
each_fp16 = pytest.mark.parametrize("precision", ["16-mixed", "16-true"])


def assert_near(state, fp32, atol=1e-3):
    torch.testing.assert_close(state, fp32, rtol=0, atol=atol, check_dtype=False)


@pytest.mark.parametrize("reentrant", [False, True])
class TestActivationCheckpointing:
    @each_guard
    def test_skips_and_retries_leave_no_trace(self, reentrant, make_guard):
        model = partial(Checkpointed, reentrant, dropout=0.2, norm=nn.BatchNorm1d)
        state = fit(model(), make_batches({1: "nan", 2: "glitch", 3: "root"}), guard := make_guard())
        assert [incident.cause for incident in guard.incidents] == ["data", "transient", "math"]
        assert_same(state, fit(model(), make_batches(without=[1, 3])))

    @each_fp16
    @pytest.mark.parametrize("pins", [{}, {"": "own"}, {"body": "all"}], ids=["found", "root", "body"])
    def test_a_pin_holds_when_the_forward_pass_runs_again(self, reentrant, precision, pins):
        make_guard, batches = partial(AmpGuard, init_scale=1024, fp32_modules=pins), make_batches(OVERFLOWS)
        state = fit(Checkpointed(reentrant, dropout=0.2), batches, guard := make_guard(), precision=precision)
        assert guard.fp32_modules == PIN | pins
        assert_same(state, fit(Checkpointed(None, dropout=0.2), batches, make_guard(), precision=precision))


AVERAGES = {
    # Off the CPU torch's default is a foreach mean, which raises on BatchNorm's integer count without the guard too.
    "mean": partial(WeightAveraging, avg_fn=None if DEVICE.type == "cpu" else get_swa_avg_fn()),
    "ema": partial(WeightAveraging, avg_fn=get_ema_avg_fn(0.9)),
    "fused-ema": partial(WeightAveraging, multi_avg_fn=get_ema_multi_avg_fn(0.9)),
    "swa": partial(StochasticWeightAveraging, 0.01, swa_epoch_start=2, annealing_epochs=1, device=None),
}


@pytest.mark.parametrize("average", AVERAGES.values(), ids=AVERAGES)
class TestWeightAveraging:
    @pytest.fixture
    def options(self, average):
        """Unguarded SWA fails under a GradScaler if validation has cleared the gradients before its BatchNorm epoch."""
        return {"max_epochs": 3, "validation": None if average is AVERAGES["swa"] else make_batches(count=2)}

    @each_pinning_guard
    def test_a_pinned_run_equals_one_that_was_pinned_by_hand(self, average, options, make_guard):
        model, batches = partial(Net, norm=nn.BatchNorm1d), make_batches(OVERFLOWS)
        state = fit(model(), batches, make_guard(), average(), **options)
        assert_same(state, fit(model(), batches, PinAt(1), average(), **options))

    @pytest.mark.parametrize("guard_first", [False, True])
    def test_the_average_of_half_weights_follows_fp32(self, average, options, guard_first):
        model, batches = partial(Net, norm=nn.BatchNorm1d), make_batches(OVERFLOWS)
        callbacks = [average(), AmpGuard()][:: -1 if guard_first else 1]
        state = fit(model(), batches, *callbacks, precision="16-true", **options)
        assert_near(state, fit(model(), batches, average(), precision="32-true", **options), atol=2e-3)

    def test_updates_too_small_for_the_half_weights_reach_the_saved_average(self, average):
        """Validation swaps the average into the model and back, which must cost neither any precision."""
        saved = []
        for precision, guards in (("bf16-true", [MasterWeights()]), ("32-true", [])):
            small = partial(torch.optim.SGD, lr=1e-4)
            averaging = (
                average() if average is not AVERAGES["swa"] else StochasticWeightAveraging(1e-4, 2, 1, device=None)
            )
            trainer = make_trainer(*guards, averaging, precision=precision, max_epochs=3)
            trainer.fit(Net(optimizer=small), loader(make_batches()), loader(make_batches(count=1)))
            trainer.save_checkpoint("saved.ckpt")
            saved.append(torch.load("saved.ckpt", weights_only=False)["state_dict"])
        assert_near(*saved, atol=2e-6)

    def test_a_bad_batch_stays_out_of_the_average(self, average, options):
        state = fit(Net(norm=nn.BatchNorm1d), make_batches({2: "nan"}), guard := AmpGuard(), average(), **options)
        assert {(incident.cause, incident.action) for incident in guard.incidents} == {("data", "skipped")}
        assert all(value.isfinite().all() for value in state.values())


def test_an_averaged_run_with_masters_resumes_bit_for_bit():
    def run(name, **options):
        callbacks = AmpGuard(), AVERAGES["ema"](), ModelCheckpoint(".", name)
        fit(
            Net(),
            make_batches(OVERFLOWS),
            *callbacks,
            validation=make_batches(),
            precision="16-true",
            enable_checkpointing=True,
            **options,
        )
        saved = torch.load(f"{name}.ckpt", weights_only=True)
        return saved["state_dict"], saved["current_model_state"]

    run("first")
    assert_same(run("resumed", ckpt_path="first.ckpt", max_epochs=2), run("unbroken", max_epochs=2))


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)
class TestCopies:
    @staticmethod
    def assert_pinned_and_independent(twin, model):
        batch = twin.on_device(make_batch(0, "overflow"))
        with torch.autocast(twin.device.type, torch.float16), torch.no_grad():
            assert twin(batch).isfinite().all()
            twin.wide.weight.zero_()
            assert not twin.features(batch).any()
        assert model.wide.weight.any()

    def test_a_copy_of_a_pinned_model_is_pinned_and_has_its_own_weights(self, copier):
        model = keep_in_fp32(Net(), {"": "own", **PIN})
        self.assert_pinned_and_independent(copier(model), model)

    @each_fp16
    def test_so_is_a_copy_made_during_a_run(self, copier, precision):
        twins = []
        copying = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda _, model: twins.append(copier(model)))
        fit(model := Net(), make_batches(OVERFLOWS), AmpGuard(), copying, precision=precision)
        self.assert_pinned_and_independent(twins[0], model)

    def test_a_copy_of_a_used_guard_keeps_its_record_and_works(self, copier):
        fit(Net(), make_batches(OVERFLOWS), guard := AmpGuard())
        twin = copier(guard)
        fit(Net(), make_batches({1: "overflow", 2: "nan"}), twin)
        assert story(twin) == [(1, "precision", "pinned"), (2, "data", "skipped")]
        assert story(guard) == [(1, "precision", "pinned")]


class Tunable(Net):
    validation_step = None

    def __init__(self, faults=None):
        super().__init__()
        self.lr, self.batch_size, self.faults = 0.05, 1, faults

    def train_dataloader(self):
        batches = make_batches(self.faults, count=8)
        return DataLoader(batches, self.batch_size, collate_fn=lambda some: some[0], generator=torch.Generator())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


@pytest.mark.parametrize(("precision", "faults"), [("16-mixed", {2: "nan"}), ("16-true", {2: "nan", 5: "overflow"})])
@pytest.mark.parametrize(
    "tune",
    [
        lambda tuner, model: tuner.lr_find(
            model, max_lr=1e12, num_training=30, early_stop_threshold=None, update_attr=False
        ),
        lambda tuner, model: tuner.scale_batch_size(model, max_trials=2, init_val=1),
    ],
    ids=["lr_find", "scale_batch_size"],
)
def test_the_tuner_leaves_no_trace_in_the_run_that_follows(precision, faults, tune):
    def run(tuned):
        model, guard = Tunable(faults), AmpGuard()
        trainer = make_trainer(guard, precision=precision)
        if tuned:
            tune(Tuner(trainer), model)
            model.batch_size = 1
        trainer.fit(model)
        trainer.save_checkpoint("saved.ckpt")
        return torch.load("saved.ckpt", weights_only=True)["state_dict"], guard.status, story(guard)

    (state, *record), (untuned_state, *untuned_record) = run(True), run(False)
    assert record == untuned_record
    assert_same(state, untuned_state)


@each_guard
def test_fast_dev_run_is_guarded(make_guard):
    state = fit(
        Net(), make_batches({0: "nan"}), guard := make_guard(), validation=make_batches({0: "nan"}), fast_dev_run=True
    )
    assert [(i.stage, i.action) for i in guard.incidents] == [("train", "skipped"), ("validate", "reported")]
    assert_same(state, state_of(Net()))


@pytest.mark.parametrize("same_trainer", [False, True])
@pytest.mark.parametrize(
    ("make_guard", "precision"), [(AmpGuard, "16-mixed"), (AmpGuard, "16-true"), (MasterWeights, "bf16-true")]
)
def test_fit_called_twice_keeps_pins_masters_and_scale(make_guard, precision, same_trainer):
    make_model = partial(
        Net, norm=nn.LayerNorm, optimizer=partial(torch.optim.SGD, lr=0.05)
    )  # fit makes a new optimizer
    model, guard, batches = make_model(), make_guard(), make_batches({**OVERFLOWS, 4: "nan"})
    trainer = make_trainer(guard, precision=precision)
    trainer.fit(model, loader(batches))
    if same_trainer:
        trainer.fit_loop.max_epochs = 2
    else:
        trainer = make_trainer(guard, precision=precision)
    trainer.fit(model, loader(batches))
    assert_same(
        state_of(model), fit(make_model(), batches, unbroken := make_guard(), precision=precision, max_epochs=2)
    )
    assert guard.status == unbroken.status


class WithBackbone(Net):
    def __init__(self):
        super().__init__(norm=nn.BatchNorm1d)
        self.backbone = nn.ModuleList([self.body, self.wide])


def test_backbone_finetuning_is_unchanged_with_a_pin():
    batches, finetuning = make_batches(OVERFLOWS), partial(BackboneFinetuning, 1)
    state = fit(WithBackbone(), batches, AmpGuard(), finetuning(), max_epochs=3)
    assert_same(state, fit(WithBackbone(), batches, PinAt(1), finetuning(), max_epochs=3))


def test_a_backbone_of_half_weights_gets_masters_when_it_thaws():
    batches, finetuning = make_batches(OVERFLOWS), partial(BackboneFinetuning, 1)
    state = fit(WithBackbone(), batches, AmpGuard(), finetuning(), precision="16-true", max_epochs=3)
    assert_near(state, fit(WithBackbone(), batches, finetuning(), precision="32-true", max_epochs=3))
    assert not torch.equal(state["body.0.weight"], WithBackbone().body[0].weight.half())


@each_fp16
def test_lora_trains_its_adapters_alone_beside_a_pinned_frozen_layer(precision):
    import peft

    def adapted():
        return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["body.0", "head"]), Net())

    batches, start = make_batches({**OVERFLOWS, 2: "nan"}), state_of(adapted())
    trainer = make_trainer(guard := AmpGuard(), precision=precision)
    trainer.fit(adapted(), loader(batches))
    trainer.save_checkpoint("saved.ckpt")
    state = torch.load("saved.ckpt", "cpu", weights_only=True)["state_dict"]
    assert guard.fp32_modules == PIN
    assert [name for name in state if not torch.equal(state[name], start[name])] == [n for n in state if "lora" in n]
    assert_near(state, fit(adapted(), make_batches(OVERFLOWS, without=[2]), precision="32-true"))


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.cpu_only("the simulated device has no sparse tensors")
class TestSparseGradients:
    @each_guard
    def test_a_bad_batch_costs_only_itself(self, make_guard, accumulate):
        options = {"accumulate_grad_batches": accumulate}
        state = fit(Embeds(), make_batches({1: "nan", 2: "root", 3: "glitch"}), make_guard(), **options)
        assert_same(state, fit(Embeds(), make_batches({1: "muted", 2: "muted"}), **options))

    @pytest.mark.parametrize("optimizer", [None, torch.optim.Adagrad], ids=["sgd", "adagrad"])
    def test_half_weights_follow_fp32(self, accumulate, optimizer):
        options, batches = {"accumulate_grad_batches": accumulate}, make_batches(OVERFLOWS)
        state = fit(Embeds(optimizer), batches, AmpGuard(init_scale=2**24), precision="16-true", **options)
        assert_near(state, fit(Embeds(optimizer), batches, precision="32-true", **options), atol=2e-3)
