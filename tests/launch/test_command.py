"""Real processes. Each that imports torch takes seconds, so one launch shows several things."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import amp_recipes
from amp_recipes.reporting import read_incidents
from amp_recipes.reporting.page.folder import read_folder

pytestmark = pytest.mark.cpu_only("the programs choose their own device")

BESIDE_THE_PACKAGE = str(Path(amp_recipes.__file__).parents[1])


def command(*arguments, path=()):
    """Only the launcher is told where the package is."""
    start = f"import sys; sys.path.insert(0, {BESIDE_THE_PACKAGE!r}); from amp_recipes.command import main; main()"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path)), "OMP_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, "-c", start, *arguments], capture_output=True, text=True, env=environment, timeout=240
    )


@pytest.mark.parametrize("form", [["program.py"], ["-m", "program"], ["--", sys.executable, "program.py"]])
def test_arguments_output_and_status_are_the_programs_and_torch_is_not_imported_for_it(form, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("mark = 'ran'")
    program = "import sys, sitecustomize as s; print(sys.argv[1:], s.mark, 'torch' in sys.modules); sys.exit(3)"
    Path("program.py").write_text(program)
    done = command("run", *form, "--explain", "-m", "a b", "--", "--help", path=[tmp_path / "site"])
    assert (done.returncode, done.stderr) == (3, "")
    assert done.stdout == "['--explain', '-m', 'a b', '--', '--help'] ran False\n"


def test_a_signal_ends_it_as_it_would_the_program():
    assert command("run", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_an_old_torch_is_named_and_the_program_runs(tmp_path):
    Path("torch.py").write_text("__version__ = '2.4.1+cu121'")
    Path("program.py").write_text("import torch; print('ran')")
    done = command("run", "program.py")
    assert done.stdout == "ran\n" and "torch 2.4.1+cu121 is older than 2.10" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--help"], 0, "amp-recipes run train.py"),
        (["run", "--help"], 0, "--max-fp32-share"),
        (["--help"], 0, "amp-recipes report FOLDER"),
        (["run"], 2, "name the program"),
        (["run", "--", "no-such-program"], 127, "cannot start 'no-such-program'"),
    ],
)
def test_help_and_mistakes(arguments, status, words):
    done = command(*arguments)
    assert done.returncode == status and words in done.stdout + done.stderr


RESTARTING = """
import os, sys

if len(sys.argv) == 1:
    os.execv(sys.executable, [sys.executable, __file__, "again"])

import torch

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)).half()
with torch.no_grad():
    model(torch.ones(4).half())
    print("torch._dynamo" in sys.modules)
    model[0].weight[0] = 1e4
    print(model(torch.full((4,), 100.0).half()).isfinite().all().item())
"""


def test_a_program_that_starts_itself_again_is_cured_and_healthy_inference_imports_no_compiler():
    Path("serve.py").write_text(RESTARTING)
    done = command("run", "serve.py")
    assert (done.returncode, done.stdout) == (0, "False\nTrue\n") and "overflow in module '0'" in done.stderr


RANKS = """
import json, sys

for name in ("lightning", "pytorch_lightning", "hydra", "tqdm", "psutil", "pydantic", "PIL", "tensorboard", "yaml"):
    sys.modules[name] = None  # as if it were not installed
sys.modules["matplotlib"] = None

import torch
import torch.distributed as dist
from torch import nn


def main(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.utils.data.TensorDataset(torch.randn(48, 4), torch.randn(48, 1))
    losses = []
    for step, (x, y) in enumerate(torch.utils.data.DataLoader(data, 8, num_workers=1, multiprocessing_context="fork")):
        x = x * 1e6 if (rank, step) == (1, 1) else x
        y = y * torch.nan if (rank, step) == (0, 3) else y
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(bool(loss.isfinite()))
    weights = [weight.tolist() for weight in model.parameters()]
    with open(f"rank{rank}.json", "w") as file:
        json.dump([losses, weights], file, allow_nan=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    other = torch.multiprocessing.get_context("spawn").Process(target=main, args=(1,))
    other.start()
    main(0)
    other.join()
    sys.exit(other.exitcode)
"""


@pytest.mark.slow
def test_spawned_ranks_with_only_torch_are_cured_each_alone_and_stay_in_step(tmp_path):
    Path("train.py").write_text(RANKS)
    done = command("run", "--log-dir", "log", "train.py", str(tmp_path / "store"))
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    (losses, weights), (other_losses, other_weights) = (json.loads(Path(f"rank{n}.json").read_text()) for n in (0, 1))
    assert losses == [True, True, True, False, True, True] and all(other_losses) and weights == other_weights
    found = {(incident.step, incident.rank, incident.action) for incident in read_incidents("log")}
    assert found == {(1, 1, "pinned"), (3, 0, "skipped"), (3, 1, "skipped")}
    assert Path("log/model-rank1/fp32_pins.json").exists()
    (run,), _ = read_folder("log")
    assert {part.rank: len(part.losses) for part in run.parts} == {0: 5, 1: 6} and len(run.incidents) == 3
