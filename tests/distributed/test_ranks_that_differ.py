"""Ranks may do different things, wherever they can without the guard."""

from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from amp_recipes import AmpGuard, Guard
from tests.distributed import sharded
from tests.toys import Toy, mlp, regression, summary, trainer


def different_tasks(rank, guarded):
    def squared(x, y):
        F.mse_loss(model(x), y).backward()

    def absolute(x, y):
        F.l1_loss(model(x), y).backward()

    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Guard(model, dtype=torch.float32) if guarded else nullcontext() as guard:
        for index, batch in enumerate(regression(15, seed=rank), 1):
            task = absolute if rank == 1 and index > 9 else squared
            with model.no_sync() if index % 3 else nullcontext():
                guard.run(task, *batch) if guarded else task(*batch)
            if index % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def test_the_ranks_may_call_different_functions_inside_no_sync(pair):
    torch.testing.assert_close(pair.run(different_tasks, True), pair.run(different_tasks, False), rtol=0, atol=0)


class LogsNowAndThen(Toy):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        if batch_idx == 9:
            self.log("loss", loss, sync_dist=True, on_epoch=True)
        return loss


def skips_the_logged_batch(rank):
    model = LogsNowAndThen(mlp(), regression(16, seed=rank, nan_in=[9] if rank else []))
    settings = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 4, "use_distributed_sampler": False}
    trainer(guard := AmpGuard(), precision="32-true", **settings).fit(model)
    assert [(cause, action) for _, cause, _, action in summary(guard)] == [("data", "skipped")]
    return model.state_dict()


def test_a_rank_that_skips_alone_still_joins_a_rare_synchronised_log(pair):
    torch.testing.assert_close(*pair.run(skips_the_logged_batch), rtol=0, atol=0)


def head_beside_shards(rank):
    def run(batches):
        net = sharded.shard(sharded.blocks(), "bf16 policy")
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], 0.1)
        with Guard(net, dtype=torch.bfloat16) as guard:
            for x, y in batches:
                guard.run(lambda x, y: F.mse_loss(weight * net(x), y).backward(), x, y)
                optimizer.step()
                optimizer.zero_grad()
        return weight

    batches = regression(5, seed=rank, nan_in=[2])
    assert torch.equal(run(batches), run(batches[:2] + batches[3:]))


def test_a_weight_beside_fsdps_shards_keeps_no_gradient_of_a_skipped_batch(pair):
    pair.run(head_beside_shards)
