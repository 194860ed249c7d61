"""In every host, the guard changes nothing of a healthy run."""

from functools import partial

import pytest
import torch
from torch import nn

from tests import simulated
from tests.hosts.driver import assert_same_training, sgd
from tests.toys import mlp, regression

pytestmark = pytest.mark.filterwarnings("error::UserWarning:amp_recipes")

SETUPS = {
    "simple": {},
    "accumulation": {"accumulate": 3},
    "clipping": {"clip": 0.05},
    "all at once": {
        "accumulate": 2,
        "clip": 0.05,
        "make_optimizer": sgd,
        "scheduler": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8),
    },
    "foreach": {"make_optimizer": partial(torch.optim.AdamW, foreach=True)},
    "fused": {"make_optimizer": partial(torch.optim.AdamW, fused=True)},
}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true"])
@pytest.mark.parametrize("setup", SETUPS)
def test_a_healthy_run_equals_the_unguarded_one(host, precision, setup):
    guarded, unguarded = (
        host(mlp(nn.BatchNorm1d(16), nn.Dropout(0.2)), precision=precision, options=options, **SETUPS[setup])
        for options in ({}, None)
    )
    assert_same_training(guarded.train(regression(7)), unguarded.train(regression(7)))
    assert (guarded.incidents, guarded.pins) == ([], {})
    assert not torch.equal(guarded.net[-1].weight.cpu(), mlp()[-1].weight)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_scale_grows_as_torchs_own_does(host, accumulate):
    guarded, unguarded = (
        host(mlp(), accumulate=accumulate, scale=4.0, growth_interval=2, options=options) for options in ({}, None)
    )
    assert_same_training(guarded.train(regression(7 * accumulate)), unguarded.train(regression(7 * accumulate)))
    assert [scale for _, scale in guarded.guard.scale_history] == [4, 8, 16, 32]


def test_a_healthy_evaluation_equals_the_unguarded_one(host):
    guarded, unguarded = (host(mlp(nn.BatchNorm1d(16)), options=options) for options in ({}, None))
    torch.testing.assert_close(guarded.evaluate(regression()), unguarded.evaluate(regression()), rtol=0, atol=0)
    assert guarded.incidents == []


@pytest.mark.simulated
@pytest.mark.parametrize("precision", ["16-mixed", "16-true", "bf16-mixed", "32-true"])
@pytest.mark.parametrize("setup", [{}, {"accumulate": 2, "clip": 0.05}], ids=["simple", "accumulation and clipping"])
def test_a_healthy_micro_batch_reads_from_the_simulated_device_twice(host, precision, setup):
    def reads(count):
        with simulated.counting() as usage:
            host(mlp(nn.BatchNorm1d(16)), precision=precision, make_optimizer=sgd, **setup).train(regression(count))
        return usage.reads

    assert reads(14) - reads(10) == 2 * 4
