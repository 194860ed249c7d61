"""In every host: skipped batches, the loss scale and master weights."""

from functools import partial

import pytest
import torch
from torch import nn

from amp_recipes import NumericsError
from tests.hosts.driver import assert_same_training, sgd, squared_error
from tests.toys import assert_same_state, mlp, regression, trained_dtypes

DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)


def stateful_mlp():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.2))


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "32-true", "16-true"])
@pytest.mark.parametrize("bad", [[0], [2, 3, 5]])
def test_a_run_with_skipped_batches_equals_one_without_them(host, precision, bad):
    dirty, clean = (host(stateful_mlp(), precision=precision, clip=0.5, scheduler=DECAY) for _ in range(2))
    dirty.train(regression(nan_in=bad))
    clean.train([batch for index, batch in enumerate(regression()) if index not in bad])
    assert dirty.incidents == [(step, "data", "0", "skipped") for step in bad]
    assert_same_training(dirty, clean)


@pytest.mark.parametrize("precision", ["16-mixed", "32-true", "16-true"])
@pytest.mark.parametrize("bad", [[0, 3, 6], [1, 4, 7], [2, 5, 8]], ids=["first", "middle", "last"])
def test_the_rest_of_an_accumulation_counts_without_its_skipped_batch(host, precision, bad):
    def weighted(factor):  # each host divides by the number of batches, which must round alike in both runs
        return lambda net, batch: squared_error(net, batch).double().mul(factor)

    dirty = host(stateful_mlp(), weighted(3), precision, accumulate=3).train(regression(9, nan_in=bad))
    rest = [batch for index, batch in enumerate(regression(9)) if index not in bad]
    assert_same_training(dirty, host(stateful_mlp(), weighted(2), precision, accumulate=2).train(rest))
    assert dirty.incidents == [(step, "data", "0", "skipped") for step in range(3)]


def test_an_accumulation_of_skipped_batches_alone_makes_no_update(host):
    dirty, clean = (host(stateful_mlp(), accumulate=2, scheduler=DECAY) for _ in range(2))
    assert_same_training(dirty.train(regression(nan_in=[2, 3])), clean.train(regression()[:2] + regression()[4:]))


def one_weight(host, slopes, precision, **setup):
    """The weight starts at 0, and each batch's gradient is its slope. All of it is exact in fp16."""
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    run = host(net, lambda net, batch: net(batch[0]).float().sum(), precision, partial(torch.optim.SGD, lr=1), **setup)
    return run.train([[torch.full((1, 1), float(slope))] for slope in slopes])


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_scale_is_lowered_and_no_batch_is_lost(host, precision, accumulate):
    slopes = [1, 2, 512, 3, 1, 1, 1, 1]
    run = one_weight(host, slopes, precision, accumulate=accumulate)
    assert run.net.weight.item() == -sum(slopes) / accumulate
    assert (run.incidents, run.guard.status.skipped_batches) == ([], 0)
    assert run.guard.scale_history[-1] == (2 // accumulate, 64 * accumulate)


def test_without_replays_an_overflow_lowers_the_scale_once_and_costs_its_batch(host):
    run = one_weight(host, [1, 2, 64, 4], "16-mixed", accumulate=4, options={"replay": False})
    assert run.net.weight.item() == -(1 + 2 + 64 + 4) / 4
    run = one_weight(host, [1, 2, 256, 4], "16-mixed", accumulate=4, options={"replay": False})
    assert (run.net.weight.item(), run.final_scale, run.guard.status.skipped_batches) == (-7 / 4, 512, 1)


@pytest.mark.parametrize("precision", ["16-true", "bf16-true"])
def test_masters_keep_updates_that_half_precision_would_round_away(host, precision):
    slopes = [-1] + [-(2.0**-13)] * 64
    assert one_weight(host, slopes, precision).net.weight.item() == 1 + 2.0**-7
    assert one_weight(host, slopes, precision, options={"master_weights": False}).net.weight.item() == 1


@pytest.mark.parametrize(("precision", "dtype"), [("16-true", torch.float16), ("bf16-true", torch.bfloat16)])
@pytest.mark.parametrize("setup", [{}, {"accumulate": 2, "clip": 0.05, "make_optimizer": sgd}], ids=["Adam", "SGD"])
def test_half_weights_follow_an_fp32_run(host, precision, dtype, setup):
    def weights(net):
        return nn.utils.parameters_to_vector(net.cpu().parameters()).float()

    def rounded():
        return mlp(nn.LayerNorm(16), nn.Tanh(), nn.Softplus()).to(dtype).float()

    half = host(rounded(), precision=precision, **setup).train(regression(40))
    exact = host(rounded(), precision="32-true", options=None, **setup).train(regression(40))
    assert (half.incidents, trained_dtypes(half.net)) == ([], {dtype})
    moved, best = weights(exact.net) - weights(rounded()), weights(exact.net).to(dtype).float()
    assert (weights(half.net) - best).norm() < (0.25 if dtype == torch.bfloat16 else 0.05) * moved.norm()


def test_adam_on_fp16_weights_without_masters_stops_and_names_the_remedy(host):
    run = host(mlp(), precision="16-true", options={"master_weights": False})
    with pytest.raises(NumericsError, match="master_weights"):
        run.train(regression())
    assert [(step, cause) for step, cause, _, _ in run.incidents] == [(0, "optimizer")]


def test_a_clipped_run_with_a_lowered_scale_equals_one_that_began_there(host):
    lowered = host(mlp(), clip=0.05, scale=2.0**30).train(regression())
    assert lowered.final_scale < 2.0**20
    assert_same_state(lowered.net, host(mlp(), clip=0.05, scale=lowered.final_scale).train(regression()).net)
