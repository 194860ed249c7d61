"""A run says what share of its batches never trained."""

import logging.handlers

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from amp_recipes import Guard, NumericsError
from tests.hosts.plain_driver import PlainLoop
from tests.toys import mlp, regression


def notices(caplog):
    return [message.splitlines()[0] for message in caplog.messages if "skipped so far" in message]


def test_a_large_share_is_told_at_once_and_in_the_summary(host, caplog):
    host(mlp()).train(regression(30, nan_in=[index for index in range(30) if index % 5 < 2]))
    (notice,) = notices(caplog)
    assert notice.endswith("10 of 22 training batches (45.5%) were skipped so far.")
    assert "\n12 of 30 training batches (40%) were skipped." in caplog.messages[-1]


def test_a_few_skips_are_told_in_the_summary_alone(caplog):
    PlainLoop(mlp()).train(regression(4, nan_in=[0]))
    assert not notices(caplog)
    assert "\n1 of 4 training batches (25%) was skipped." in caplog.messages[-1]


def test_a_resumed_run_counts_from_the_first_start(host, caplog, tmp_path):
    data = regression(8, nan_in=[1, 5])
    host(mlp()).train(data[:4], save_to=tmp_path / "run.ckpt")
    host(mlp()).train(data[4:], resume_from=tmp_path / "run.ckpt")
    assert "\n2 of 8 training batches (25%) were skipped." in caplog.messages[-1]


def test_the_batch_that_stops_a_run_is_counted(caplog):
    with pytest.raises(NumericsError):
        PlainLoop(mlp(), options={"patience": 10}).train(regression(20, nan_in=range(10, 20)))
    assert "\n10 of 20 training batches (50%) were skipped." in caplog.messages[-1]


def summary_on_two_ranks(rank):
    heard = logging.handlers.BufferingHandler(100)
    logging.getLogger("amp_recipes").addHandler(heard)
    model = DistributedDataParallel(nn.Linear(2, 1))
    try:
        with Guard(model, dtype=torch.bfloat16) as guard:
            for index in range(5):
                is_bad = index == 1 or (index, rank) == (3, 1)
                guard.run(lambda x: model(x).sum().backward(), torch.full((2,), torch.nan if is_bad else 1.0))
    finally:
        logging.getLogger("amp_recipes").removeHandler(heard)
    return [record.getMessage() for record in heard.buffer]


@pytest.mark.cpu_only("it runs two gloo ranks")
def test_each_ranks_batch_counts_as_one(pair):
    said, _ = pair.run(summary_on_two_ranks)
    assert "\n3 of 10 training batches (30%) were skipped." in said[-1]
