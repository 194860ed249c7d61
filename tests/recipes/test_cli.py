import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning_utilities.core import rank_zero

from amp_recipes.recipes.conf_files import CONF_DIR
from tests.recipes.conftest import QUIET_CPU, logged_incidents

TINY = ["+recipe=pure_half", "data.image_size=8", "trainer.limit_train_batches=3", "trainer.limit_val_batches=1"]
TINY += ["trainer.max_epochs=1", *QUIET_CPU]
PLAIN = [*TINY, "precision=32-true", "guard=none"]

OWN_MODULE = """
import torch
from lightning.pytorch import LightningModule

class Own(LightningModule):
    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        loss = self.layer(batch * self.gain).float().mean()
        self.log("own/gain", self.gain)
        return loss

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(3, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-9)
"""

OWN_RECIPE = """# @package _global_
defaults:
  - override /guard: none
description: Größe
model:
  _target_: own_module.Own
  gain: 7.0
"""


@pytest.fixture
def own_files(tmp_path):
    (tmp_path / "mine/recipe").mkdir(parents=True)
    (tmp_path / "own_module.py").write_text(OWN_MODULE)
    yield tmp_path / "mine/recipe/own.yaml"
    sys.modules.pop("own_module", None)


def table_rows(text):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|"]
    return {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[2:]}


def test_no_arguments_list_the_recipes(command):
    done = command()
    assert done.status == 0
    for name in (
        "vgg_frcnn",
        "pure_half",
        "qlora",
        "resnet_eval",
        "shufflenet",
        "super_resolution",
        "long_context",
        "loss_spike",
        "t5_inference",
    ):
        assert f"\n  {name} " in done.out
    assert os.listdir() == []


def test_a_run_that_ends_non_finite_says_so_and_exits_with_1(command):
    done = command(*TINY, "guard=none")
    assert done.status == 1
    assert "The run ended with NaN or inf in the last training loss" in done.out


def test_a_stop_by_the_guard_is_summed_up_and_exits_with_1(command, own_files):
    done = command("model._target_=own_module.Own", "+model.gain=1e6", "guard.stop_on_incident=true", *QUIET_CPU)
    assert done.status == 1
    assert "The guard stopped the run. step 0" in done.out


def test_compare_prints_a_row_for_each_variant_over_the_seeds(command):
    done = command(*TINY, "compare=true", "seeds=2", "guard.patience=3", "hydra.run.dir=out")
    rows = table_rows(done.out)

    assert done.status == 0  # the unguarded run is meant to fail
    assert {name: (row["steps lost"], row["ended"]) for name, row in rows.items()} == {
        "fp32": ("0 of 3", "finite"),
        "unguarded": ("3 of 3", "non-finite"),
        "guarded": ("0 of 3", "finite"),
        "float_step": ("0 of 3", "finite"),
    }
    lowest, highest = map(float, rows["fp32"]["val/mse"].rstrip(")").partition("(")[2].split(" to "))
    assert lowest < highest
    assert Path("out/guarded/seed_1/checkpoints/last.ckpt").is_file()


def test_compare_exits_with_1_if_the_guarded_run_fails(command):
    others = ["variants.fp32=null", "variants.unguarded=null", "variants.float_step=null"]
    assert command(*TINY, "compare=true", "guard=none", *others).status == 1


def test_a_sweep_goes_on_after_a_failed_run_and_then_exits_with_1(command):
    done = command(*TINY, "--multirun", "guard=none,float_step", "hydra.sweep.dir=sweep")
    assert done.status == 1
    assert "ended with NaN or inf" in Path("sweep/0/train.log").read_text()
    assert "No NaN or inf" in Path("sweep/1/train.log").read_text()


def test_a_resumed_run_goes_on_from_its_checkpoint(command):
    command(*PLAIN, "hydra.run.dir=first")
    done = command(*PLAIN, "trainer.max_epochs=3", "resume=first/checkpoints/last.ckpt", "hydra.run.dir=second")
    assert "0 of 6" in done.out
    assert torch.load("second/checkpoints/last.ckpt")["global_step"] == 9


def test_the_users_own_module_is_guarded(command, own_files):
    done = command("model._target_=own_module.Own", "+model.gain=1e6", "hydra.run.dir=out", *QUIET_CPU)
    assert done.status == 0
    assert [(line["cause"], line["module"]) for line in logged_incidents("out")] == [("precision", "layer")]


@pytest.mark.parametrize(
    "content",
    [
        OWN_RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# Mine.\n{OWN_RECIPE}".encode(),
        OWN_RECIPE.partition("\n")[2].encode(),
    ],
    ids=["BOM and CRLF", "a comment first", "no package line"],
)
def test_a_recipe_file_works_however_it_was_saved(command, own_files, content):
    own_files.write_bytes(content)
    assert "Größe" in command("--config-dir", "mine").out
    done = command("+recipe=own", "--config-dir", "mine", *QUIET_CPU)
    assert done.status == 0
    assert "own/gain        7.000" in done.out
    config = command("+recipe=own", "--config-dir", "mine", "model.gain=3", "--cfg", "job").out
    assert "gain: 3" in config and "AmpGuard" not in config


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_recipe_file_in_another_encoding_is_named(command, own_files, encoding):
    own_files.write_text(OWN_RECIPE, encoding=encoding)
    assert "own.yaml is not UTF-8 text" in command("--config-dir", "mine").err
    assert "own.yaml is not UTF-8 text" in command("+recipe=own", "--config-dir", "mine").err
    own_files.with_name("child.yaml").write_text("# @package _global_\ndefaults: [own]")
    assert "is not YAML in UTF-8" in command("+recipe=child", "--config-dir", "mine").err


def test_a_byte_order_mark_that_hides_another_files_package_is_named(command, own_files):
    Path("mine/guard").mkdir()
    Path("mine/guard/own.yaml").write_text("# @package _global_\nguard: null", encoding="utf-8-sig")
    assert "own.yaml has a byte-order mark" in command("guard=own", "--config-dir", "mine").err


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("description", "precison", "unknown key precison. Did you mean precision"),
        ("gain:", "gian:", "unknown key model.gian. Did you mean gain?"),
        ("  gain", "\tgain", "own.yaml"),
        ("description: Größe", "fault: none", "override /guard: none"),
        ("description: Größe", "callbacks: {stop: {_targt_: a.B}}", "callbacks.stop has no _target_"),
        ("7.0", "${gian}", "gian"),
        ("description: Größe", "trainer: {enable_progress_bar: 'false'}", "must be true or false"),
    ],
)
def test_a_mistake_in_a_recipe_file_is_named(command, own_files, old, new, expected):
    own_files.write_text(OWN_RECIPE.replace(old, new), encoding="utf-8")
    done = command("+recipe=own", "--config-dir", "mine")
    assert done.status == 2
    assert expected in done.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["+recipe=vgg_frcn"], "no recipe named vgg_frcn. Did you mean vgg_frcnn?"),
        (["recipe=vgg_frcnn"], "+recipe=vgg_frcnn"),
        (["vgg_frcnn"], "Did you mean +recipe=vgg_frcnn?"),
        (["docter"], "Did you mean amp-recipes doctor?"),
        (["--recipe", "vgg_frcnn"], "Write +recipe=VALUE"),
        (["--data.images=pets"], "Write data.images=pets"),
        (["data.images=pets"], "Choose a recipe first"),
        (["+guard=none"], "leave out the plus: guard=none"),
        (["hydra.run.dir=/dev/null/out"], "Name another: hydra.run.dir=PATH"),
        (["+recipe=pure_half", "data.images=a${b}"], "Error: Interpolation key 'b' not found"),
        (["--config-dir", "nowhere"], "nowhere"),
        ([*PLAIN, "seed=one"], "seed"),
        ([*TINY, "guard=nome"], "Did you mean none?"),
        ([*TINY, "guard=null"], "no guard named null. Choose from: amp_guard"),
        (["trainer.max_epoch=3"], "unknown key trainer.max_epoch. Did you mean trainer.max_epochs"),
        (["gaurd.patience=3"], "Did you mean guard?"),
        (["max_epochs=3"], "Did you mean trainer.max_epochs?"),
        (["trainer.val_check_interval=0.5"], "needs a plus: +trainer.val_check_interval=0.5"),
        (["trainer.val_check_intervall=0.5"], "Did you mean +trainer.val_check_interval"),
        (["guard=none", "guard.patience=3"], "takes no options"),
        (["data.images=my", "photos"], """'data.images="my photos"'"""),
        (["+recipe=pure_half", "data.images=a,b"], """'data.images="a,b"'"""),
        ([*TINY, "guard.fp32_modules=[layer.1]"], "layers.1"),
    ],
)
def test_a_mistake_on_the_command_line_gets_a_short_message(command, arguments, expected):
    done = command(*arguments)
    message = done.err[done.err.index("Error: ") :]
    assert done.status == 2
    assert expected in message
    assert len(message.splitlines()) <= 4


@pytest.mark.parametrize("name", ["Größe (1)", 'a=b, "c" d\\'])
def test_the_quoting_that_is_offered_for_a_path_works(command, name):
    offered = command("+recipe=pure_half", f"data.images={name}").err.partition("write: ")[2]
    done = command("+recipe=pure_half", *shlex.split(offered))
    assert done.err.endswith(f"there is no folder {Path(name).absolute()}\n")


@pytest.mark.parametrize("name", ["01", "1.10", "[raw]"])
def test_a_path_that_looks_like_another_kind_of_value_is_taken_as_typed(command, name):
    done = command("+recipe=pure_half", f"data.images={name}")
    assert done.err.endswith(f"there is no folder {Path(name).absolute()}\n")


def test_hydras_short_flags_keep_their_meanings(command, own_files):
    own_files.write_text(OWN_RECIPE, encoding="utf-8")
    assert "gain: 7.0" in command("+recipe=own", "-cd", "mine", "-c", "job").out


def test_a_fault_that_is_turned_off_by_name_stays_off(command, own_files):
    own = ["model._target_=own_module.Own", "precision=32-true", "guard=none", *QUIET_CPU]
    done = command(*own, "fault=faulty_convolution", "fault_on_own_data=false")
    assert "No fault is simulated" in done.out


def test_a_file_error_during_training_keeps_its_traceback(command, own_files, tmp_path):
    (tmp_path / "own_module.py").write_text(OWN_MODULE.replace('self.log("own/gain", self.gain)', 'open("gone.txt")'))
    with pytest.raises(FileNotFoundError, match="gone"):
        command("model._target_=own_module.Own", "precision=32-true", "guard=none", *QUIET_CPU)


def test_lightnings_chatter_is_left_out(command, own_files, caplog, monkeypatch):
    monkeypatch.setattr(rank_zero.log, "filters", [])
    monkeypatch.setattr(rank_zero.log, "handlers", [caplog.handler])
    command("model._target_=own_module.Own", "precision=32-true", "guard=none", *QUIET_CPU)
    assert "GPU available" in caplog.text and "TPU available" not in caplog.text


def test_without_the_hub_the_message_gives_a_way_to_go_on(command, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    done = command("+recipe=resnet_eval", "data.image_size=8")
    assert done.status == 2
    assert "could not get timm/resnet18.a1_in1k" in done.err
    assert "model.weights=null" in done.err


@pytest.mark.slow
def test_ddp_runs_a_recipe_on_two_processes(tmp_path):
    arguments = ["+recipe=shufflenet", "trainer=ddp", "trainer.max_epochs=2", "data.sixteen_bit_from_epoch=1"]
    arguments += ["trainer.limit_train_batches=2", "trainer.limit_val_batches=1", *QUIET_CPU]
    done = subprocess.run(
        [sys.executable, CONF_DIR.parent / "train.py", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )

    assert done.returncode == 0, done.stderr
    assert "Starting with 2 processes" in done.stdout + done.stderr
    assert done.stdout.count("Summary") == 1
    (directory,) = tmp_path.glob("outputs/*/*")
    assert {(line["cause"], line["module"]) for line in logged_incidents(directory)} == {
        ("precision", "backbone.conv1.0")
    }
