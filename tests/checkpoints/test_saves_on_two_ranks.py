"""Saves that must not hang, and must not pass another rank's NaN. The faults are simulated."""

import os
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from amp_recipes import AmpGuard, Guard, NumericsError
from tests.checkpoints import test_nothing_good_is_lost as hosts
from tests.distributed import two_ranks
from tests.distributed.sharded import blocks, data_of, shard
from tests.divergence.runs import batches
from tests.hosts.accelerate_driver import fresh_state
from tests.hosts.driver import squared_error
from tests.toys import mlp

pytestmark = pytest.mark.cpu_only("gloo ranks")


def lightning_stop(rank, folder):
    saver = ModelCheckpoint(folder)
    result = two_ranks.train(
        rank, lambda: AmpGuard(patience=2), {1: {2: "nan", 3: "nan"}}, extra=[saver], enable_checkpointing=True
    )
    return str(result.error)


def attached_stop(rank, train, folder):
    ranks = mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    with ranks, fresh_state(), pytest.raises(NumericsError) as stop:
        train(folder, mlp(), hosts.with_nan(batches(40), 10, 40))
    return str(stop.value)


def test_lightnings_ranks_save_together_before_a_stop(pair, tmp_path):
    messages = pair.run(lightning_stop, tmp_path)
    (path,) = tmp_path.glob("*.ckpt")
    assert all(f"are saved in {path}." in message for message in messages)


@pytest.mark.parametrize("train", [hosts.accelerate, hosts.accelerate_one_name, hosts.transformers])
def test_attached_ranks_save_together_before_a_stop(pair, train, tmp_path):
    first, second = pair.run(attached_stop, train, tmp_path)
    assert first == second
    assert any(f"are saved in {path}." in first for path in hosts.peaks(tmp_path))


def saved_by_rank_zero(rank, bad):
    net = shard(blocks(), "bf16 autocast")
    optimizer, guard = torch.optim.SGD(net.parameters(), 0.01), Guard(net, dtype=torch.float32)
    guard.run(lambda batch: squared_error(net, batch).backward(), data_of(rank)[0])
    if bad and rank == 1:
        net[2].weight.grad.to_local().fill_(torch.nan)
    optimizer.step()
    try:
        with guard:
            return bool(guard.state_dict()) if rank == 0 else None
    except NumericsError as stop:
        return stop.incident.cause, stop.incident.rank


def test_rank_zero_saves_alone_and_knows_of_nan_in_another_shard(pair):
    assert pair.run(saved_by_rank_zero, False) == [True, None]
    assert pair.run(saved_by_rank_zero, True) == [("optimizer", 1)] * 2
