"""Runs the code of the README and the docs as it is printed, with the names that it leaves to the reader."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import transformers
from torch import nn

from amp_recipes import CpuFp16, Guard, remove_pins
from benchmarks.campaign.zero import deepspeed_on_these_ranks, zero_config
from tests.hosts.hugging_face import forget_accelerate, make_accelerator
from tests.toys import Toy, mlp, overflowing_mlp, regression

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.cpu_only("the pages choose their own device")


def blocks_of(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


# Unpacking fails when a page gains a block, which then needs its test.
CALLBACK, WITHOUT_A_GPU = blocks_of("README.md")
(COMMANDS,) = blocks_of("README.md", "bash")
LIGHTNING, SERVED, TRANSFORMERS = blocks_of("docs/trainer.md")
PLAIN_LOOP, ACCELERATE, FABRIC, SAVING = blocks_of("docs/training-loop.md")
CURE, SAVED_PINS, BY_HAND = blocks_of("docs/serving.md")
(DEEPSPEED,) = blocks_of("docs/setups.md")
(DIAGNOSE,) = blocks_of("docs/reference.md")
(READ_LOG,) = blocks_of("docs/dashboard.md")


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x, y=None):
        prediction = self.layer(x)
        if y is None:
            return prediction
        return transformers.modeling_outputs.SequenceClassifierOutput(nn.functional.mse_loss(prediction, y), prediction)


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    forget_accelerate()
    yield
    forget_accelerate()


@pytest.fixture
def names():
    """A reader's script up to the block. The second of its three batches holds NaN."""
    model = Regression()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = [(torch.randn(8, 4), torch.randn(8, 1)) for _ in range(3)]
    loader[1][0][0] = torch.nan
    script = {"model": model, "optimizer": optimizer, "loader": loader, "loss_fn": nn.functional.mse_loss}
    script |= {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 10), "start": model.layer.weight.clone()}
    exec("import torch", script)
    yield script
    if "guard" in script:
        script["guard"].close()


def as_samples(loader):
    return [{"x": x, "y": y} for batch in loader for x, y in zip(*batch, strict=True)]


def assert_trained_past_the_bad_batch(names):
    skipped = [incident.cause for incident in names["guard"].incidents if incident.action == "skipped"]
    weight = next(names["model"].parameters())
    assert skipped == ["data"] and weight.isfinite().all() and not weight.equal(names["start"])


@pytest.mark.filterwarnings("ignore:.*16-mixed")
def test_the_readmes_callback_trains_past_a_bad_batch():
    names = {"Trainer": partial(L.Trainer, accelerator="cpu", max_epochs=1, logger=False)}
    exec(CALLBACK, names)
    names["trainer"].fit(model := Toy(mlp(), regression(3, nan_in=[1])))
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_the_readmes_script_gives_its_message_and_is_nan_without_the_guard():
    exec(compile(WITHOUT_A_GPU, "train.py", "exec"), names := {})
    assert [f"{incident.message}\n" for incident in names["guard"].incidents] == blocks_of("README.md", "text")
    assert names["loss"].isfinite() and names["guard"].status.skipped_batches == 0
    with torch.autocast("cpu", torch.float16):
        assert remove_pins(names["model"])(names["x"]).isnan().any()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.slow
def test_the_readmes_commands(tmp_path):
    """Cut short, and in this environment. `.ci/run` has them set one up."""
    run, test = (line.partition("#")[0].split() for line in COMMANDS.splitlines())
    installed = [f"VENV={sys.prefix}", *(f"--assume-old={sys.prefix}/.installed-{each}" for each in ("recipes", "dev"))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}

    def make(command, arguments):
        command = [*command, *installed, f"ARGS={arguments}"]
        return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    make(run, f"fault.rate=1 trainer.max_steps=2 trainer.limit_val_batches=1 hydra.run.dir={tmp_path}")
    assert '"transient"' in (tmp_path / "incidents.jsonl").read_text()
    assert " passed" in make(test, "-n 0 -p no:cacheprovider tests/test_notebooks.py")


def test_the_transformers_block(names):
    args = transformers.TrainingArguments("out", num_train_epochs=1, use_cpu=True, disable_tqdm=True)
    names.update(Trainer=transformers.Trainer, args=args, data=as_samples(names["loader"]))
    exec(TRANSFORMERS, names)
    assert_trained_past_the_bad_batch(names)


def test_the_accelerate_block(names):
    loader = torch.utils.data.DataLoader(as_samples(names["loader"]), batch_size=8)
    names.update(accelerator=make_accelerator("bf16"), loader=loader)
    exec(ACCELERATE, names)
    assert_trained_past_the_bad_batch(names)


def test_the_fabric_block(names):
    names["fabric"] = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    exec(FABRIC, names)
    assert_trained_past_the_bad_batch(names)
    assert names["scheduler"].last_epoch == 2


def test_the_plain_loop_and_its_log(names, capsys):
    exec(PLAIN_LOOP, names)
    assert_trained_past_the_bad_batch(names)
    assert names["scheduler"].last_epoch == 2 and Path("runs/1/incidents.jsonl").exists()
    exec(READ_LOG, names)
    assert capsys.readouterr().out == "1 data layer\n"


def deepspeed_block(rank):
    with deepspeed_on_these_ranks() as deepspeed:
        model = mlp()
        script = {"deepspeed": deepspeed, "Guard": Guard, "F": nn.functional, "config": zero_config(2, torch.bfloat16)}
        script |= {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
        script["loader"] = [[x.bfloat16() for x in batch] for batch in regression(3, nan_in=[1])]
        script["start"] = model[0].weight.bfloat16()
        exec(DEEPSPEED, script)
        assert_trained_past_the_bad_batch(script)


def test_the_deepspeed_block(pair):
    pair.run(deepspeed_block)


def test_saving_and_resuming(names):
    save, resume = SAVING.split("\n\n")
    names["path"] = "state.pt"
    exec(PLAIN_LOOP.replace("guard.close()", save), names)
    names["model"] = Regression()
    names["guard"].close()
    names["guard"] = names["Guard"](names["model"])
    exec(resume, names)
    assert_trained_past_the_bad_batch(names)


def test_a_lightning_run_is_cured_and_served_in_half_precision():
    class MyModule(Toy):
        def __init__(self):
            super().__init__(overflowing_mlp(), regression(2))

    def on_a_cpu(*, precision, callbacks):
        return L.Trainer(accelerator="cpu", plugins=[CpuFp16()], callbacks=callbacks, max_epochs=1, logger=False)

    exec(LIGHTNING + SERVED, names := {"Trainer": on_a_cpu, "MyModule": MyModule, "model": MyModule()})
    served = names["served"]
    x = regression()[0][0].half()
    assert served.net(x).isfinite().all()
    assert not remove_pins(served).net(x).isfinite().all()


def test_the_calls_of_cure_give_finite_results_and_their_pins_can_be_loaded():
    model = overflowing_mlp().half()
    model.generate = lambda x, max_new_tokens: model(x).argmax(-1)
    vae = overflowing_mlp().half()
    x = regression()[0][0].half()

    def pipe(prompt):
        return SimpleNamespace(images=[vae(x).nan_to_num(0, 0, 0)])

    assert not pipe("").images[0].any()
    names = {"pipe": pipe, "model": model, "inputs": {"x": x}, "x": x, "build_model": overflowing_mlp}
    exec(CURE + SAVED_PINS, names)
    assert names["image"].all() and names["logits"].isfinite().all()
    assert names["model"] is not model and names["model"](x).isfinite().all()


def test_pinning_by_hand_widens_the_modules_named():
    model = nn.ModuleDict({"encoder": nn.ModuleDict({"ffn": nn.Linear(2, 2), "attention": nn.Linear(2, 2)})})
    model["head"] = nn.Linear(2, 2)
    exec(BY_HAND, {"model": model})
    wide = [name for name, weight in model.half().named_parameters() if weight.dtype == torch.float32]
    assert wide == ["encoder.ffn.weight", "encoder.ffn.bias", "head.weight", "head.bias"]


def test_the_diagnose_block_explains_an_overflow(names, capsys):
    x, y = names["loader"][0]
    exec(DIAGNOSE, names | {"x": 1e6 * x, "y": y})
    assert "fp16 overflow in layer" in capsys.readouterr().out
