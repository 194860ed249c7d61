import subprocess
import sys
import tomllib
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from amp_recipes import Action, Cause, command
from amp_recipes.doctor import cli
from amp_recipes.doctor.faults import FAULTS, check_fault
from amp_recipes.doctor.finding import Grade
from amp_recipes.doctor.kernels import COMMON, REPORTED, check_kernel
from amp_recipes.doctor.overhead import measure_overhead
from amp_recipes.recipes.faults import SimulatedFaultyConvolution
from amp_recipes.torch_hooks.kernel_overrides import wrap_kernel
from tests.toys import DEVICE

CPU = torch.device("cpu")
BY_CAUSE = {fault.cause: fault for fault in FAULTS}


def test_each_cause_has_one_fault():
    assert sorted(fault.cause for fault in FAULTS) == sorted(set(Cause) - {Cause.UNKNOWN})


@pytest.mark.parametrize("cause", BY_CAUSE)
def test_the_guard_handles_the_simulated_fault(cause):
    finding = check_fault(BY_CAUSE[cause], DEVICE)
    assert finding.grade is Grade.OK, finding
    assert "simulated" in finding.name


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"inject": lambda drill: None}, "saw nothing"),
        ({"module": "head"}, "got precision, pinned"),
        ({"action": Action.SKIPPED}, "got precision, pinned"),
        ({"steps": 1}, "the loss went from"),
        ({"options": {"patience": 0}}, "raised ValueError"),
    ],
)
def test_any_other_outcome_fails(change, said):
    finding = check_fault(replace(BY_CAUSE[Cause.PRECISION], **{"steps": 2, **change}), DEVICE)
    assert (finding.grade, said in finding.detail) == (Grade.FAILED, True)


def test_sound_kernels_pass():
    assert [finding for op in COMMON if (finding := check_kernel(op, DEVICE)).grade is not Grade.OK] == []


def raising(result):
    raise RuntimeError("not implemented (simulated)")


@pytest.mark.parametrize(
    ("op", "corrupt", "grade"),
    [
        ("gelu", lambda result: 1.02 * result, Grade.FAILED),
        ("gelu_backward", torch.zeros_like, Grade.FAILED),
        ("gelu", raising, Grade.NOT_RUN),
    ],
)
def test_a_simulated_fault_without_nan_is_seen_too(op, corrupt, grade):
    def faulty(kernel, *args, **kwargs):
        result = kernel(*args, **kwargs)
        return corrupt(result) if result.dtype == torch.float16 else result

    with wrap_kernel(f"aten::{op}", "CPU", faulty):
        assert check_kernel(next(op for op in COMMON if op.name == "GELU"), CPU).grade is grade


def test_a_simulated_gtx_16xx_fault_reaches_the_verdict_and_the_bug_report(monkeypatch, capsys, caplog):
    for name, shorter in {"REPORTED": REPORTED[:1], "COMMON": COMMON[:1], "FAULTS": FAULTS[:1]}.items():
        monkeypatch.setattr(cli, name, shorter)
    monkeypatch.setattr(cli, "measure_overhead", partial(measure_overhead, blocks=2))
    monkeypatch.setattr(sys, "argv", ["amp-recipes", "doctor", "--device", "cpu"])
    with SimulatedFaultyConvolution([(124, 3, 32, 32)]), pytest.raises(SystemExit, match="1"):
        command.main()
    printed, block, _ = capsys.readouterr().out.split("```")
    assert "1 kernel(s) gave wrong results" in printed
    for words in (torch.__version__, "1 of 2 kernels, 1 of 1 simulated", "124x3x32x32 to 64: fp16 gives NaN", "median"):
        assert words in block
    assert caplog.records == []


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_a_device_that_cannot_be_used_is_named(name, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["--device", name])
    assert f"torch cannot use {name!r} here" in capsys.readouterr().err


def test_the_command_still_lists_the_recipes(monkeypatch, capsys):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["amp-recipes"] == f"{command.__name__}:main"
    monkeypatch.setattr(sys, "argv", ["amp-recipes"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")  # so that it is restored
    command.main()
    assert "amp-recipes +recipe=vgg_frcnn" in capsys.readouterr().out


@pytest.mark.slow
def test_the_whole_command_passes_without_lightning_or_the_recipes_packages():
    script = """
import sys
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "hydra", "torchvision", "sklearn"]))
from amp_recipes.command import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "doctor", "--device=cpu"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "The guard named and handled every simulated fault." in done.stdout
