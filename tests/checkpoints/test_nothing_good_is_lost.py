"""In each host that saves checkpoints: rotation, a full disk and a stop lose no good weights. Faults are simulated."""

import errno
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from huggingface_hub.utils import filter_repo_objects
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

from amp_recipes import AmpGuard, NumericsError, attach
from amp_recipes.checkpoints import files
from tests.divergence.runs import adam, batches, spike
from tests.hosts.accelerate_driver import fresh_state
from tests.hosts.driver import squared_error
from tests.hosts.transformers_driver import Model
from tests.toys import Toy, fit, mlp

pytestmark = pytest.mark.cpu_only("these hosts know no simulated device")
EVERY, NEVER = 4, 1000


@pytest.fixture(autouse=True)
def fresh():
    with fresh_state():
        yield


def loop(guard, net, optimizer, backward, save, data, ruin):
    protect = guard.protect if guard else lambda function: function
    for step, batch in enumerate(data):
        optimizer.zero_grad()
        protect(lambda batch: backward(squared_error(net, batch)))(batch)
        optimizer.param_groups[0]["lr"] = 30.0 if step == ruin else 0.02
        optimizer.step()
        if (step + 1) % EVERY == 0:
            save()


def lightning(folder, net, data, ruin=NEVER, guarded=True, name="{step}"):
    def optimizer(toy):
        made = adam(toy.parameters())
        return [made], [{"scheduler": spike(ruin)(made), "interval": "step"}]

    saver = ModelCheckpoint(folder, name, every_n_train_steps=EVERY, enable_version_counter=False)
    callbacks = [AmpGuard(), saver] if guarded else [saver]
    fit(Toy(net, data, optimizer=optimizer), *callbacks, precision="32-true", enable_checkpointing=True)


def lightning_one_name(folder, net, data, ruin=NEVER, guarded=True):
    lightning(folder, net, data, ruin, guarded, name="latest")


def accelerate(folder, net, data, ruin=NEVER, guarded=True, numbered=True):
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=numbered, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    with attach(accelerator, net) if guarded else nullcontext() as guard:
        prepared = accelerator.prepare(net, adam(net.parameters()))
        loop(guard, *prepared, accelerator.backward, lambda: accelerator.save_state(folder / "latest"), data, ruin)


def accelerate_one_name(folder, net, data, ruin=NEVER, guarded=True):
    accelerate(folder, net, data, ruin, guarded, numbered=False)


def fabric(folder, net, data, ruin=NEVER, guarded=True):
    host = L.Fabric(accelerator="cpu")
    with attach(host, net) if guarded else nullcontext() as guard:
        model, optimizer = host.setup(net, adam(net.parameters()))
        state = {"state_dict": model}
        loop(guard, model, optimizer, host.backward, lambda: host.save(folder / "latest.ckpt", state), data, ruin)


def make_trainer(folder, net, data, ruin=NEVER, rate=30.0, **settings):
    defaults = {"save_steps": EVERY, "save_total_limit": 1, "max_steps": len(data), "remove_unused_columns": False}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=1,
        disable_tqdm=True,
        train_sampling_strategy="sequential",
        **defaults | settings,
    )
    optimizer = adam(net.parameters())
    parts = Model(net, squared_error), arguments, lambda items: {"batch": items[0]}, data
    return Trainer(*parts, optimizers=(optimizer, spike(ruin, rate)(optimizer)))


def transformers(folder, net, data, ruin=NEVER, guarded=True):
    trainer = make_trainer(folder, net, data, ruin)
    if guarded:
        attach(trainer)
    trainer.train()


HOSTS = [lightning, lightning_one_name, accelerate, accelerate_one_name, fabric, transformers]
each_host = pytest.mark.parametrize("train", HOSTS)


def weights_in(path):
    found = load_file(path / "model.safetensors") if path.is_dir() else torch.load(path)["state_dict"]
    return {name.removeprefix("net."): weight for name, weight in found.items()}


def peaks(folder):
    paths = [*folder.rglob("*.ckpt"), *(path.parent for path in folder.rglob("model.safetensors"))]
    return {path: max(float(weight.abs().max()) for weight in weights_in(path).values()) for path in paths}


def listing(folder):
    own = ("scaler.pt", "amp_recipes.pt", "_amp_recipes", "run-*.json")  # the guard's state, and its history
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if not any(map(path.match, own)))


def with_nan(data, first, last):
    for batch in data[first:last]:
        batch[0][0, 0] = torch.nan
    return data


@each_host
def test_a_healthy_run_copies_nothing_and_ends_with_the_unguarded_files(train, tmp_path, monkeypatch):
    copies = []
    monkeypatch.setattr(files, "copy", lambda *paths: copies.append(paths))
    train(tmp_path / "guarded", mlp(), batches(12))
    train(tmp_path / "unguarded", mlp(), batches(12), guarded=False)
    assert listing(tmp_path / "guarded") == listing(tmp_path / "unguarded")
    assert copies == []


@each_host
@pytest.mark.parametrize("length", [8, 16], ids=["of the run", "before a save"])
def test_the_good_checkpoint_survives_a_ruinous_last_update_and_is_named(train, length, tmp_path, caplog):
    train(tmp_path, mlp(), batches(length), ruin=7)
    (good,) = [path for path, peak in peaks(tmp_path).items() if peak < 2]
    assert f"The last good checkpoint is {good}." in caplog.text


def test_without_hard_links_it_is_copied(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.link", refuse)
    accelerate_one_name(tmp_path, mlp(), batches(8), ruin=7)
    assert peaks(tmp_path)[tmp_path / "before-divergence" / "latest"] < 2


@each_host
def test_the_good_checkpoint_survives_a_disk_that_fills_up_during_a_save(train, tmp_path, monkeypatch):
    net, save, forwards = mlp(), torch.save, []
    net.register_forward_pre_hook(lambda *_: forwards.append(1))
    train(tmp_path / "reference", mlp(), batches(EVERY))
    (reference,) = peaks(tmp_path / "reference")

    def until_full(value, file, *args, **kwargs):
        if len(forwards) < 2 * EVERY:
            return save(value, file, *args, **kwargs)
        if isinstance(file, str | Path):
            Path(file).write_bytes(b"")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", until_full)
    with pytest.raises(OSError, match="No space"):
        train(tmp_path / "run", net, batches(12))
    whole = [path for path in peaks(tmp_path / "run") if all(file.stat().st_size for file in path.rglob("*"))]
    assert len(whole) == 1
    torch.testing.assert_close(weights_in(whole[0]), weights_in(reference), rtol=0, atol=0)


def test_a_healthy_save_gets_the_old_ones_room_on_a_tight_disk(tmp_path, monkeypatch):
    links = []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    monkeypatch.setattr("os.link", lambda *paths: links.append(paths))
    accelerate(tmp_path, mlp(), batches(12))
    assert links == [] and len(peaks(tmp_path)) == 1


@each_host
def test_a_stop_saves_the_healthy_weights_and_says_where(train, tmp_path):
    net = mlp()
    with pytest.raises(NumericsError, match="patience") as stop:
        train(tmp_path, net, with_nan(batches(20), 6, 20))
    path = Path(str(stop.value).rpartition("are saved in ")[2].removesuffix("."))
    torch.testing.assert_close(weights_in(path), dict(net.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("train", [lightning, accelerate, fabric, transformers])
def test_a_stop_for_a_bad_weight_saves_nothing(train, tmp_path):
    net, data, forwards = mlp(), batches(12), []

    def corrupt(*_):
        forwards.append(1)
        if len(forwards) > EVERY + 2:
            net[0].weight.data[0, 0] = torch.nan

    net.register_forward_pre_hook(corrupt)
    with pytest.raises(NumericsError) as stop:
        train(tmp_path, net, data)
    assert "are saved in" not in str(stop.value)
    assert [peak < 2 for peak in peaks(tmp_path).values()] == [True]


def test_transformers_checks_the_last_update(tmp_path):
    trainer = make_trainer(tmp_path, mlp(), batches(3), ruin=2, rate=torch.inf, save_strategy="no")
    attach(trainer)
    with pytest.raises(NumericsError, match="the optimizer wrote non-finite values"):
        trainer.train()


def test_a_second_train_can_roll_back_its_first_update(tmp_path):
    trainer = make_trainer(tmp_path, net := mlp(), batches(6), save_strategy="no")
    guard = attach(trainer, on_divergence="roll_back")
    trainer.train()
    trainer.optimizer.param_groups[0]["lr"] = torch.inf
    trainer.train()
    assert [incident.action for incident in guard.incidents] == ["rolled_back"]
    assert all(weight.isfinite().all() for weight in net.parameters())


@pytest.mark.parametrize("log_dir", [None, ".", "logs"])
def test_push_to_hub_would_upload_nothing_of_the_guards(log_dir, tmp_path):
    trainer = make_trainer(tmp_path, mlp(), with_nan(batches(16), 2, 3), ruin=7)
    with attach(trainer, save_batches=1, log_dir=log_dir and tmp_path / log_dir):
        trainer.train()
    files = [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()]
    assert any("incidents.jsonl" in file for file in files) and any("before-divergence" in file for file in files)
    assert list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"])) == []


def test_a_checkpoint_that_is_pushed_whole_holds_no_incidents(tmp_path):
    trainer = make_trainer(tmp_path, mlp(), with_nan(batches(4), 2, 3), hub_strategy="checkpoint")
    pushed = []
    trainer.args.push_to_hub = True
    trainer._push_from_checkpoint = lambda folder: pushed.append(torch.load(Path(folder, "amp_recipes.pt")))
    with attach(trainer) as guard:
        trainer.train()
    assert [(state["incidents"], state["skipped_batches"]) for state in pushed] == [([], 1)]
    assert len(guard.incidents) == 1


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_a_weights_only_save_after_a_run_has_the_masters_and_the_pins(precision, tmp_path):
    trainer = fit(Toy(mlp(), batches(3)), AmpGuard(fp32_modules=["net.0"]), precision=precision)
    trainer.save_checkpoint(tmp_path / "whole.ckpt")
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    saved = torch.load(tmp_path / "weights.ckpt")
    torch.testing.assert_close(saved["state_dict"], torch.load(tmp_path / "whole.ckpt")["state_dict"], rtol=0, atol=0)
    assert saved["state_dict"]["net.2.weight"].dtype == torch.float32
    assert list(saved["amp_recipes"]["fp32_modules"]) == ["net.0"]


def test_a_weights_only_save_after_a_ruined_run_is_refused(tmp_path):
    model = Toy(mlp(), batches(3), optimizer=lambda toy: torch.optim.SGD(toy.parameters(), torch.inf))
    with pytest.raises(NumericsError):
        fit(model, AmpGuard(), precision="32-true")
    with pytest.raises(NumericsError):
        model.trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    assert listing(tmp_path) == []


def test_a_run_that_needed_nothing_leaves_the_trainers_save_alone():
    assert "save_checkpoint" not in vars(fit(Toy(mlp(), batches(3)), AmpGuard()))
