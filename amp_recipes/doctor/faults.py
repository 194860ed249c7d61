"""One simulated fault for each cause, put into a short guarded run, and the judgement of what the guard did."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from amp_recipes.doctor.finding import Finding, Grade, first_line
from amp_recipes.incident import Action, Cause, Incident, NumericsError
from amp_recipes.loop.guard import Guard
from amp_recipes.torch_hooks import private_ops
from amp_recipes.torch_hooks.kernel_overrides import Wrapper, wrap_kernel

_STEP = 5  # at which a passing fault strikes
WIDTH = 8
BATCH = 32
_LEARNT = 0.5  # of the first loss. A healthy run ends far below that


@dataclass(frozen=True)
class Fault:
    """A simulated fault, and what the guard should make of it.

    Attributes:
        module: The one that it should name; None if any will do.
        inject: Changes a drill before it runs.
        options: For the guard.
    """

    cause: Cause
    story: str
    module: str | None
    action: Action
    inject: Callable[[Drill], None]
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: int = 40


class Drill:
    """A small regression that is healthy until a fault changes it.

    Attributes:
        batches: For each step, the inputs and the targets.
        before_step: What to do before the step of that number.
        installed: What is to be taken out of torch afterwards.
    """

    def __init__(self, device: torch.device, steps: int) -> None:
        torch.manual_seed(0)
        self.device = device
        self.model = nn.Sequential()
        layers = {"front": nn.Identity(), "hidden": nn.Linear(WIDTH, 48), "norm": nn.LayerNorm(48), "relu": nn.ReLU()}
        for name, layer in {**layers, "head": nn.Linear(48, 2)}.items():
            self.model.add_module(name, layer.to(device))
        self.optimizer: torch.optim.Optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-2)
        self.batches = [(x, x[:, :2].clone()) for x in torch.randn(steps, BATCH, WIDTH)]
        self.before_step: dict[int, Callable[[], object]] = {}
        self.installed = ExitStack()

    def run(self, options: Mapping[str, Any]) -> tuple[list[Incident], list[float]]:
        """The incidents, and the loss of each step."""
        losses: list[float] = []
        guard = Guard(self.model, **options)

        @guard.protect
        def forward_backward(x: Tensor, y: Tensor) -> Tensor:
            with guard.autocast():
                loss = F.mse_loss(self.model(x), y)
            guard.scaler.scale(loss).backward()
            return loss

        with suppress(NumericsError), guard, self.installed:  # a stop is among the incidents
            for step, (x, y) in enumerate(self.batches):
                self.before_step.get(step, lambda: None)()
                self.optimizer.zero_grad()
                losses.append(forward_backward(x.to(self.device), y.to(self.device)).item())
                guard.scaler.step(self.optimizer)
                guard.scaler.update()
        return guard.incidents, losses


def check_fault(fault: Fault, device: torch.device) -> Finding:
    name = f"{fault.cause} (simulated: {fault.story})"
    try:
        drill = Drill(device, fault.steps)
        fault.inject(drill)
        incidents, losses = drill.run(fault.options)
    except Exception as error:  # the other checks may still tell something
        return Finding(name, Grade.FAILED, f"raised {first_line(error)}")
    if not incidents:
        return Finding(name, Grade.FAILED, "the guard saw nothing")
    for incident in incidents:
        named = fault.module in (None, incident.module)
        if not named or (incident.cause, incident.action) != (fault.cause, fault.action):
            return Finding(name, Grade.FAILED, f"got {incident.cause}, {incident.action}: {incident.message}")
    done = fault.action.replace("_", " ")
    if fault.action is Action.STOPPED:
        return Finding(name, Grade.OK, f"{done} at step {incidents[0].step}")
    grade = Grade.OK if losses[-1] < _LEARNT * losses[0] else Grade.FAILED
    return Finding(name, grade, f"{done}, and the loss went from {losses[0]:.2g} to {losses[-1]:.2g}")


def _wrap(drill: Drill, op: str, wrapper: Wrapper) -> None:
    drill.installed.enter_context(wrap_kernel(op, private_ops.dispatch_key(drill.device), wrapper))


def _large_inputs(drill: Drill) -> None:
    drill.batches = [(1e5 * x, y) for x, y in drill.batches]


def _faulty_kernel(drill: Drill) -> None:
    def product(kernel: Callable[..., Tensor], bias: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = kernel(bias, x, *args, **kwargs)
        if x.dtype == torch.float16 and x.shape == (BATCH, WIDTH):
            result[:, 0] = torch.nan
        return result

    drill.before_step[_STEP] = lambda: _wrap(drill, "aten::addmm", product)


def _one_off_nan(drill: Drill) -> None:
    strikes = [(0, 0)]

    def relu(kernel: Callable[..., Tensor], x: Tensor) -> Tensor:
        result = kernel(x)
        if strikes:
            result[strikes.pop()] = torch.nan
        return result

    drill.before_step[_STEP] = lambda: _wrap(drill, "aten::relu", relu)


def _bad_sample(drill: Drill) -> None:
    drill.batches[_STEP][0][3, 1] = torch.nan


def _wild_target(drill: Drill) -> None:
    drill.batches[_STEP][1][3, 1] = 9999.0


class _UnitLength(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / x.norm(dim=1, keepdim=True)


def _division_by_zero(drill: Drill) -> None:
    drill.model.front = _UnitLength()
    drill.batches[_STEP][0][3] = 0.0


def _bad_weight(drill: Drill) -> None:
    drill.model.get_parameter("head.weight").data[0, 0] = torch.nan


def _overflowing_update(drill: Drill) -> None:
    drill.before_step[_STEP] = lambda: drill.optimizer.param_groups[0].update(lr=1e30, weight_decay=1e30)
    drill.optimizer = torch.optim.SGD(drill.model.parameters(), lr=1e-2)


class _Rotary(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        angles = positions @ torch.logspace(0.3, -1, WIDTH // 2, device=positions.device)[None]
        return torch.cat([angles.cos(), angles.sin()], dim=1)


def _late_positions(drill: Drill) -> None:
    drill.model.front = rotary = _Rotary()
    positions = torch.randint(3000, 4000, (len(drill.batches), BATCH, 1)).float()
    drill.batches = [(x, rotary(x)[:, :2]) for x in positions]


def _ruinous_update(drill: Drill) -> None:
    drill.before_step[100] = lambda: drill.optimizer.param_groups[0].update(lr=10.0)
    drill.before_step[101] = lambda: drill.optimizer.param_groups[0].update(lr=1e-2)


FAULTS = [
    Fault(Cause.PRECISION, "inputs over 65504", "hidden", Action.PINNED, _large_inputs),
    Fault(Cause.KERNEL, "an fp16 matmul that gives NaN", "hidden", Action.PINNED, _faulty_kernel),
    Fault(Cause.TRANSIENT, "a one-off NaN in a ReLU", "relu", Action.RETRIED, _one_off_nan),
    Fault(Cause.DATA, "a NaN in one sample", "hidden", Action.SKIPPED, _bad_sample),
    Fault(Cause.OUTLIER, "one target of 9999", None, Action.SKIPPED, _wild_target),
    Fault(Cause.MATH, "a division by zero", "front", Action.SKIPPED, _division_by_zero),
    Fault(Cause.STATE, "a NaN in a weight", "head", Action.STOPPED, _bad_weight),
    Fault(Cause.OPTIMIZER, "an update that overflows", None, Action.STOPPED, _overflowing_update),
    Fault(Cause.ROUNDING, "rotary angles at positions over 3000", "front", Action.PINNED, _late_positions),
    Fault(
        Cause.DIVERGENCE,
        "one step at 1000 times the learning rate",
        None,
        Action.ROLLED_BACK,
        _ruinous_update,
        options={"on_divergence": "roll_back"},
        steps=300,
    ),
]
