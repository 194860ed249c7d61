"""Run a draw with the guard and without it, and compare the two."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from benchmarks.campaign.draw import draw
from benchmarks.campaign.plan import SAFE_SCALE, Fault, Job, Setup
from benchmarks.campaign.survey import Places, survey
from benchmarks.campaign.training import Result, may_be_skipped, train
from benchmarks.campaign.workers import Crash, Hang, Workers

HEALTHY = "healthy"
HARMLESS = "masked: no trace even without the guard"
HIDDEN = "hidden: finite even without the guard"
NOT_KEPT = "transient, forward, result not kept"
IN_BACKWARD = "transient, backward"
SHOWS_LATE = "transient, forward, shows only in backward"
BESIDE_OVERFLOW = "transient, beside an overflow of the scale"
_PLACE = {"wrong module", "module not listed", "wrong rank"}
_OUT_OF_REACH = {
    NOT_KEPT: _PLACE - {"wrong rank"},
    SHOWS_LATE: _PLACE,
    IN_BACKWARD: _PLACE,
    BESIDE_OVERFLOW: {*_PLACE, "wrong cause"},
    HIDDEN: {*_PLACE, "wrong cause", "wrong state", "wrong handling"},
}
APART = tuple(_OUT_OF_REACH)  # the rows that the table reports beside the others


@dataclass
class Judgement:
    """``findings`` maps each thing that went wrong to its details."""

    number: int
    setup: Setup
    fault: Fault | None
    row: str
    findings: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        """Whether anything went wrong that a guard without hooks in its healthy steps could have got right."""
        excused = _OUT_OF_REACH.get(self.row, set())
        if self.row == HIDDEN and self.fault is not None and self.fault.cause == "state":
            # A write through `.data` is found only after the update, whose weight decay carries it into the optimizer.
            # That is excused if the run was stopped.
            excused = excused if "wrong handling" in self.findings else excused | {"non-finite state"}
        return bool(self.findings.keys() - excused)

    def __str__(self) -> str:
        findings = "".join(f"\n    {name}: {details}" for name, details in self.findings.items())
        return f"draw {self.number} ({self.row})\n    {self.setup}\n    {self.fault}{findings}"


def differences(ours: list[Result], reference: list[Result]) -> dict[str, str]:
    """Compare the states bit for bit, on every rank."""
    findings: dict[str, str] = {}
    for rank, (result, expected) in enumerate(zip(ours, reference, strict=True)):
        if result.state.keys() != expected.state.keys():
            findings["wrong state"] = f"rank {rank} differs in {sorted(result.state.keys() ^ expected.state.keys())}"
        for name in sorted(result.state.keys() & expected.state.keys()):
            got, wanted = result.state[name], expected.state[name]
            if (np.isfinite(wanted) & ~np.isfinite(got)).any():
                findings.setdefault("non-finite state", f"{name} on rank {rank}")
            elif not np.array_equal(got, wanted, equal_nan=True):
                gap = np.abs(np.nan_to_num(got) - np.nan_to_num(wanted)).max()
                findings.setdefault("wrong state", f"{name} on rank {rank} is off by {gap:.2g}")
    return findings


def _non_finite(fault: Fault, results: list[Result]) -> dict[str, str]:
    """All but the tensor into which the fault itself was written."""
    for rank, result in enumerate(results):
        for name, values in result.state.items():
            if name != fault.form and not np.isfinite(values).all():
                return {"non-finite state": f"{name} on rank {rank}"}
    return {}


def _is_pinned(fault: Fault) -> bool:
    return fault.cause == "precision" or (fault.cause == "kernel" and fault.dtype != torch.float32)


def _row(fault: Fault) -> str:
    if fault.cause == "transient":
        return IN_BACKWARD if fault.phase == "backward" else "transient, forward" if fault.kept else NOT_KEPT
    return fault.cause if fault.cause in ("state", "optimizer") else f"{fault.cause}, {fault.phase}"


def _without_guard(job: Job, results: list[Result]) -> Job:
    """Any loss scale at which the gradients fit is right, so where the guard had to choose one, follow it."""
    scales = tuple(
        tuple(result.scales_used.get(batch, scale) for batch, scale in enumerate(result.scales)) for result in results
    )
    return replace(job, guarded=False, scales=() if job.setup.loss_scale == SAFE_SCALE else scales)


def _next_shared(batch: int, results: list[Result]) -> int:
    """The first batch from ``batch`` on that the ranks took together, and so the one at which they share news."""
    while any(result.shared.get(batch) is False for result in results):
        batch += 1
    return batch


def _overflows_beside(job: Job, healthy: list[Result]) -> bool:
    """Whether the run without the fault lowers its loss scale in a batch that the fault strikes."""
    assert job.fault is not None
    if job.setup.zero:  # DeepSpeed lowers its scale only at the end of an update, and not at the first
        return job.setup.loss_scale != SAFE_SCALE
    scales = [job.setup.loss_scale, *healthy[0].scales]
    return len(scales) > 1 and any(scales[batch + 1] < scales[batch] for batch in job.fault.batches)


def _check_scale(setup: Setup, results: list[Result]) -> dict[str, str]:
    scales = [result.scales for result in results]
    if any(each != scales[0] for each in scales) or min(scales[0], default=SAFE_SCALE) < SAFE_SCALE:
        return {"wrong handling": f"the loss scale went from {setup.loss_scale} to {scales}"}
    return {}


def _reference_for(job: Job, results: list[Result]) -> Job:
    """The run that the contract promises. The guard's word counts only where the contract allows two outcomes."""
    fault, unguarded = job.fault, replace(_without_guard(job, results), strikes=False)
    assert fault is not None
    first = fault.batches[0]
    shared = _next_shared(first, results)
    if _is_pinned(fault):
        later = first if shared == first else shared + 1
        return replace(unguarded, pin_from=first, others_pin_from=later, strikes=fault.cause == "precision")
    if fault.cause in ("state", "optimizer"):
        waiting = tuple(range(first, shared)) if fault.cause == "state" else ()  # the rank waits for the others
        return replace(unguarded, end_before=first + len(waiting), dropped=waiting, strikes=fault.cause == "state")
    if not may_be_skipped(job):
        return replace(unguarded, fault=None)
    # A step whose loss alone is corrupt may be applied. Its gradients must then be those of the run without the fault.
    applied = tuple(b for b, i in zip(fault.batches, results[0].incidents, strict=False) if i.action == "reported")
    return replace(unguarded, dropped=tuple(b for b in fault.batches if b not in applied), unlogged=applied)


def _same_but_for_rounding(reference: Job, fault: Fault, results: list[Result]) -> Iterator[Job]:
    """Where a diagnosis has changed a weight's dtype, the ranks average their gradients at once, for a new DDP."""
    yield reference
    if reference.setup.half_weights and reference.setup.ranks > 1:
        batches = tuple(_next_shared(batch, results) for batch in fault.batches)
        for averaged in dict.fromkeys([batches[:1], batches[-1:], batches]):
            yield replace(reference, averaged=averaged)


def _check_incidents(setup: Setup, fault: Fault, results: list[Result]) -> dict[str, str]:
    incidents, findings = results[0].incidents, {}
    told = "; ".join(f"{i.cause} in {i.module!r} at {i.op}, rank {i.rank}, {i.action}" for i in incidents) or "nothing"
    if {incident.cause for incident in incidents} != {fault.cause}:
        findings["wrong cause"] = told
    in_flat_masters = setup.zero and fault.cause == "optimizer"  # which belong to no module
    if not in_flat_masters and {incident.module for incident in incidents} != {fault.module}:
        findings["wrong module"] = told
        mention = repr(fault.module) if fault.module else "own code"
        if not incidents or not all(i.module == fault.module or mention in i.message for i in incidents):
            findings["module not listed"] = told
    on_all_ranks = fault.cause == "state" and not fault.form.endswith(("weight", "bias", "_l0")) and not setup.layout
    if not on_all_ranks and any(incident.rank != fault.rank for incident in incidents):
        findings["wrong rank"] = told
    if len(incidents) > (1 if _is_pinned(fault) else len(fault.batches)):
        findings["wrong handling"] = f"too many incidents: {told}"
    for rank, result in enumerate(results):
        if result.stopped != (fault.cause in ("state", "optimizer")):
            findings["wrong handling"] = f"rank {rank} {'stopped' if result.stopped else 'did not stop'}"
        if result.pins.keys() != ({fault.module} if _is_pinned(fault) else set()):
            findings["wrong handling"] = f"rank {rank} pinned {result.pins}"
    return findings


class Campaign:
    """Judges draws.

    Args:
        timeout: The number of seconds after which a run counts as hung.
        fsdp: The number of ranks over which FSDP2 shards every run, if it does.
        zero: The stage of DeepSpeed's ZeRO under which every run is, on two ranks. No unguarded run does by hand what
            the guard does there, so the state after a fault need only be finite.
    """

    def __init__(self, seed: int, timeout: float, fsdp: int | None = None, zero: int | None = None) -> None:
        self._seed, self._fsdp, self._zero = seed, fsdp, zero
        self._workers = {size: Workers(size, timeout) for size in ((fsdp,) if fsdp else (1, 2))}
        self._places = functools.cache(self._survey)
        self._train = functools.lru_cache(maxsize=8)(self._train_now)

    @property
    def cpu_seconds(self) -> float:
        return sum(workers.cpu_seconds for workers in self._workers.values())

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()

    def judge(self, number: int) -> list[Judgement]:
        """The draw without its fault, and with it."""
        setup, fault = draw(self._seed, number, self._places, self._fsdp, self._zero)
        judgements = [Judgement(number, setup, None, HEALTHY), Judgement(number, setup, fault, _row(fault))]
        for judgement in judgements:
            try:
                self._judge_faulty(judgement) if judgement.fault else self._judge_healthy(judgement)
            except Hang as hang:
                judgement.findings["hang"] = str(hang)
            except Crash as crash:
                judgement.findings["crash"] = str(crash)
        return judgements

    def _judge_healthy(self, judgement: Judgement) -> None:
        job = Job(judgement.setup, guarded=True)
        results = self._train(job)
        unguarded = self._train(_without_guard(job, results))
        judgement.findings = differences(results, unguarded) | _check_scale(job.setup, results)
        if incidents := [incident for result in results for incident in result.incidents]:
            judgement.findings["false incident"] = incidents[0].message

    def _judge_faulty(self, judgement: Judgement) -> None:
        fault = judgement.fault
        assert fault is not None
        job = Job(judgement.setup, fault, guarded=True, strikes=True)
        results = self._train(job)
        if fault.batches[0] not in results[fault.rank].struck:
            raise Crash("the fault never struck")
        passes = self._passes_that_show(job)
        if passes == {None} and fault.cause in ("kernel", "transient"):
            unguarded = self._train(_without_guard(job, results))
            if not differences(unguarded, self._train(replace(_without_guard(job, results), strikes=False))):
                judgement.row = HARMLESS
                if not results[0].incidents:
                    judgement.findings = differences(results, unguarded)
                    return
        if None in passes and judgement.row != HARMLESS:
            judgement.row = HIDDEN
        elif fault.cause == "transient" and fault.phase == "forward" and "backward" in passes:
            judgement.row = SHOWS_LATE
        if judgement.row in (SHOWS_LATE, IN_BACKWARD) and _overflows_beside(
            job, self._train(Job(job.setup, guarded=True))
        ):
            judgement.row = BESIDE_OVERFLOW
        if job.setup.zero:
            judgement.findings = _non_finite(fault, results) | _check_incidents(job.setup, fault, results)
            return
        for reference in _same_but_for_rounding(_reference_for(job, results), fault, results):
            if not (found := differences(results, self._train(reference))):
                break
        judgement.findings = found | _check_incidents(job.setup, fault, results) | _check_scale(job.setup, results)

    def _passes_that_show(self, job: Job) -> set[str | None]:
        """For each strike alone, the pass in which an unguarded run meets a non-finite value; None if it meets none."""
        fault = job.fault
        assert fault is not None
        if not (fault.cause in ("kernel", "transient") or (fault.cause in ("state", "data") and fault.value == "inf")):
            return set()
        struck = fault.batches[:1] if _is_pinned(fault) else fault.batches
        setup = replace(job.setup, loss_scale=SAFE_SCALE)
        alone = {batch: Job(setup, replace(fault, batches=(batch,)), strikes=True) for batch in struck}
        seen = ({result.shows_in.get(batch) for result in self._train(each)} for batch, each in alone.items())
        # A bad gradient may land in another rank's shard.
        return {next((name for name in ("forward", "backward") if name in passes), None) for passes in seen}

    def _survey(self, setup: Setup) -> list[Places]:
        return self._workers[setup.ranks].call(survey, setup)

    def _train_now(self, job: Job) -> list[Result]:
        return self._workers[job.setup.ranks].call(train, job)
