"""Time a guarded run beside an unguarded one, in the way that a fast training loop would show the difference."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from amp_recipes.doctor.finding import Finding, Grade, first_line
from amp_recipes.loop.guard import Guard
from amp_recipes.numerics.finite import dtype_name

_STEPS_A_BLOCK = 10


def measure_overhead(device: torch.device, dtype: torch.dtype, *, blocks: int = 8) -> Finding:
    """Time guarded and unguarded blocks of steps in turn, so that whatever else the machine does slows both alike.

    Within a block the unguarded run never waits for the device: its optimizer is fused, and nothing is read.
    """
    name = f"a transformer's step in {dtype_name(dtype)}"
    width, layers, batch = (512, 6, 16) if device.type == "cuda" else (64, 2, 8)
    try:
        torch.manual_seed(0)
        encoders = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers))
        model = nn.Sequential(*encoders).to(device)
        x = torch.randn(batch, width // 2, width).to(device)
        twin = copy.deepcopy(model)
        scaler = GradScaler(device.type, enabled=dtype == torch.float16)
        with Guard(model, dtype=dtype) as guard, Guard(nn.Identity(), dtype=dtype) as idle:
            # fp16 on a CPU needs the guard's kernels, which the twin gets from a guard that checks nothing.
            autocast = idle.autocast if device.type == "cpu" else partial(torch.autocast, device.type, dtype)
            guarded = _timed_block(model, guard.scaler, guard.autocast, guard.protect)
            unguarded = _timed_block(twin, scaler, autocast, lambda function: function)
            _warm_up, *times = [(guarded(x), unguarded(x)) for _ in range(1 + blocks)]
    except Exception as error:  # the other checks may still tell something
        return Finding(name, Grade.FAILED, f"raised {first_line(error)}")
    if guard.incidents:
        return Finding(name, Grade.FAILED, f"a healthy run had an incident: {guard.incidents[0].message}")
    low, middle, high = statistics.quantiles((ours / theirs - 1 for ours, theirs in times), n=4)
    usual = 1000 * statistics.median(theirs for _, theirs in times) / _STEPS_A_BLOCK
    method = f"the median of {blocks} blocks of {_STEPS_A_BLOCK} steps; quartiles {low:+.1%} and {high:+.1%}"
    return Finding(name, Grade.OK, f"{middle:+.1%} on {usual:.0f} ms ({method})")


def _timed_block(
    model: nn.Module, scaler: GradScaler, autocast: Callable, protect: Callable
) -> Callable[[Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    @protect
    def forward_backward(x: Tensor) -> None:
        with autocast():
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()

    def block(x: Tensor) -> float:
        start = time.perf_counter()
        for _ in range(_STEPS_A_BLOCK):
            optimizer.zero_grad()
            forward_backward(x)
            scaler.step(optimizer)
            scaler.update()
        x[0, 0, 0].item()  # waits for the device
        return time.perf_counter() - start

    return block
