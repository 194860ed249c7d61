"""What differs on an accelerator: on the simulated one, and with simulated faults."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from amp_recipes import Guard
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.numerics import finite
from amp_recipes.numerics.ops import is_out_of_memory
from amp_recipes.run.support import UnsupportedSetup
from tests import simulated
from tests.simulated.launches import Launches
from tests.toys import DEVICE

on_device = pytest.mark.simulated


@on_device
@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_a_batch_whose_dtype_cudas_fused_copy_refuses_is_copied_alone(dtype):
    model = nn.Embedding(8, 4).to(DEVICE)
    tokens = torch.arange(8).to(dtype).to(DEVICE)
    with Guard(model, dtype=torch.bfloat16, audit_every=0) as guard, Launches() as launches:
        guard.run(lambda tokens: model(tokens.long()).sum().backward(), tokens)
    assert ("_foreach_copy_" in launches.ops, launches.ops["clone"]) == (False, 1)


@on_device
def test_a_model_whose_first_layer_is_on_the_cpu_is_guarded_on_its_accelerator():
    model = nn.Sequential(nn.Embedding(8, 16), nn.Dropout(0.5), nn.Linear(16, 1).to(DEVICE))
    masks, dtypes = [], set()
    with Guard(model, dtype=torch.bfloat16, audit_every=0) as guard:

        def fails_once(tokens):
            with guard.autocast():
                output = model[2](dropped := model[1](model[0](tokens).to(DEVICE)))
            masks.append((dropped != 0).cpu())
            dtypes.add(output.dtype)
            (output.float().sum() * (torch.nan if len(masks) == 1 else 1.0)).backward()

        guard.run(fails_once, torch.arange(8))
    assert (dtypes, len(masks) > 1) == ({torch.bfloat16}, True)
    assert all(mask.equal(masks[0]) for mask in masks)


@on_device
def test_objects_are_gathered_with_the_ranks_device_as_the_current_one(monkeypatch):
    """The simulated device has no collectives, so the gather is a stand-in."""
    entered = []
    ranks = Ranks(DEVICE)
    ranks.size = 2
    monkeypatch.setattr(torch.sim, "device", lambda device: entered.append(device) or torch.no_grad())
    monkeypatch.setattr(dist, "all_gather_object", lambda values, _: values.__setitem__(0, torch.is_grad_enabled()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert (ranks.gather(None)[0], entered) == (False, [DEVICE])
    finally:
        dist.destroy_process_group()


@on_device
def test_a_large_batch_that_is_moved_inside_the_step_gets_a_warning():
    model = nn.Linear(1024, 1).to(DEVICE)
    with Guard(model, dtype=torch.bfloat16, audit_every=0) as guard, pytest.warns(UserWarning, match="16 MiB.*CPU"):
        guard.run(lambda x: model(x.to(DEVICE)).sum().backward(), torch.zeros(4096, 1024))


@on_device
def test_nan_is_seen_on_a_device_whose_inf_norm_drops_it(monkeypatch):
    monkeypatch.setattr(finite, "_NORM_DROPS_NAN", ("sim",))
    monkeypatch.setattr(torch, "_foreach_norm", lambda *_, **__: pytest.fail("the norm was used"))
    values = torch.tensor([1.0, -3.0, torch.nan], device=DEVICE).half()
    with simulated.no_float64():
        assert str(finite.largest_magnitudes([values[:2], values])[0].tolist()) == "[3.0, nan]"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("MPS backend out of memory (MPS allocated: 17 GiB)"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (ValueError("this sample came out of memory bank 3"), False),
    ],
)
def test_each_back_ends_way_to_be_out_of_memory_is_known(error, expected):
    assert is_out_of_memory(error) is expected


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_cuda_graphs_are_refused_around_the_model_and_around_the_step(mode):
    model = nn.Linear(4, 4).to(DEVICE)
    with pytest.raises(UnsupportedSetup, match="CUDA graphs, which the model uses"):
        Guard(torch.compile(model, mode=mode))
    with Guard(model) as guard, pytest.raises(UnsupportedSetup, match="which the protected function uses"):
        guard.run(torch.compile(lambda x: model(x).sum().backward(), mode=mode), torch.ones(4))


def test_paged_optimizer_state_is_never_read():
    model = nn.Linear(4, 1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    paged = torch.tensor([torch.nan])  # reading it would stop the run
    paged.is_paged = True
    optimizer.state[model.weight]["state1"] = paged
    with Guard(model, dtype=torch.bfloat16) as guard:
        guard.run(lambda x: model(x).sum().backward(), torch.ones(4, device=DEVICE))
        optimizer.step()
    assert guard.incidents == []


class HalfOnly(nn.Module):
    """It refuses fp32, as FlashAttention does."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        if not torch.is_autocast_enabled(x.device.type):
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
        return x.half() * self.gain


class Overflows(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.weight.data = 4e4 * torch.ones(4, 4)

    def forward(self, x):
        return (self.layer(x) / 16e4).float()


def one_step(model):
    with Guard(model.to(DEVICE), init_scale=1.0, audit_every=0) as guard:

        def forward_backward(x):
            with guard.autocast():
                loss = model(x).float().square().mean()
            guard.scaler.scale(loss).backward()

        guard.run(forward_backward, torch.ones(2, 4, device=DEVICE))
    return guard


def test_many_overflows_are_cured_beside_a_kernel_that_refuses_fp32():
    guard = one_step(nn.Sequential(*(layer for _ in range(10) for layer in (Overflows(), HalfOnly()))))
    assert not guard.skipped
    assert {path.partition(".")[0] for path in guard.fp32_modules} == set(map(str, range(0, 20, 2)))


def test_an_overflow_inside_such_a_kernel_is_met_with_advice_that_would_work():
    guard = one_step(nn.Sequential(Overflows(), HalfOnly(gain=1e5)))
    assert (guard.skipped, guard.incidents[-1].module) == (True, "1")
    assert "attn_implementation='sdpa'" in guard.incidents[-1].message
