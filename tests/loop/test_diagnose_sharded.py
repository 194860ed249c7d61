"""`diagnose` refuses sharded weights, in which it would see no NaN."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from amp_recipes import diagnose


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def fsdp2_gathered(model):
    fsdp2(model).unshard()
    return model


def fsdp1(model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def inside_fsdp1(model):
    return fsdp1(model).module


def tensor_parallel(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(model, init_device_mesh("cpu", (2,)), {"1": ColwiseParallel()})


def refusal(rank, shard):
    model, calls = shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))), []
    try:
        diagnose(model, lambda: calls.append(1))
    except ValueError as error:
        return str(error), calls
    return "", calls


@pytest.mark.parametrize("shard", [fsdp2, fsdp2_gathered, fsdp1, inside_fsdp1, tensor_parallel])
def test_diagnose_refuses_sharded_weights_before_it_runs_anything(pair, shard):
    for message, calls in pair.run(refusal, shard):
        assert message.startswith("diagnose does not support sharded weights")
        assert ("module '1' holds DTensors" if shard is tensor_parallel else "managed by FSDP") in message
        assert calls == []
