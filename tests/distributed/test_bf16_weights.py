"""The lean update on two ranks: under DDP, and of bf16 shards under FSDP2."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from amp_recipes import AmpGuard, Guard
from amp_recipes.run.remainder_files import read_remainders
from amp_recipes.run.run_state import RunState
from amp_recipes.run.support import UnsupportedSetup
from tests.distributed import sharded
from tests.distributed.test_fsdp import Sharded
from tests.precision.test_lean_update import SignSgd
from tests.toys import trainer

ADAMW = partial(torch.optim.AdamW, lr=1e-4)
STORED_SHARDS = Path(__file__).parents[1] / "fixtures" / "bf16_shards_v3"


def net_for(way):
    net = sharded.blocks().bfloat16()
    if way == "fsdp":
        return sharded.shard(net, "bf16 weights")
    return DistributedDataParallel(net) if way == "ddp" else net


def train(net, optimizer, batches, *, accumulate=1, state=None, **options):
    def forward_backward(x, y):
        (net(x.bfloat16()).float() - y).square().mean().backward()

    with Guard(net, dtype=torch.bfloat16, **options) as guard:
        if state is not None:
            guard.load_state_dict(state)
        for index, batch in enumerate(batches, 1):
            guard.run(forward_backward, *batch)
            if index % accumulate == 0:
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
                guard.scaler.step(optimizer)
                optimizer.zero_grad()
        return guard.state_dict()


def vector(net):
    return torch.cat([weight.flatten() for weight in sharded.whole(net).values()]).float()


def moved(rank, way, make_optimizer, accumulate):
    """Both ranks have the same batches, so the run should equal that of one device with masters."""
    ends = []
    for net, masters in ((net_for(way), "auto"), (net_for("alone"), True), (net_for("alone"), False)):
        start = vector(net)
        batches = sharded.data_of(0, 24)
        train(net, make_optimizer(net.parameters()), batches, accumulate=accumulate, master_weights=masters)
        ends.append(vector(net) - start)
    return ends


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("make_optimizer", "accumulate"),
    [(ADAMW, 1), (partial(ADAMW, foreach=True), 2), (partial(torch.optim.Adafactor, lr=1e-3), 1)],
    ids=["AdamW", "accumulating", "Adafactor"],
)
def test_two_ranks_follow_masters(pair, way, make_optimizer, accumulate):
    if way == "fsdp" and make_optimizer.func is torch.optim.Adafactor:
        pytest.skip("torch 2.14's Adafactor raises on shards, without the guard too")
    (lean, masters, unguarded), (other, *_) = pair.run(moved, way, make_optimizer, accumulate)
    assert torch.equal(lean, other)
    assert (lean - masters).norm() < 0.25 * (unguarded - masters).norm()


def broken_and_whole(rank, way):
    batches = sharded.data_of(rank, 8, nan_in=[2])
    whole = net_for(way)
    expected = train(whole, ADAMW(whole.parameters()), batches)
    net = net_for(way)
    optimizer = ADAMW(net.parameters())
    state = train(net, optimizer, batches[4:], state=copy.deepcopy(train(net, optimizer, batches[:4])))
    return [(vector(net), state["remainders"]), (vector(whole), expected["remainders"])]


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_a_run_with_a_skipped_batch_resumes_bit_for_bit(pair, way):
    for resumed, whole in pair.run(broken_and_whole, way):
        assert len(whole[1]) == 8
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def under_lightning(rank, folder):
    def fit(epochs, *callbacks, ckpt_path=None):
        model = Sharded(sharded.blocks(), sharded.data_of(rank), optimizer=lambda toy: ADAMW(toy.parameters()))
        settings = {"devices": 2, "precision": "bf16-true", "use_distributed_sampler": False, "max_epochs": epochs}
        settings["enable_checkpointing"] = bool(callbacks)
        fitting = trainer(AmpGuard(), *callbacks, strategy=ModelParallelStrategy(2, 1), **settings)
        fitting.fit(model, ckpt_path=ckpt_path)
        return vector(model), fitting

    _, first = fit(1, saver := ModelCheckpoint(folder))
    first.save_checkpoint(folder / "after")
    return [fit(2, ckpt_path=path)[0] for path in (None, saver.best_model_path, folder / "after")]


def test_lightnings_sharded_checkpoint_resumes_bit_for_bit(pair, tmp_path):
    for whole, *resumed in pair.run(under_lightning, tmp_path):
        torch.testing.assert_close(resumed, [whole, whole], rtol=0, atol=0)


def stored_remainders(rank, folder):
    name = f"amp_recipes_rank_{rank}.pt"
    stored = torch.load(STORED_SHARDS / name)
    net = net_for("fsdp")
    record = RunState()
    read_remainders(record, net, STORED_SHARDS)
    torch.testing.assert_close(record.masters.state_dict(net, ())["remainders"], stored["remainders"], rtol=0, atol=0)

    torch.save({**stored, "format_version": 99}, folder / name)
    with pytest.raises(ValueError, match=f"{name} has format version 99"):
        read_remainders(record, net, folder)


def test_a_ranks_stored_file_opens_and_one_of_a_later_version_is_refused(pair, tmp_path):
    pair.run(stored_remainders, tmp_path)


def refusal(rank):
    net = fully_shard(sharded.blocks().bfloat16())
    with pytest.raises(UnsupportedSetup) as raised:
        train(net, SignSgd(net.parameters()), sharded.data_of(rank, 1))
    return str(raised.value)


def test_an_optimizer_that_needs_masters_is_refused_for_shards(pair):
    assert all("SignSgd needs master weights" in message for message in pair.run(refusal))
