"""`Session`, which every host drives: it sets a run up, takes its batches and updates, and ends it."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler

from amp_recipes.audit.judge import judge_audit
from amp_recipes.audit.schedule import Audits
from amp_recipes.diagnosis.diagnostician import Diagnostician
from amp_recipes.distributed.fsdp import Fsdp
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.engine import saves
from amp_recipes.engine.apart import Apart
from amp_recipes.engine.divergence_watch import DivergenceWatch
from amp_recipes.engine.explanations import window_dropped
from amp_recipes.engine.findings import Findings
from amp_recipes.engine.half_weights import HalfWeights
from amp_recipes.engine.readings import Readings
from amp_recipes.engine.reads import Reads
from amp_recipes.engine.recovery import Recovery
from amp_recipes.engine.remedies import Remedies
from amp_recipes.engine.step import Attempt, Step, Work
from amp_recipes.engine.update import Updates
from amp_recipes.engine.weight_check import WeightCheck
from amp_recipes.incident import NumericsError
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import units_of
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.reporting.summary import how_it_saves
from amp_recipes.run.host import Host, now
from amp_recipes.run.journal import Journal
from amp_recipes.run.options import Options
from amp_recipes.run.precision import Precision, make_loss_scale
from amp_recipes.run.run_state import RunState
from amp_recipes.run.setup import Setup
from amp_recipes.run.support import check_model, check_optimizer
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.torch_hooks import device_asserts, interrupts

_training: "weakref.WeakSet[Session]" = weakref.WeakSet()


def has_guarded_loop() -> bool:
    """Whether a session of this process guards a training loop."""
    return len(_training) > 0


class Session:
    """Guards one model for one run.

    A host calls :meth:`prepare` once the model is in its dtypes, and :meth:`start` once it is on its device and
    wrapped. If it moves or casts the model later, it calls :meth:`stop` before, and both again afterwards.

    Attributes:
        precision: The pins, the masters and the loss scale, from :meth:`prepare` on.
        updates: Around each step of an optimizer, from :meth:`start` on; ``parallel`` and ``state`` likewise.
        current: The step that is running.
        resources: Closed last. It holds no model, so a guard that is never closed can leave it to a finalizer.
    """

    def __init__(self, host: Host, options: Options, record: RunState, reporter: Reporter) -> None:
        self._host = host
        self.options = options
        self.record = record
        self.journal = Journal(host, record, reporter)
        self.current: Step | None = None
        self.prepared = False
        self.running = False
        self.closed = False
        self.resources = ExitStack()
        self.resources.callback(reporter.close)
        self.resources.callback(saves.finish_checkpoints, host, self.journal)

    # Set-up and end

    def prepare(
        self,
        model: nn.Module,
        dtype: torch.dtype,
        *,
        scaler: GradScaler | None = None,
        trains: bool = True,
        wrap_root: bool = True,
    ) -> None:
        """Refuse what cannot be guarded, and put on the pins that the options and the record hold."""
        tree = ModuleTree(model)
        check_model(model, tree, self.options, trains=trains)
        scale = make_loss_scale(model, self.options, dtype, scaler) if trains else None
        self.precision = Precision(tree, self.options, self.record, dtype=dtype, scale=scale, wrap_root=wrap_root)
        self.record.model = weakref.ref(tree.root)
        self.prepared = True
        if trains:
            _training.add(self)

    def start(
        self,
        device: torch.device,
        *,
        together: bool = False,
        ddp: Parallel | None = None,
        constants: Collection[str] = (),
    ) -> None:
        """Make the engine's parts for the model as it is now.

        Args:
            together: Whether the ranks work together even if the model has no wrapper.
            constants: Names of attributes that the host keeps on modules, and that are not the model's state.
        """
        options = self.options
        precision = self.precision
        tree = precision.pins.tree
        self.parallel = ddp or (Fsdp(tree.root, device) if units_of(tree.root) else Parallel(device, together=together))
        constants = {*constants, *self.parallel.constants}
        self.state = ModelState(tree, device, constants, spared=[self.record.incidents], adopt=precision.set_companion)
        setup = Setup(
            host=self._host,
            options=options,
            record=self.record,
            journal=self.journal,
            precision=precision,
            parallel=self.parallel,
            state=self.state,
        )
        self._setup = setup
        audit_every = options.audit_every if options.audits else 0
        self._audits = Audits(
            tree,
            self.record,
            dtypes=precision.dtypes,
            originals=precision.originals,
            every=audit_every,
            may_replay=options.replay,
            always_by_replay=options.only_explains,
        )
        self._divergence = DivergenceWatch(setup)
        self._remedies = Remedies(setup, divergence=self._divergence, audits=self._audits)
        self._findings = Findings(setup, self._remedies)
        self._half_weights = HalfWeights(setup, self._remedies, watches=audit_every != 0)
        self._weights = WeightCheck(setup, settle=self._remedies.resolve_between_steps)
        readings = Readings(self._host, self.journal)
        self._reads = Reads(setup, weight_check=self._weights, readings=readings, audits=self._audits)
        self._apart = Apart(setup, carried=self._reads.carried, audits=self._audits)
        self.updates = Updates(
            setup,
            weight_check=self._weights,
            readings=readings,
            divergence=self._divergence,
            half_weights=self._half_weights,
        )
        # By whether a step evaluates, and by how many ranks take it.
        self._diagnosticians: dict[tuple[bool, int], Diagnostician] = defaultdict(
            partial(Diagnostician, judge_audit=judge_audit)
        )
        self.journal.note_usage(saves=how_it_saves(tree.root))
        self.journal.note_setup(tree.root, device, precision.dtypes if self in _training else ())
        self.resources.enter_context(device_asserts.ordinary_errors(device))
        self._has_trained = False
        self.running = True

    def check_optimizers(self) -> None:
        """Refuse, or warn of, the optimizers that the host has shown so far."""
        for optimizer in self._host.optimizers:
            check_optimizer(optimizer, masters=self.precision.needs_masters(optimizer))
        self._divergence.warn_of_several_optimizers()

    def follow_record(self) -> None:
        """Go on from a record that has just been loaded."""
        if self.running:
            self.precision.follow_record()
            self._weights.forget()
            self._has_trained = False

    def stop(self, *, device_lost: bool = False) -> None:
        """Hand the model back, with its pins if the run is over. The tensors of a lost device are left as they are."""
        with ExitStack() as stack:
            if self.running and not device_lost:
                stack.callback(self.parallel.release)
            if self.prepared and not device_lost:
                stack.callback(self.precision.remove, keep_pins=self.closed)
            if self.running and not device_lost:
                stack.callback(self._half_weights.stop)
            if self.running and self.closed and not device_lost:
                stack.callback(self.parallel.drop_unshared_pins)
            if self.running:
                stack.callback(self._divergence.close)
                stack.callback(self.state.companions.close)
            self.prepared = False
            self.running = False

    def close(self, error: BaseException | None = None) -> None:
        """End the run, which ``error`` may have done."""
        self.closed = True
        _training.discard(self)
        self.journal.reporter.ended_by(error)
        with closing(self.resources), device_asserts.unless_lost(error):
            self.stop(device_lost=error is not None and device_asserts.advise_if_lost(error))

    # Batches

    @interrupts.deferred()
    def train(self, work: Work) -> Step:
        """Run a batch's forward and backward passes. ``counted`` of the result says whether they left gradients."""
        if not self._has_trained:
            self._begin_training()
        if diverged := self._divergence.before_batch():
            self._remedies.resolve_between_steps(*diverged, now(self._host))
        self.journal.begin_step()
        self._reads.readings.begin_batch()
        with self._half_weights.noting_memory():
            step = self._run(work)
        self._after_training(step)
        return step

    @interrupts.deferred()
    def evaluate(self, work: Work) -> Step:
        """Run a batch that leaves no gradients. Each rank cures its own, until :meth:`pool_evaluation`."""
        return self._run(work)

    def pool_evaluation(self) -> None:
        """Give every rank the pins and the incidents that the others found alone. A collective."""
        self._apart.share(rebuilds=True)

    def check_logged(self, stage: str, values: Mapping[str, Any]) -> None:
        """Report what was logged outside the steps and is not finite. A collective."""
        self._findings.check_logged(stage, values)

    def begin_sanity_check(self) -> None:
        """It evaluates a model whose statistics are untrained, so its cures end with it. Its incidents stay."""
        self._take_back_cures = self._remedies.provisional()

    def end_sanity_check(self) -> None:
        """A collective, if there were new pins, which the ranks have shared by now."""
        if self._take_back_cures():
            self.pool_evaluation()  # DDP must learn of the weights that are in half precision again
            ended = "the sanity check is over, and its pins are off. Training pins what it needs."
            self.journal.say(self._host.step, ended)

    # Checkpoints

    def check_weights(self, *, alone: bool = False) -> None:
        """Stop if the last update has corrupted anything. A collective, unless this rank looks ``alone``."""
        if self.running:
            self._weights.check_now(self.parallel.alone if alone else self.parallel.ranks)

    def refuse_ruined_weights(self) -> None:
        """Raise if no checkpoint should be written. It is no collective, since as a rule only rank zero saves."""
        if self.record.ruined_by is not None:
            raise NumericsError(self.record.ruined_by)
        if self.running:
            self.check_weights(alone=True)
            self._weights.check_other_shards()

    def saving(self, path: Any, *, folder: str | None = None, one_file: bool = False) -> AbstractContextManager[Any]:
        """Go around the host's writing of a checkpoint. See :meth:`Checkpoints.saving`."""
        self._divergence.end_update()
        return self._host.checkpoints.saving(
            path,
            self.state.tree.root,
            step=self._host.step,
            high=self._divergence.loss_is_high,
            folder=folder,
            one_file=one_file,
            surviving=self.journal.surviving,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the record, with the restore point if a resumed run would need it."""
        if self.prepared:
            self.precision.save_scale()
        if not self.running:
            return self.record.state_dict()
        self._divergence.end_update()
        state = self.record.state_dict()
        if (point := self._divergence.saved_point()) is not None:
            state["restore_point"] = point
        return state

    def resumed_from(self, path: Any, model: nn.Module, *, step: int, folder: str | None = None) -> None:
        high = self.record.course.rise is not None
        self._host.checkpoints.resumed_from(path, model, step=step, high=high, folder=folder)

    def save_before_stop(self, error: NumericsError, save: Callable[[], str | None]) -> None:
        """Call ``save``, which returns its path, unless the weights are bad. A collective."""
        if self.running and self.current is None:
            saves.save_before_stop(self._setup, error, save)

    def _begin_training(self) -> None:
        self._has_trained = True
        if self.parallel.wraps and not self.parallel.is_sharded:  # a checkpoint may have brought pins
            self.pool_evaluation()
        self._weights.before_training()
        self._divergence.follow_record()
        if self.precision.scale is not None:
            self.journal.begin_scale(self.precision.scale)

    @device_asserts.keeping_first_error
    def _run(self, work: Work) -> Step:
        self._half_weights.before_step()
        alone = work.stage == "train" and self._apart.before_step(work)
        accumulation = self.updates.accumulation
        step = Step(work, self._setup, reads=self._reads, audits=self._audits, accumulation=accumulation, alone=alone)
        outer = self.current
        self.current = step
        try:
            if not step.evaluating:
                self._divergence.probe(step)
            attempt = step.attempt()
            if attempt.failed:
                self._recover(step, attempt)
            if not step.evaluating:
                self._apart.after_step(step)
        except (KeyboardInterrupt, SystemExit, NumericsError):  # a checkpoint may follow
            with suppress(Exception):  # the device may be lost
                step.restore()
            raise
        finally:
            self.current = outer
            self.parallel.end_run()
            if self.options.only_explains:
                step.restore()
            step.snapshot.release(skipped=step.is_dropped)
            self.precision.batch_cast.release()
        return step

    def _recover(self, step: Step, attempt: Attempt) -> None:
        recovery = Recovery(
            step,
            diagnosticians=self._diagnosticians,
            divergence=self._divergence,
            remedies=self._remedies,
            apart=self._apart,
        )
        with self._apart.recovering(step):
            recovery.recover(attempt)

    def _after_training(self, step: Step) -> None:
        if not step.is_alone:  # the histories are the same on all ranks
            losses, norms = self._reads.carried.take_batches()
            self._divergence.after_batch(step, losses, partial(self.check_weights, alone=True))
            norms += filter(math.isfinite, step.current.gradient_norms) if step.counted else ()
            self.record.gradients.note(norms)
        report = self._audits.end_batch(step.pins.mapping)
        self.record.count_batch(counted=step.counted, skipping=step.skipping)
        if dropped := self.parallel.take_dropped_batches():
            self.record.skipped_batches += dropped * step.ranks.size
            self.journal.say(step.number, window_dropped(dropped))
        if step.counted:
            self.updates.accumulation.batches += 1
            if report is not None:
                self.journal.audit(step.number, report)
            self._half_weights.after_batch()
