"""The one engine that every host drives: it takes a batch's work, and sees it through."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from amp_recipes.audit.audit import Audit
from amp_recipes.audit.judge import judge_audit
from amp_recipes.diagnosis.diagnostician import Diagnostician
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.divergence.divergence import Divergence
from amp_recipes.engine.findings import Findings
from amp_recipes.engine.host import Host, Work
from amp_recipes.engine.journal import Journal
from amp_recipes.engine.options import Options
from amp_recipes.engine.precision import Precision
from amp_recipes.engine.recovery import Recovery
from amp_recipes.engine.step import Step
from amp_recipes.engine.update import Updates
from amp_recipes.incident import NumericsError
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.torch_hooks import interrupts
from amp_recipes.torch_hooks.device_asserts import keeping_first_error


class Engine:
    """Guards one model for one run.

    Args:
        constants: Names of attributes that the host keeps on modules, and that are not the model's state.

    Attributes:
        current: The step that is running.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        precision: Precision,
        parallel: Parallel,
        journal: Journal,
        constants: Collection[str] = (),
    ) -> None:
        self._host = host
        self._options = options
        self._parallel = parallel
        self._journal = journal
        self._record = journal.record
        self.precision = precision
        tree = precision.pins.tree
        self.state = ModelState(
            tree, parallel.ranks.device, {*constants, *parallel.constants}, spared=[self._record.incidents]
        )
        self.divergence = Divergence(host, options, precision, self.state, parallel, journal)
        self.updates = Updates(host, options, precision, parallel, journal, self.divergence)
        self._findings = Findings(host, options, journal, parallel.ranks)
        self._audit = Audit(options, self._record, precision)
        # By whether a step evaluates, and by how many ranks take it: those must remember the same.
        self._diagnosticians: dict[tuple[bool, int], Diagnostician] = defaultdict(
            lambda: Diagnostician(judge_audit=judge_audit)
        )
        for dtype in precision.dtypes:
            how = {"dtype": str(dtype).removeprefix("torch."), "half_weights": bool(precision.half_weight_dtypes)}
            journal.note_usage(device=parallel.ranks.device.type, **how)
        self._watches_copies = options.audits and options.audit_every != 0 and bool(precision.half_weight_dtypes)
        self._has_trained = False
        self.current: Step | None = None

    @interrupts.deferred()
    def train(self, work: Work) -> Step:
        """Run a batch's forward and backward passes. ``counted`` of the result says whether they left gradients."""
        if not self._has_trained:
            self._has_trained = True
            self.updates.check.before_training()
            self.divergence.follow_record()
            if self.precision.scale is not None:
                self._journal.begin_scale(self.precision.scale)
        self.divergence.before_batch()
        self._journal.begin_step()
        self.updates.readings.begin_batch()
        step = self._see_through(work)
        self.divergence.after_batch(step, partial(self.updates.check.check_weights_now, alone=True))
        report = self._audit.end_batch(step.pins.mapping)
        if step.counted:
            self._record.gradients.note(list(filter(math.isfinite, step.current.gradient_norms)))
        self._record.count_batch(counted=step.counted, skipping=step.skipping)
        if step.counted and report is not None:
            self._journal.audit(step.number, report)
        if step.counted and self._watches_copies and (copy := self.precision.stalled_copies.after_batch(self.state)):
            self._findings.stalled_copy(copy)
        if step.recovering and self._parallel.needs_rebuild:
            self._parallel.rebuild(step.gradients.weights)
        return step

    @interrupts.deferred()
    def evaluate(self, work: Work) -> Step:
        """Run a batch that leaves no gradients. Each rank cures its own, until :meth:`pool_evaluation`."""
        return self._see_through(work)

    def pool_evaluation(self) -> None:
        """Give every rank the pins and the incidents that the others found alone. A collective."""
        ranks = self._parallel.ranks
        record = self._record
        found = ranks.gather((self._journal.take_unshared(), (record.fp32_modules, record.fp32_fields)))
        for _, pinned in found:
            if pinned != (record.fp32_modules, record.fp32_fields):
                self.precision.pin(*pinned)
        if any(ranks.gather(self._parallel.needs_rebuild)):
            self._parallel.rebuild(list(self.state.tree.root.parameters()))
        self._journal.publish_shared([incident for incidents, _ in found for incident in incidents])

    def check_logged(self, stage: str, values: Mapping[str, Any]) -> None:
        """Report what was logged outside the steps and is not finite. A collective."""
        self._findings.check_logged(stage, values)

    def follow_record(self) -> None:
        """Go on from a record that has just been loaded."""
        self.precision.follow_record()
        self.updates.check.take_pending()
        self._has_trained = False

    @keeping_first_error
    def _see_through(self, work: Work) -> Step:
        parts = self.precision, self._parallel
        step = Step(work, self._host, self.state, *parts, self.updates, self._audit, self._options)
        outer = self.current
        self.current = step
        try:
            if not step.evaluating:
                self.divergence.probe(step)
            if (attempt := step.attempt()).failed:
                diagnostician = self._diagnosticians[step.evaluating, step.ranks.size]
                judges = diagnostician, self.divergence
                Recovery(step, *judges, *parts, self._audit, self._journal, self._options).recover(attempt)
                attempt.error = None  # its traceback leads back to the step
        except (KeyboardInterrupt, SystemExit, NumericsError):  # a checkpoint may follow
            with suppress(Exception):  # the device may be lost
                step.restore()
            raise
        finally:
            self.current = outer
            self._parallel.end_run()
            if self._options.only_explains:
                step.restore()
            step.snapshot.release()
            self.precision.batch_cast.release()
        return step
