"""What the guard knows about a model beyond one run, and the form in which a checkpoint holds it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from amp_recipes.numerics.incident import Cause, Incident, Status
from amp_recipes.numerics.loss_trend import LossTrend
from amp_recipes.numerics.module_tree import Scope, as_scopes
from amp_recipes.numerics.precision.masters import Masters

FORMAT_VERSION = 1
_MOST_STORED_INCIDENTS = 1000  # incidents.jsonl has them all


@dataclass
class Record:
    """Shared by the guard's callbacks on one Trainer.

    Attributes:
        skipped_in_a_row: By rank; a rank's count goes back to zero when a batch of its own counts.
        loss_scale: The scale's state, as of the last change, save or load.
        until_audit: The training batches before the next audit.
        ruined_by: Set when the optimizer has spoilt the weights, until the next run begins.
        replaying: Whether the step that is running has run before.
    """

    incidents: list[Incident] = field(default_factory=list)
    fp32_modules: dict[str, Scope] = field(default_factory=dict)
    fp32_share: float = 0.0
    causes: Counter[Cause] = field(default_factory=Counter)
    skipped_batches: int = 0
    retried_steps: int = 0
    skipped_in_a_row: dict[int, int] = field(default_factory=dict)
    loss_scale: dict[str, Any] | None = None
    scale_history: list[tuple[int, float]] = field(default_factory=list)
    until_audit: int = 0
    trend: LossTrend = field(default_factory=LossTrend)
    masters: Masters = field(default_factory=Masters)
    ruined_by: Incident | None = None
    replaying: bool = False
    model: weakref.ref[nn.Module] | None = None

    def status(self) -> Status:
        return Status(
            loss_scale=self.loss_scale["scale"] if self.loss_scale else None,
            skipped_batches=self.skipped_batches,
            retried_steps=self.retried_steps,
            causes=dict(self.causes),
            fp32_modules=dict(self.fp32_modules),
            fp32_share=self.fp32_share,
        )

    def state_dict(self) -> dict[str, Any]:
        """Built-in types alone, so that it loads with ``weights_only=True`` and without this package."""
        return {
            "format_version": FORMAT_VERSION,
            "fp32_modules": dict(self.fp32_modules),
            "incidents": [incident.to_dict() for incident in self.incidents[-_MOST_STORED_INCIDENTS:]],
            "causes": {cause.value: count for cause, count in self.causes.items()},
            "skipped_batches": self.skipped_batches,
            "retried_steps": self.retried_steps,
            "skipped_in_a_row": dict(self.skipped_in_a_row),
            "loss_scale": self.loss_scale and dict(self.loss_scale),
            "scale_history": list(self.scale_history),
            "until_audit": self.until_audit,
            "losses": asdict(self.trend),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.fp32_modules = as_scopes(state["fp32_modules"])
        self.incidents[:] = [Incident.from_dict(fields) for fields in state["incidents"]]
        self.causes = Counter({Cause(name): count for name, count in state["causes"].items()})
        self.skipped_batches, self.retried_steps = state["skipped_batches"], state["retried_steps"]
        self.skipped_in_a_row = dict(state["skipped_in_a_row"])
        self.loss_scale = state["loss_scale"] and dict(state["loss_scale"])
        self.scale_history = list(state["scale_history"])
        self.until_audit = state["until_audit"]
        self.trend = LossTrend(**state["losses"])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "masters": Masters(), "model": None}  # both belong to tensors of this process
