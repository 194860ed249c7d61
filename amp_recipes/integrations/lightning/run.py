"""What the steps of one `fit`, `validate`, `test` or `predict` share."""

from __future__ import annotations

from collections import defaultdict

import torch
from lightning.pytorch import Trainer

from amp_recipes.guard.journal import Journal
from amp_recipes.guard.options import Options
from amp_recipes.guard.precision import RunPrecision
from amp_recipes.integrations.lightning.held_logs import HeldLogs
from amp_recipes.integrations.lightning.optimizer import Updates
from amp_recipes.integrations.lightning.private import MODULE_CONSTANTS
from amp_recipes.numerics.diagnosis.diagnostician import Diagnostician
from amp_recipes.numerics.diagnosis.verdict import Policy
from amp_recipes.numerics.ranks import Ranks
from amp_recipes.numerics.rollback.model_state import ModelState
from amp_recipes.parallel.ddp import DataParallel

DEFAULT_AUDIT_EVERY = 1000


class Run:
    """Made once the strategy is set up.

    Attributes:
        ranks: All the processes; ``alone`` is this one by itself.
        diagnosticians: By whether a step evaluates, and by how many ranks take it: those must remember the same.
    """

    def __init__(self, trainer: Trainer, options: Options, precision: RunPrecision, journal: Journal) -> None:
        device = trainer.strategy.root_device
        self.trainer, self.precision, self.journal, self.record = trainer, precision, journal, journal.record
        self.policy = options.part(Policy)
        self.state = ModelState(precision.pins.tree, device, MODULE_CONSTANTS)
        self.ranks, self.alone = Ranks(device, together=trainer.world_size > 1), Ranks(device)
        self.logs = HeldLogs(trainer)
        self.ddp = DataParallel(trainer, precision.pins, self.ranks)
        self.updates = Updates(trainer, precision, journal)
        self.diagnosticians: dict[tuple[bool, int], Diagnostician] = defaultdict(Diagnostician)
        self.has_trained = False
        by_default = torch.float16 in precision.dtypes and not self.state.tree.compiled
        self.audit_every = DEFAULT_AUDIT_EVERY * by_default if options.audit_every is None else options.audit_every
        self._audits = options.audits and self.audit_every > 0

    @property
    def until_audit(self) -> int | None:
        """The training batches before the next audit; None if there is none."""
        return min(self.record.until_audit, self.audit_every) if self._audits else None

    @until_audit.setter
    def until_audit(self, batches: int) -> None:
        self.record.until_audit = batches  # a resumed run must audit the same batches, since an audit may pin

    def join_evaluation(self) -> None:
        """What a rank without any batches owes the others."""
        if not self.journal.tuning:
            self.updates.check.force()
            self.share_evaluation()

    def share_evaluation(self) -> None:
        """Ranks evaluate unequal numbers of batches, so each cures its own; at the end they pool what they found."""
        if self.ranks.size == 1:
            return
        found = self.ranks.gather((self.journal.take_unshared(), self.record.fp32_modules))
        for _, pins in found:
            if pins != self.record.fp32_modules:
                self.precision.pin(pins)
        if any(self.ranks.gather(self.ddp.worn_out)):
            self.ddp.rebuild()
        self.journal.publish_shared([incident for incidents, _ in found for incident in incidents])
