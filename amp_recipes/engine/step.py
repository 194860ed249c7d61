"""One batch under the guard: its snapshot, the attempts that may count, and their cheap checks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import NoReturn

import torch
from torch import Tensor

from amp_recipes.audit.audit import Audit
from amp_recipes.diagnosis.inspection import Inspection, may_be_numerical
from amp_recipes.diagnosis.outcome import Trial
from amp_recipes.diagnosis.replay import bad_fields
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import GATHER, SUM, OutOfStep, RankFailed, is_from_collective
from amp_recipes.engine.attempt import Abandon, Attempt
from amp_recipes.engine.host import Host, Work
from amp_recipes.engine.policy import Policy
from amp_recipes.engine.precision import Precision
from amp_recipes.engine.update import Updates
from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.numerics.ops import is_out_of_memory
from amp_recipes.snapshot.gradients import Gradients, multiply_gradients
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.snapshot import Snapshot
from amp_recipes.torch_hooks import private_ddp
from amp_recipes.torch_hooks.device_asserts import is_lost
from amp_recipes.tracing.tracer import tracing


class Step:
    """It runs its :class:`Work`, which calls back for the checks. It is :class:`Replayable`.

    A backward pass runs even after a non-finite loss: its gradients may be useful, and DDP expects it.

    Attributes:
        current: The attempt or trial that is running, or ran last.
        failure: The inspection of the latest attempt that failed.
        counted: Whether an attempt has counted, on any rank.
        recovering: Whether the first attempt failed.
        abandoned: Whether an attempt has raised, on any rank.
        has_updated: Set by a work in which an optimizer has stepped.
        pin_advice: Set by a host that knows better than ``keep_in_fp32`` how to do without a pin of ``""``.
    """

    pin_advice: str | None = None

    def __init__(
        self,
        work: Work,
        host: Host,
        state: ModelState,
        precision: Precision,
        parallel: Parallel,
        updates: Updates,
        audit: Audit,
        policy: Policy,
    ) -> None:
        self.work = work
        self.state = state
        self.pins = precision.pins
        self.number = host.step
        self.position = host.position
        self._precision = precision
        self._parallel = parallel
        self._updates = updates
        self._audit = audit
        self._policy = policy
        self.evaluating = work.stage != "train"
        # Ranks may evaluate unequal numbers of batches, so each is on its own until a collective shows otherwise.
        self.ranks = parallel.alone if self.evaluating and not parallel.is_sharded else parallel.ranks
        self._collectives = private_ddp.collectives_so_far() if parallel.ranks.size > 1 else None
        self.shares_buffers = parallel.shares_buffers
        self.replays_exactly = not parallel.compresses
        self.snapshot = Snapshot(state, work.inputs.values(), training=bool(work.weights), spared=work.spared)
        self._settings = None if self.evaluating else updates.settings()
        self.gradients = Gradients(list(work.weights), in_fp32=precision.masters is not None)
        self.loss_scale = None if self.evaluating else precision.scale
        self._marked_at = 1.0
        self.is_sharded, self._first_scale = parallel.is_sharded, self._scale_for(None)
        self._restore_whole_gradients = None if self.evaluating else parallel.keep_whole_gradients()
        self.audit_is_due = audit.begin(work)
        self.skipping: set[int] = set()
        self.tolerated: set[int] = set()
        self.current: Attempt
        self.failure: Inspection | None = None
        self.counted = self.recovering = self.abandoned = self.has_updated = False

    @property
    def trial(self) -> Trial | None:
        return self.current.trial

    @property
    def scale(self) -> float:
        """What the loss is multiplied by in the current run."""
        return self._scale_for(self.current.trial)

    @property
    def auditing(self) -> bool:
        return self.audit_is_due and len(self.skipping) < self.ranks.size

    @property
    def averages(self) -> bool:
        """Whether DDP averages the gradients in this step, which after a replay must be done by hand."""
        return self.ranks.size > 1 and not (self.evaluating or self.is_sharded) and self.work.syncs_gradients

    # For the engine

    def attempt(self) -> Attempt:
        """Run the work so that it counts if it is healthy on all ranks."""
        if self.recovering:
            self.restore()
        traces = self.auditing and not self._audit.by_replay
        inspection = self._inspect(Trial(trace=traces, sample=True, reference=self._policy.replay))
        attempt = self.current = Attempt(inspection)
        self._parallel.begin_run(trains=not self.evaluating)
        try:
            with (
                self.snapshot.attempt(),
                tracing(inspection.tracer),
                self._audit.sparing_backward(inspection.tracer),
                nullcontext() if self.evaluating else self._updates.readings.activations(self.state.tree),
            ):
                self.work.run(self)
        except Abandon:
            pass
        except BaseException as error:
            self._join_if_communicated()
            if not (attempt.recoverable and self._may_recover_from(error)):
                self._parallel.leave()
                raise
            inspection.error(error)
            inspection.release(error)
            if not self._catch_up(error, SUM):
                raise
            attempt.error = error
            attempt.failed = self.abandoned = True
        if not attempt.failed:
            self._accept(inspection)
        return attempt

    def announce_error(self) -> None:
        """Tell the other ranks, which wait in their next check, that this one has raised."""
        self._updates.poll_forward(self.ranks, (), (), training=not self.evaluating, raised=True)

    def restore(self, trial: Trial | None = None) -> None:
        """Restore everything, with the gradients so far at the scale of the next run."""
        self._parallel.reshard()
        self.work.restore(self)
        self.snapshot.restore()
        spared = [*self._precision.fp32_fields, *(trial.fields if trial else ())]
        self._precision.batch_cast.spare(self.fields().values(), spared)
        if self._settings is not None:
            self._settings.restore()
        self.gradients.restore(1.0 if self.work.unscales_gradients else self._scale_for(trial) / self._marked_at)
        if self._restore_whole_gradients is not None:
            self._restore_whole_gradients(self._scale_for(trial) / self._first_scale)
        torch.clear_autocast_cache()  # if autocast is on around the step, it holds the casts of the last run

    def give_up(self) -> None:
        """End the step without an attempt that counts."""
        if not self.evaluating and not (self._policy.replay and self.work.salvage(self)):
            self.restore()
            if self.averages:
                self.ranks.average_gradients(self.gradients.weights)
            self._parallel.reduce_whole_gradients()

    # For the diagnosis

    def begin_trial(self, trial: Trial) -> Inspection:
        self.restore(trial)
        inspection = self._inspect(trial, earlier=self.failure)
        inspection.judges_forward &= not trial.only_backward
        inspection.locates = not trial.pins
        self.current = Attempt(inspection, trial)
        return inspection

    def run_trial(self) -> None:
        self._parallel.begin_run(trains=False)
        with suppress(Abandon):
            try:
                self.work.run(self)
            except (Exception, SystemExit) as error:
                with self.current.inspection.unobserved():
                    if not self._catch_up(error, GATHER):
                        raise OutOfStep(error) from None
                    self._parallel.any_trial_raised(here=True)
                raise
            else:
                with self.current.inspection.unobserved():
                    self._keep_in_step()
            finally:
                with self.current.inspection.unobserved():
                    self._parallel.reshard()

    def fail_together(self, error: Exception, *, out_of_memory: bool = False) -> NoReturn:
        """Raise :class:`RankFailed` on all ranks, wherever the others are in their diagnosis."""
        if not self._catch_up(error, GATHER):
            raise OutOfStep(error) from None
        failure = RankFailed(f"{type(error).__name__}: {error}", out_of_memory)
        self.ranks.gather(failure)
        raise failure

    def gradient_factor(self) -> float:
        return 1.0 if self.work.unscales_gradients else self.scale

    def fields(self) -> dict[str, Tensor]:
        inputs = {**self.work.inputs, **self.snapshot.drawn()}
        return {name: tensor for root, value in inputs.items() for name, tensor in named_tensors(value, root)}

    def results(self) -> dict[str, Tensor]:
        """An evaluation may also keep its results in the model, for the end of the epoch."""
        returned = {f"result {index}": result for index, result in enumerate(self.current.results)}
        return returned | self.state.stored_results(attributes=self.evaluating)

    # For the work

    def mark_gradients(self) -> None:
        """Make the gradients as they are now the ones that a rollback restores."""
        self.gradients.mark()
        self._marked_at = self._scale_for(None)

    def check_loss(self, losses: Sequence[Tensor], *, scaled: bool = False) -> None:
        """Check the losses, if there are any, and the buffers. One read from the device."""
        with self.current.inspection.unobserved():
            scalars = [x.detach() if x.dim() == 0 else x.detach().sum(dtype=torch.float32) for x in losses]
            self._check_forward(losses, scalars, (), self.scale if scaled else 1.0)

    def watching_outputs(self) -> AbstractContextManager[None]:
        """Have the modules' outputs checked too. Without replays, a harmless NaN could not be told from the others."""
        return self.current.inspection.watching_outputs() if self._policy.replay else nullcontext()

    def check_results(self, results: Sequence[Tensor]) -> None:
        """Check an evaluation's results, the buffers and the metrics. One read from the device."""
        self._join_if_communicated()
        with self.current.inspection.unobserved():
            self._check_forward(results, (), results)
        self.current.results = results if self.trial is not None else ()

    @contextmanager
    def backward_pass(self, *losses: Tensor, last: bool = False, widen: bool = False) -> Iterator[None]:
        """Around a backward pass: protect the gradients so far, and check the new ones. One read from the device.

        Args:
            last: Whether the step is over if this pass is healthy, so that nothing need be kept for a rollback.
            widen: Whether half-precision gradients become fp32 at once, since more will be added to them.
        """
        attempt = self.current
        gradients = self.gradients
        unscales = self.work.unscales_gradients
        scale = self.scale
        real = attempt.trial is None
        unobserved = attempt.inspection.unobserved
        with unobserved():
            gradients.before_backward(factor=scale if unscales else 1.0, reduced=self.averages)
        watches = real and attempt.inspection.tracer is None
        with (
            self._updates.underflow.watching(losses) if watches else nullcontext(),
            gradients.discarding() if real and self.ranks.rank in self.skipping else nullcontext(),
            torch.autograd.set_detect_anomaly(True, check_nan=False) if torch.is_anomaly_enabled() else nullcontext(),
        ):
            yield
        with unobserved():
            self.check_gradients()
            if real and not attempt.failed:
                if self.recovering and self.averages:  # replays go round DDP
                    self.ranks.average_gradients(gradients.weights)
                if last:
                    attempt.recoverable = False
                    gradients.release(gradients.weights)
            gradients.after_backward(widen=widen or (unscales and scale != 1.0))
            if unscales:
                multiply_gradients(gradients.weights, 1 / scale)
            if real:
                self._updates.readings.gradients(gradients.weights, self.gradient_factor())

    def check_gradients(self, returned: Sequence[Tensor] = ()) -> None:
        """Check the weights' gradients, and those that ``autograd.grad`` has ``returned``."""
        attempt = self.current
        inspection = self.current.inspection
        held = self._parallel.whole_gradients()
        gradients = [*self.gradients.present(), *returned, *(gradient for _, gradient in held)]
        if attempt.trial is not None:
            if attempt.trial.backward:
                inspection.gradients(self.gradients.weights, returned, held)
                with inspection.unobserved():
                    (squared,) = self._parallel.alone.sum_scalars(finite.squared_norms(gradients))
                attempt.gradient_norms.append(math.sqrt(squared) / self.scale)
            return
        attempt.gradient_norms.append(self._updates.poll_gradients(self.ranks, gradients))
        if not math.isfinite(attempt.gradient_norms[-1]):
            inspection.gradients(self.gradients.weights, returned, held)
            inspection.bad_weights = self._parallel.in_graph(inspection.bad_weights)
            attempt.failed |= any(self.ranks.gather(bool(inspection.found.bad_gradients)))

    def _check_forward(
        self, results: Sequence[Tensor], losses: Sequence[Tensor], others: Sequence[Tensor], divisor: float = 1.0
    ) -> None:
        attempt = self.current
        inspection = self.current.inspection
        if inspection.tracer is not None and inspection.tracer.reference is not None:
            inspection.tracer.reference.end_pass([*results, *self.snapshot.checked(metrics=True)])
        if attempt.trial is not None:
            self._keep_in_step()
            if attempt.trial.only_loss and losses:
                attempt.losses.append(sum(map(float, losses)) / divisor)
                raise Abandon
            return inspection.forward(results)
        judged = inspection.judges_forward and self.ranks.rank not in self.skipping
        probes = (losses, inspection.finite_probes(others)) if judged else ((), ())
        audit_found = self.auditing and self._audit.needs_replays(inspection)
        sums = self._updates.poll_forward(self.ranks, *probes, training=not self.evaluating, audit_found=audit_found)
        if sums.raised:
            attempt.failed = self.abandoned = True
            raise Abandon
        attempt.recoverable = self.ranks.size == 1  # the others go on to their backward pass
        attempt.losses += [sums.loss / divisor] if losses else []
        attempt.failed |= bool(sums.audit_found)  # it takes the way of a failure
        if not math.isfinite(sums.loss + sums.others):
            if judged:
                inspection.forward(results)
            attempt.failed |= any(self.ranks.gather(not inspection.found.forward_ok))

    def _catch_up(self, error: BaseException, check: str) -> bool:
        """Whether all ranks are sure to make that kind of ``check`` next, though this one has raised."""
        if self.ranks.size == 1:
            return True
        if is_from_collective(error) or is_lost(error):
            self._parallel.leave()
            return False
        return self._parallel.catch_up(check)

    def _keep_in_step(self) -> None:
        if self._parallel.any_trial_raised(here=False):
            raise Abandon

    def _scale_for(self, trial: Trial | None) -> float:
        return (trial and trial.scale) or (self.loss_scale.value if self.loss_scale else 1.0)

    def _inspect(self, how: Trial, earlier: Inspection | None = None) -> Inspection:
        tracer = self._audit.tracer(how, self.fields()) if how.trace else None
        inspection = Inspection(self.state, self.snapshot, evaluating=self.evaluating, tracer=tracer, earlier=earlier)
        inspection.judges_forward = self.ranks.rank not in self.tolerated
        return inspection

    def _join_if_communicated(self) -> None:
        """If an evaluation took part in a collective, all ranks are in it, and must replay it together."""
        before = None if self.recovering else self._collectives
        if before is not None and private_ddp.collectives_so_far() != before:
            self.ranks = self._parallel.ranks

    def _may_recover_from(self, error: BaseException) -> bool:
        if is_out_of_memory(error):  # an audit gives way; in a recovery the other ranks must hear of it
            return self.auditing or self.recovering
        if not (self._policy.replay and may_be_numerical(error)):
            return False
        return bool(self._precision.dtypes or not self.current.inspection.found.ok or bad_fields(self))

    def _accept(self, inspection: Inspection) -> None:
        self.counted = len(self.skipping) < self.ranks.size
        if self.auditing:
            self._audit.end(self.work, inspection.tracer, self.pins.mapping)
        if self.ranks.rank in self.skipping:
            self.snapshot.restore(parameters=False, random=False)  # the ranks' weights must stay the same
        elif self.ranks.rank in self.tolerated and not self.evaluating:
            self.snapshot.restore_corrupt_metrics()
