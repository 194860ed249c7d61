"""What the guard knows about a model beyond one run, and the form in which a checkpoint holds it.

Format 3 has `PLAIN_FIELDS`, `HISTORIES`, the latest incidents, their causes and, during a spike, the restore point.
`_stored.py` upgrades formats 1 and 2.
"""

import copy
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from amp_recipes import _stored
from amp_recipes.diagnosis.gradient_history import GradientHistory
from amp_recipes.divergence.loss_history import LossHistory, Spike
from amp_recipes.divergence.lr_cap import LrCap
from amp_recipes.divergence.rollback_rule import RollbackRule
from amp_recipes.incident import Action, Cause, Incident, Status
from amp_recipes.numerics.module_tree import Scope
from amp_recipes.precision.loss_scale import LossScale
from amp_recipes.precision.masters.masters import Masters
from amp_recipes.reporting.history import History

_MOST_SCALE_CHANGES = 10_000
_MOST_STORED_INCIDENTS = 1000  # incidents.jsonl has them all
PLAIN_FIELDS = (  # stored as they are
    *("fp32_modules", "companion_pins", "fp32_fields", "without_tf32", "loss_scale", "scale_history", "until_audit"),
    *("batches", "skipped_batches", "retried_steps", "skipped_in_a_row", "rollbacks", "lean_updates", "nudged"),
)
HISTORIES = {"course": LossHistory, "rule": RollbackRule, "rate_limit": LrCap, "gradients": GradientHistory}


@dataclass
class RunState(_stored.Stored):
    """A model's pins, incidents and totals.

    Attributes:
        companion_pins: The pins of modules outside the model, by paths that begin with a companion's name.
        fp32_fields: The fields of the batch that the host must not cast.
        without_tf32: Whether any pin needs more than fp32's range, so that TF32 is turned off.
        batches: The training batches so far, skipped ones included.
        skipped_in_a_row: By rank; a rank's count goes back to zero when a batch of its own counts.
        loss_scale: The scale's state, as of the last change, save or load.
        until_audit: The training batches before the next audit.
        lean_updates: Those so far, on which their rounding depends.
        nudged: The names of the tensors whose updates by a rule of the user's are added up in fp32.
        restore_point: One from the midst of a spike, between two runs.
        ruined_by: Set when the optimizer has corrupted the weights, until the next run begins.
        replaying: Whether the step that is running has run before.
        history: What the latest run has kept for its report.
    """

    incidents: list[Incident] = field(default_factory=list)
    fp32_modules: dict[str, Scope] = field(default_factory=dict)
    companion_pins: dict[str, Scope] = field(default_factory=dict)
    fp32_fields: list[str] = field(default_factory=list)
    without_tf32: bool = False
    fp32_share: float = 0.0
    batches: int = 0
    causes: Counter[Cause] = field(default_factory=Counter)
    skipped_batches: int = 0
    retried_steps: int = 0
    skipped_in_a_row: dict[int, int] = field(default_factory=dict)
    loss_scale: dict[str, Any] | None = None
    scale_history: list[tuple[int, float]] = field(default_factory=list)
    until_audit: int = 0
    course: LossHistory = field(default_factory=LossHistory)
    rule: RollbackRule = field(default_factory=RollbackRule)
    rate_limit: LrCap = field(default_factory=LrCap)
    gradients: GradientHistory = field(default_factory=GradientHistory)
    rollbacks: int = 0
    lean_updates: int = 0
    nudged: list[str] = field(default_factory=list)
    restore_point: Mapping[str, Any] | None = None
    masters: Masters = field(default_factory=Masters)
    ruined_by: Incident | None = None
    replaying: bool = False
    history: History | None = None
    model: weakref.ref[nn.Module] | None = None
    companions: weakref.WeakValueDictionary[str, nn.Module] = field(default_factory=weakref.WeakValueDictionary)

    def all_pins(self) -> dict[str, Scope]:
        return self.fp32_modules | self.companion_pins

    def add_incident(self, incident: Incident) -> None:
        self.incidents.append(incident)
        self.causes[incident.cause] += 1
        # A rank evaluates alone, so the others learn of its replays only from the incident.
        if incident.stage != "train" and incident.action in (Action.PINNED, Action.RETRIED):
            self.count_retry()

    def pinned(self) -> tuple[dict[str, Scope], list[str], bool]:
        """Return a copy of all that runs in fp32, and how."""
        return self.all_pins(), list(self.fp32_fields), self.without_tf32

    def count_retry(self) -> None:
        self.retried_steps += 1

    def count_skip(self, rank: int | None) -> None:
        """Count a skipped batch. One without a rank, lost to the loss scale or as an outlier, costs no patience."""
        self.skipped_batches += 1
        if rank is not None:
            self.skipped_in_a_row[rank] = self.skipped_in_a_row.get(rank, 0) + 1

    def count_batch(self, *, counted: bool, skipping: Collection[int]) -> None:
        """A training batch is over. If it has ``counted``, that is on the ranks that are not ``skipping``."""
        self.batches += 1
        if counted and self.skipped_in_a_row:
            self.skipped_in_a_row = {rank: n for rank, n in self.skipped_in_a_row.items() if rank in skipping}

    def count_lean_update(self) -> int:
        self.lean_updates += 1
        return self.lean_updates

    def count_rollback(self) -> None:
        self.rollbacks += 1
        self.skipped_in_a_row = {}

    def forget_losses(self) -> None:
        self.course = LossHistory()
        self.rule = RollbackRule()
        self.gradients = GradientHistory()

    def note_scale(self, step: int, scale: LossScale) -> bool:
        """Record the loss scale, and return whether it has changed."""
        if self.scale_history and self.scale_history[-1][1] == scale.value:
            return False
        self.loss_scale = scale.state_dict()
        self.scale_history.append((step, scale.value))
        del self.scale_history[:-_MOST_SCALE_CHANGES]
        return True

    def start_afresh(self) -> None:
        vars(self).update(vars(RunState()))

    def begin_run(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)
        self.ruined_by = None
        self.skipped_in_a_row = {}

    def status(self) -> Status:
        return Status(
            loss_scale=self.loss_scale["scale"] if self.loss_scale else None,
            skipped_batches=self.skipped_batches,
            retried_steps=self.retried_steps,
            causes=dict(self.causes),
            fp32_modules=dict(self.fp32_modules),
            fp32_share=self.fp32_share,
            loss_is_high=self.course.rise is not None,
            rollbacks=self.rollbacks,
            fp32_fields=tuple(self.fp32_fields),
            batches=self.batches,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return built-in types and tensors alone, which load with ``weights_only=True`` and without this package."""
        state = {
            "format_version": _stored.FORMAT_VERSION,
            **{name: copy.copy(getattr(self, name)) for name in PLAIN_FIELDS},
            **{name: asdict(getattr(self, name)) for name in HISTORIES},
            "incidents": [incident.to_dict() for incident in self.incidents[-_MOST_STORED_INCIDENTS:]],
            "causes": {cause.value: count for cause, count in self.causes.items()},
        }
        if self.restore_point is not None:
            state["restore_point"] = self.restore_point
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in PLAIN_FIELDS:
            setattr(self, name, copy.copy(state[name]))
        for name, kind in HISTORIES.items():
            setattr(self, name, kind(**copy.deepcopy(state[name])))
        if state["course"]["rise"] is not None:
            self.course.rise = Spike(**copy.deepcopy(state["course"]["rise"]))
        self.incidents[:] = [Incident.from_dict(fields) for fields in state["incidents"]]
        self.causes = Counter({Cause(name): count for name, count in state["causes"].items()})
        self.restore_point = state.get("restore_point")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has every incident, but not the masters and the restore point, which belong to one model."""
        incidents = [incident.to_dict() for incident in self.incidents]
        further = {"fp32_share": self.fp32_share, "ruined_by": self.ruined_by}
        return self.state_dict() | further | {"incidents": incidents, "restore_point": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(RunState(fp32_share=state["fp32_share"], ruined_by=state["ruined_by"])))
        self.load_state_dict(_stored.upgraded(state))
