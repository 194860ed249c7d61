"""In every host the pins stay on the model when the run ends, and go into the host's own save."""

import copy

import pytest
import torch

from amp_recipes import load_pins, remove_pins
from amp_recipes.precision.pins.modes import mode_of, pins_of
from tests.hosts.plain_driver import PlainLoop
from tests.toys import mlp, overflowing_mlp, regression, trained_dtypes

PRECISIONS = pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
X = regression(1)[0][0]


def in_fp16(net):
    return copy.deepcopy(net).cpu().half()(X.half())


@PRECISIONS
def test_the_trained_model_works_until_its_pins_are_removed(host, precision):
    net = host(overflowing_mlp(), precision=precision).train(regression(2)).net
    exact = copy.deepcopy(net).cpu().float()(X)
    torch.testing.assert_close(in_fp16(net).float(), exact, atol=1e-2, rtol=0)
    remove_pins(net)
    assert not in_fp16(net).isfinite().all()
    assert trained_dtypes(net) == {torch.float16 if "true" in precision else torch.float32}


def test_a_model_without_a_pin_is_left_as_it_was(host):
    net = host(mlp(torch.nn.LayerNorm(16)), precision="16-true").train(regression(2)).net
    assert not any(map(mode_of, net.modules()))
    assert trained_dtypes(net) == {torch.float16}


@PRECISIONS
def test_the_next_guard_takes_the_pins_over_without_an_incident(host, precision):
    net = host(overflowing_mlp(), precision=precision).train(regression(2)).net
    vars(net).pop("_is_accelerate_prepared", None)  # or attach would refuse it
    second = host(net, precision=precision).train(regression(2))
    assert (second.incidents, second.pins) == ([], {"0": "all"})


@pytest.mark.parametrize("make", [overflowing_mlp, mlp])
def test_the_hosts_save_holds_the_pins_if_there_are_any(host, make, tmp_path):
    run = host(make()).train(regression(2), save_to=tmp_path / "run.ckpt")
    files = list(tmp_path.rglob("fp32_pins.json"))
    assert bool(files) == (make is overflowing_mlp and host is not PlainLoop)
    for file in files:
        served = torch.nn.ModuleDict({run.prefix[:-1]: make()}) if run.prefix else make()
        assert pins_of(load_pins(served, file.parent)) == {f"{run.prefix}0": "all"}
