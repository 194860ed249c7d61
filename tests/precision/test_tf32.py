"""Pinned code is not rounded to TF32. There is no GPU here: the rounding is simulated, from torch's real switches."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard, diagnose, keep_in_fp32
from tests.toys import Apply, Toy, fit, mlp, overflowing_mlp, regression

SETTINGS = {
    "old": lambda: torch.set_float32_matmul_precision("high"),
    "new": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "new, inherited": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


@pytest.fixture(params=SETTINGS)
def tf32(request):
    SETTINGS[request.param]()
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        switch.fp32_precision = "none"


def is_on():
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def small_difference(x):
    """Simulated TF32: zero in fp16, and in fp32 too while the switch is on."""
    shifted = torch.ones_like(x) + 1e-4
    return (shifted.half().to(x.dtype) if is_on() else shifted) - 1


class RoundsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1e-4 / small_difference(gradient))


def rounds_in_forward(x):
    return x - small_difference(x).log() / 10


@pytest.mark.parametrize("function", [rounds_in_forward, RoundsInBackward.apply])
def test_one_narrow_pin_cures_a_failure_that_simulated_tf32_shares(tf32, function):
    fit(Toy(mlp(Apply(function)), regression(3)), guard := AmpGuard(), scale=8.0)
    assert (list(guard.fp32_modules), guard.status.skipped_batches, len(guard.incidents)) == (["net.1"], 0, 1)
    assert is_on()


def test_a_pin_for_an_overflow_keeps_tf32_until_a_later_one_needs_it_off(tf32):
    seen = []

    def look(x):
        if not guard.replaying:
            seen.append(is_on())
        return rounds_in_forward(x) if len(seen) > 3 else x

    net = overflowing_mlp().append(Apply(look))
    fit(Toy(net, regression(6)), guard := AmpGuard(audit_every=0), scale=8.0)
    assert ([incident.action for incident in guard.incidents], guard.status.skipped_batches) == (["pinned"] * 2, 0)
    assert seen == [True, True, True, True, False, False]


def test_diagnose_says_that_its_cure_needs_simulated_tf32_off(tf32):
    model = mlp(Apply(rounds_in_forward))
    incident = diagnose(model, torch.autocast("cpu", torch.float16)(lambda: model(torch.ones(2, 4))))
    assert (incident.cause, incident.module, is_on()) == ("precision", "1", True)
    assert "with TF32 off" in incident.message


@pytest.mark.parametrize("pins", [[], ["0"]])
def test_a_healthy_run_keeps_tf32(tf32, pins):
    seen = set()

    def look(x):
        seen.add(is_on())
        x.register_hook(lambda _: seen.add(is_on()))
        return x

    fit(Toy(keep_in_fp32(mlp(Apply(look)), pins), regression(3)), AmpGuard())
    assert seen == {True}


def test_a_pinned_model_is_compiled_once_and_without_tf32(tf32):
    compiled_with = []

    def backend(graph, inputs):
        compiled_with.append(is_on())
        return graph

    class Net(nn.Sequential):
        pass

    torch.compiler.reset()
    net = torch.compile(Net(*mlp()), backend=backend, fullgraph=True)
    fit(Toy(net, regression(4)), AmpGuard(fp32_modules=["net.0"]), accelerator="cpu")
    assert compiled_with == [False]


SWITCHES = """
import json, torch
from amp_recipes.precision.pins.tf32 import without_tf32
b = torch.backends
switches = [b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv, b.mkldnn.rnn]

def old(getter):
    try:
        return getter()
    except RuntimeError:
        return "raises"

def read():
    getters = [torch.get_float32_matmul_precision, lambda: b.cuda.matmul.allow_tf32, lambda: b.cudnn.allow_tf32]
    return [switch.fp32_precision for switch in switches], [old(getter) for getter in getters]

for setting in (
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = True; b.cudnn.rnn.fp32_precision = 'ieee'",
):
    exec(setting)
    before = read()
    with without_tf32("cuda"):
        inside = read()
    print(json.dumps([before, inside, read()]))
"""


def test_cudas_switches_go_off_and_come_back_and_stay_readable():
    """In a process of its own, since cuDNN's initial setting cannot be set again."""
    output = subprocess.run([sys.executable, "-c", SWITCHES], capture_output=True, text=True, check=True).stdout
    readings = [json.loads(line) for line in output.splitlines()]
    assert len(readings) == 6
    for before, inside, after in readings:
        assert "tf32" in before[0] and set(inside[0]) <= {"ieee", "none"}
        assert all(was == "raises" for was, now in zip(before[1], inside[1], strict=True) if now == "raises")
        assert after == before
    assert readings[2][0][0][3:] == 3 * ["none"]  # they followed their parent back, so they still inherit
