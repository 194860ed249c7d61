"""Time a healthy step with the guard and without it."""

from __future__ import annotations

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

_WARM_UP = 3
_NAME = "a transformer's step in fp16"


def measure_overhead(device: torch.device, *, steps: int = 30) -> Finding:
    """Time guarded and unguarded steps in turn, so that whatever else the machine does slows both alike."""
    width, layers, batch = (512, 6, 16) if device.type == "cuda" else (128, 2, 8)
    try:
        torch.manual_seed(0)
        blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers))
        model = nn.Sequential(*blocks).to(device)
        x = torch.randn(batch, width // 2, width).to(device)
        twin = copy.deepcopy(model)
        with Guard(model) as guard:
            # On a CPU the guard's kernels and rules for autocast hold for the process, so for the twin too.
            autocast = partial(torch.autocast, device.type, torch.float16, cache_enabled=device.type != "cpu")
            guarded = _timed_step(model, guard.scaler, guard.autocast, guard.protect)
            unguarded = _timed_step(twin, GradScaler(device.type), autocast, lambda function: function)
            times = [(guarded(x), unguarded(x)) for _ in range(_WARM_UP + steps)][_WARM_UP:]
    except Exception as error:  # the other checks may still tell something
        return Finding(_NAME, Grade.FAILED, f"raised {first_line(error)}")
    if guard.incidents:
        return Finding(_NAME, Grade.FAILED, f"a healthy run had an incident: {guard.incidents[0].message}")
    low, middle, high = statistics.quantiles((ours / theirs - 1 for ours, theirs in times), n=4)
    usual = 1000 * statistics.median(theirs for _, theirs in times)
    detail = f"{middle:+.1%} on {usual:.0f} ms (the median of {steps} steps; quartiles {low:+.1%} and {high:+.1%})"
    return Finding(_NAME, Grade.OK, detail)


def _timed_step(
    model: nn.Module, scaler: GradScaler, autocast: Callable, protect: Callable
) -> Callable[[Tensor], float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    @protect
    def forward_backward(x: Tensor) -> None:
        with autocast():
            loss = nn.functional.mse_loss(model(x), x)
        scaler.scale(loss).backward()

    def step(x: Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        forward_backward(x)
        scaler.step(optimizer)
        scaler.update()
        x[0, 0, 0].item()  # waits for the device
        return time.perf_counter() - start

    return step
