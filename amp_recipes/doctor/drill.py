"""A short guarded run in fp16, into which one fault is put, and the judgement of what the guard did."""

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
