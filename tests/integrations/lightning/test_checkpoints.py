import csv
import pickletools
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn

from amp_recipes import AmpGuard, Fp32Fallback, LossScaling, MasterWeights, NonFiniteCheck, keep_in_fp32, remove_pins
from tests.integrations.lightning.models import (
    PIN,
    Net,
    TwoOptimizers,
    assert_same,
    each_guard,
    each_pinning_guard,
    fit,
    loader,
    make_batches,
    make_trainer,
    state_of,
    story,
)
from tests.toys import DEVICE, mixed_precision, timeless

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format_1.ckpt"
EVENTFUL = {1: "nan", 2: "overflow", 4: "nan"}
adam_net = partial(Net, norm=nn.LayerNorm, optimizer=partial(torch.optim.Adam, lr=1e-2))


def run(path, model, *callbacks, faults=EVENTFUL, ckpt_path=None, **options):
    """Train, save a checkpoint at the end of the last epoch, and return it."""
    saver = ModelCheckpoint(".", path.removesuffix(".ckpt"), enable_version_counter=False)
    fit(model, make_batches(faults), *callbacks, saver, ckpt_path=ckpt_path, enable_checkpointing=True, **options)
    return torch.load(path, "cpu", weights_only=True)


def write_fixture():
    """How the committed checkpoint was made. It is never made again: later versions must open that very file."""
    trainer = make_trainer(AmpGuard(init_scale=2**24), precision="16-true")
    trainer.fit(adam_net(), loader(make_batches(EVENTFUL)))
    trainer.save_checkpoint(FIXTURE)
    saved = torch.load(FIXTURE, weights_only=True)
    for incident in saved["amp_recipes"]["incidents"]:
        incident["source"] = Path(incident["source"]).name
    torch.save(saved, FIXTURE)


def assert_same_training_state(ours, theirs):
    assert_same(ours["state_dict"], theirs["state_dict"])
    assert_same(*([optimizer["state"] for optimizer in saved["optimizer_states"]] for saved in (ours, theirs)))
    assert ours["global_step"] == theirs["global_step"]
    assert timeless(ours.get("amp_recipes")) == timeless(theirs.get("amp_recipes"))


@pytest.mark.parametrize("model", [adam_net, partial(TwoOptimizers, norm=nn.BatchNorm1d)], ids=["automatic", "manual"])
@pytest.mark.parametrize(
    ("make_guard", "precision"),
    [
        (partial(AmpGuard, init_scale=2**24, growth_interval=3), "16-mixed"),
        (partial(AmpGuard, init_scale=2**24, growth_interval=3), "16-true"),
        (AmpGuard, "bf16-true"),
        (Fp32Fallback, "16-mixed"),
        (NonFiniteCheck, "16-mixed"),
        (partial(LossScaling, growth_interval=3), "16-mixed"),
        (MasterWeights, "16-true"),
    ],
)
def test_stop_and_resume_equals_an_unbroken_run(model, make_guard, precision):
    run("first.ckpt", model(), make_guard(), precision=precision)
    resumed = run(
        "resumed.ckpt", model(), guard := make_guard(), precision=precision, max_epochs=3, ckpt_path="first.ckpt"
    )
    unbroken = run("unbroken.ckpt", model(), reference := make_guard(), precision=precision, max_epochs=3)
    if not model().automatic_optimization:  # a norm includes the other optimizer's old gradients, which nobody saves
        resumed["amp_recipes"]["gradients"] = unbroken["amp_recipes"]["gradients"]
    assert_same_training_state(resumed, unbroken)
    assert (guard.status, guard.incidents) == (reference.status, reference.incidents)
    assert guard.status.skipped_batches >= 6


def test_a_model_halved_by_hand_resumes_with_its_masters():
    run("first.ckpt", adam_net().half(), AmpGuard())
    resumed = run("resumed.ckpt", adam_net().half(), AmpGuard(), max_epochs=2, ckpt_path="first.ckpt")
    assert_same_training_state(resumed, run("unbroken.ckpt", adam_net().half(), AmpGuard(), max_epochs=2))


def test_skipped_batches_in_a_row_count_across_a_resume():
    faults = {0: "nan", 3: "nan", 4: "nan"}
    run("first.ckpt", Net(), AmpGuard(patience=3), faults=faults)
    with pytest.raises(RuntimeError, match="3 skipped batches in a row"):
        run("resumed.ckpt", Net(), AmpGuard(patience=3), faults=faults, max_epochs=2, ckpt_path="first.ckpt")


def test_the_audits_keep_their_rhythm_across_a_resume():
    def audited_steps(path, **options):
        logger = CSVLogger(".")
        run(path, Net(), AmpGuard(audit_every=4), faults={}, logger=logger, **options)
        with open(logger.experiment.metrics_file_path) as file:
            return [int(row["step"]) for row in csv.DictReader(file) if row.get("amp/grad_underflow")]

    first = audited_steps("first.ckpt")
    assert first + audited_steps("resumed.ckpt", max_epochs=2, ckpt_path="first.ckpt") == [0, 4, 8]


def test_a_checkpoint_needs_nothing_of_this_package_and_loads_into_the_plain_model():
    saved = run("saved.ckpt", model := adam_net(), AmpGuard(), precision="16-true")
    with zipfile.ZipFile("saved.ckpt") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    imported = {name.split()[0].split(".")[0] for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert imported == {"torch", "collections"}
    plain = Net.load_from_checkpoint("saved.ckpt", "cpu", norm=nn.LayerNorm, weights_only=True)
    assert_same(state_of(plain), saved["state_dict"])
    assert_same(state_of(plain.half()), state_of(remove_pins(model)))
    assert not torch.equal(saved["state_dict"]["head.weight"], model.head.weight.float())  # masters, not their rounding


@each_guard
@pytest.mark.parametrize("guarded_first", [False, True])
def test_the_guard_can_be_added_or_removed_at_a_resume(make_guard, guarded_first, recwarn):
    before, after = ([make_guard()], []) if guarded_first else ([], [make_guard()])
    run("first.ckpt", adam_net(), *before, faults={})
    resumed = run("resumed.ckpt", adam_net(), *after, faults={}, max_epochs=2, ckpt_path="first.ckpt")
    unguarded = run("unguarded.ckpt", adam_net(), faults={}, max_epochs=2)
    resumed.pop("amp_recipes", None)
    assert_same_training_state(resumed, unguarded)
    scaler = type(mixed_precision()).__name__
    assert resumed[scaler] == unguarded[scaler]
    assert not [warning for warning in recwarn if "callback" in str(warning.message).lower()]


@pytest.mark.parametrize("guarded_first", [False, True])
def test_half_weights_resume_with_or_without_masters(guarded_first):
    before, after = ([AmpGuard()], []) if guarded_first else ([], [AmpGuard()])
    run("first.ckpt", Net(), *before, faults={}, precision="16-true")
    resumed = run("resumed.ckpt", Net(), *after, faults={}, precision="16-true", max_epochs=2, ckpt_path="first.ckpt")
    fp32 = run("fp32.ckpt", Net(), faults={}, precision="32-true", max_epochs=2)
    torch.testing.assert_close(resumed["state_dict"], fp32["state_dict"], rtol=0, atol=3e-3, check_dtype=False)


@each_pinning_guard
@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("weights_only", [False, True])
def test_pins_apply_in_a_later_test_or_predict(make_guard, precision, weights_only):
    saver = ModelCheckpoint(".", "saved", save_weights_only=weights_only)
    fit(Net(), make_batches(EVENTFUL), AmpGuard(), saver, precision=precision, enable_checkpointing=True)
    batches = loader(make_batches({0: "overflow"}, count=1))
    fp32 = make_trainer(precision="32-true").predict(Net(), batches, ckpt_path="saved.ckpt")
    predicted = make_trainer(guard := make_guard(), precision=precision).predict(Net(), batches, ckpt_path="saved.ckpt")
    torch.testing.assert_close(predicted, fp32, rtol=0, atol=5e-3, check_dtype=False)
    make_trainer(tester := make_guard(), precision=precision).test(
        Net(), batches, ckpt_path="saved.ckpt", verbose=False
    )
    assert [(g.fp32_modules, g.incidents) for g in (guard, tester)] == [(PIN, [])] * 2


def test_the_stored_pins_serve_a_model_without_a_trainer():
    saved = run("saved.ckpt", Net(), AmpGuard())
    model = keep_in_fp32(Net.load_from_checkpoint("saved.ckpt"), saved["amp_recipes"]["fp32_modules"])
    with torch.autocast(DEVICE.type, torch.float16):
        assert model(model.on_device(make_batches({0: "overflow"})[0])).isfinite().all()


def test_a_callback_that_does_not_pin_says_that_it_ignores_stored_pins():
    run("saved.ckpt", Net(), AmpGuard())
    with pytest.warns(UserWarning, match="pins of 'wide' are ignored"):
        fit(Net(), make_batches(), NonFiniteCheck(), ckpt_path="saved.ckpt", max_epochs=2)


@each_guard
def test_a_newer_format_is_refused_before_the_model_is_touched(make_guard):
    saved = torch.load(FIXTURE, weights_only=True)
    saved["amp_recipes"]["format_version"] = 99
    torch.save(saved, "newer.ckpt")
    model = adam_net()
    with pytest.raises(ValueError, match=r"format version 99.*reads versions 1 to 3.*Upgrade"):
        fit(model, make_batches(), make_guard(), ckpt_path="newer.ckpt")
    assert_same(state_of(model), state_of(adam_net()))


@pytest.mark.parametrize(
    "damage", [{"fp32_modules": {"wide": "half"}}, {"incidents": [{}]}, {"losses": None}, {"causes": {"luck": 1}}]
)
def test_a_damaged_entry_is_refused_with_the_way_out(damage):
    saved = torch.load(FIXTURE, weights_only=True)
    saved["amp_recipes"].update(damage)
    torch.save(saved, "damaged.ckpt")
    with pytest.raises(ValueError, match=r"'amp_recipes' entry is damaged.*[dD]elete"):
        fit(adam_net(), make_batches(), AmpGuard(), ckpt_path="damaged.ckpt")


@pytest.mark.parametrize("guard_first", [False, True])
def test_a_checkpoint_written_on_an_exception_holds_pins_and_masters(guard_first):
    callbacks = [OnExceptionCheckpoint(".", "crash"), AmpGuard()][:: -1 if guard_first else 1]
    with pytest.raises(KeyError):
        fit(
            Net(),
            make_batches({**EVENTFUL, 5: "bug"}, count=6),
            *callbacks,
            precision="16-true",
            enable_checkpointing=True,
        )
    crashed, whole = (
        torch.load("crash.ckpt", "cpu", weights_only=True),
        run("whole.ckpt", Net(), AmpGuard(), precision="16-true"),
    )
    assert_same(crashed["state_dict"], whole["state_dict"])
    assert timeless(crashed["amp_recipes"]) == timeless(whole["amp_recipes"])


def test_asynchronous_saving_writes_the_same_checkpoint():
    later = run("later.ckpt", adam_net(), AmpGuard(), precision="16-true", plugins=[AsyncCheckpointIO()])
    assert_same_training_state(later, run("now.ckpt", adam_net(), AmpGuard(), precision="16-true"))


def test_the_committed_checkpoint_opens_and_resumes():
    saved = torch.load(FIXTURE, weights_only=True)
    resume = partial(run, "resumed.ckpt", precision="16-true", ckpt_path=FIXTURE)
    resumed = resume(adam_net(), guard := AmpGuard(), faults={}, max_epochs=2)
    assert story(guard) == [(1, "data", "skipped"), (2, "precision", "pinned"), (4, "data", "skipped")]
    assert (guard.fp32_modules, guard.status.skipped_batches) == (PIN, 2)
    assert guard.status.loss_scale == saved["amp_recipes"]["loss_scale"]["scale"] < 2**24
    fp32 = resume(adam_net(), faults={}, max_epochs=2, precision="32-true")
    torch.testing.assert_close(resumed["state_dict"], fp32["state_dict"], rtol=0, atol=1e-3)
    kept = resume(adam_net(), AmpGuard(), faults=dict.fromkeys(range(5), "nan"), max_epochs=2)  # no update lands
    assert_same(kept["state_dict"], saved["state_dict"])
