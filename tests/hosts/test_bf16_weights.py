"""In every host: bf16 weights get the lean update, and the forward pass that they have without the guard."""

import logging
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.hosts.driver import assert_same_training, squared_error
from tests.hosts.test_updates import one_weight
from tests.toys import mlp, regression

ADAMW = partial(torch.optim.AdamW, lr=1e-4)


def normed():
    return mlp(nn.LayerNorm(16), nn.BatchNorm1d(16), nn.Softplus())


def test_the_forward_and_backward_passes_are_the_unguarded_ones(host):
    def seen(options):
        def loss(net, batch):
            values.append(squared_error(net, batch))
            values.append([weight.detach().clone() for weight in net.parameters()])
            return values[-2]

        values = []
        run = host(normed(), loss, "bf16-true", partial(torch.optim.SGD, lr=0.0), options=options)
        return values, run.train(regression(3)).net.state_dict()

    torch.testing.assert_close(seen({}), seen(None), rtol=0, atol=0)


def test_a_run_with_skipped_batches_equals_one_without_them(host):
    dirty, clean = (host(normed(), precision="bf16-true", make_optimizer=ADAMW, clip=0.5) for _ in range(2))
    dirty.train(regression(nan_in=[0, 3]))
    clean.train([batch for index, batch in enumerate(regression()) if index not in (0, 3)])
    assert_same_training(dirty, clean)


@pytest.mark.parametrize(("precision", "most_bytes"), [("bf16-true", 8.4), ("16-true", 14.4)])
def test_a_checkpoint_holds_nothing_twice_and_resumes_bit_for_bit(host, tmp_path, precision, most_bytes):
    """An unguarded one takes 6 bytes a weight."""

    def run():
        torch.manual_seed(0)
        net = mlp(nn.Linear(16, 384), nn.Linear(384, 384), nn.Linear(384, 16))
        return host(net, precision=precision, make_optimizer=ADAMW)

    whole, first, resumed = (run() for _ in range(3))
    whole.train(regression())
    first.train(regression()[:3], save_to=tmp_path / "saved")
    assert_same_training(resumed.train(regression()[3:], resume_from=tmp_path / "saved"), whole)
    size = sum(path.stat().st_size for path in filter(Path.is_file, [tmp_path / "saved", *tmp_path.glob("saved/*")]))
    assert size <= most_bytes * sum(map(torch.numel, whole.net.parameters()))


@pytest.mark.parametrize(("precision", "size"), [("bf16-true", "228 bytes"), ("16-true", "456 bytes")])
def test_the_added_memory_is_said_once(host, caplog, precision, size):
    with caplog.at_level(logging.INFO, "amp_recipes"):
        host(mlp(), precision=precision).train(regression(3))
    (said,) = [text for text in caplog.messages if "master_weights=False" in text]
    assert f"{size} of memory" in said


def test_a_long_accumulation_is_summed_in_fp32(host):
    """In bf16 the sum would stay at 1."""
    run = one_weight(host, [64] + 31 * [0] + 32 * [2.0**-3], "bf16-true", accumulate=64)
    assert run.net.weight.item() == -(1 + 2.0**-4)


def test_a_checkpoint_with_masters_resumes_with_their_values(host, tmp_path):
    """The two halves of the updates move the weight only together."""

    def run(**options):
        net = nn.Linear(1, 1, bias=False)
        nn.init.ones_(net.weight)
        sgd = partial(torch.optim.SGD, lr=1)
        return host(net, lambda net, batch: net(batch[0]).float().sum(), "bf16-true", sgd, options=options)

    batches = 3 * [[torch.full((1, 1), -(2.0**-10))]]
    run(master_weights=True).train(batches, save_to=tmp_path / "saved")
    assert run().train(batches, resume_from=tmp_path / "saved").net.weight.item() == 1 + 2.0**-7
