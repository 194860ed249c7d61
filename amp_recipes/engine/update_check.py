"""Check the weights after each update, without a read of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.parallel import Parallel
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.divergence.divergence import Divergence
from amp_recipes.divergence.messages import story
from amp_recipes.engine.host import Host
from amp_recipes.engine.journal import Journal
from amp_recipes.engine.policy import Facts, Policy, Remedy, decide
from amp_recipes.engine.precision import Precision
from amp_recipes.incident import Action, Cause, Position
from amp_recipes.numerics import finite
from amp_recipes.reporting.messages.incidents import write_incident
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks import private_tensors
from amp_recipes.tracing.origin import Origin, OriginKind, Site

# The optimizer's state is larger than the weights, and overflows only when a gradient's square does.
_HUGE_GRADIENT = 1e15
_STATE_EVERY = 100


class UpdateCheck:
    """The check's result rides on the next step's first read, and is forced before a checkpoint or an evaluation.

    Attributes:
        gradient_size: The norm of the latest gradients.
    """

    def __init__(
        self,
        host: Host,
        policy: Policy,
        precision: Precision,
        parallel: Parallel,
        journal: Journal,
        divergence: Divergence,
    ) -> None:
        self._host = host
        self._policy = policy
        self._precision = precision
        self._journal = journal
        self._divergence = divergence
        self.gradient_size = 0.0
        self._ranks = parallel.ranks
        self._alone = parallel.alone
        self._pending: list[Tensor] = []
        self._updates = self._step = 0
        self._position = Position()
        self._state_checked = True
        self._bad_before: set[int] = set()
        self._updated: list[Tensor] = []
        self._stamp = 0

    def before_training(self) -> None:
        """Stop if a weight that trains is NaN or inf. Masks of -inf may be there, and are not the optimizer's doing."""
        weights = list(self._precision.pins.tree.root.parameters())
        (total,) = self._ranks.sum_scalars(finite.finite_probes(weights))
        self._bad_before = set()
        if not math.isfinite(total):
            self.refuse_bad_weights(self._ranks)
            self._bad_before = {id(weight) for weight in weights if not finite.is_finite(weight)}

    def written(self) -> list[Tensor]:
        """Scalars that check the weights of the last update again, if other code has written to them since."""
        updated = self._updated
        self._updated = []
        if not updated or private_tensors.write_count(updated) == self._stamp:
            return []
        return finite.finite_probes(updated)

    def refuse_bad_weights(self, ranks: Ranks) -> None:
        """Stop if any rank has one. A saturating op such as ``tanh`` hides an inf from the loss. A collective."""
        for rank, origin in zip(ranks.members, ranks.gather(self._first_bad_weight()), strict=True):
            if origin is not None:
                incident = write_incident(
                    Verdict(Outcome(), Cause.STATE, origin, (rank,)),
                    Action.STOPPED,
                    self._precision.pins.tree,
                    step=self._host.step,
                    stage="train",
                    position=self._host.position,
                    done="The run was stopped, with the model as it was before this step.",
                    several_ranks=ranks.size > 1,
                )
                return self._journal.publish(incident)

    def after_update(self, optimizer: Optimizer) -> None:
        weights = [w for w in parameters_of([optimizer]) if w.grad is not None and id(w) not in self._bad_before]
        self._updated = list(weights)
        self._stamp = private_tensors.write_count(weights)
        half_state = bool(self._precision.half_weight_dtypes) and self._precision.masters is None
        self._state_checked = half_state or self._updates % _STATE_EVERY == 0 or self.gradient_size > _HUGE_GRADIENT
        if self._state_checked:
            weights += [tensor for _, _, tensor in self._state_of(optimizer)]
        self._pending += finite.finite_probes(weights)
        self._updates = self._updates + 1
        self._step = self._host.step
        self._position = self._host.position
        self._divergence.note_update(optimizer)
        if self._divergence.can_roll_back:  # a read of its own, so that the way back is taken between two steps
            self.confirm(self._ranks.sum_scalars(self.take_pending())[0], self._ranks, between_steps=True)

    def take_pending(self) -> list[Tensor]:
        """Scalars to be summed with the next read, and handed to :meth:`confirm`."""
        pending = self._pending
        self._pending = []
        return pending

    def check_weights_now(self, *, alone: bool = False) -> None:
        """A collective, if an update has come since the last check; unless ``alone``, where the ranks are equal."""
        if not self._pending and self._state_checked:
            return
        pending = self.take_pending()
        if not self._state_checked:
            state = (tensor for optimizer in self._host.optimizers for _, _, tensor in self._state_of(optimizer))
            pending = pending + finite.finite_probes(state)
            self._state_checked = True
        ranks = self._alone if alone else self._ranks
        self.confirm(ranks.sum_scalars(pending)[0], ranks)

    def confirm(self, total: float, ranks: Ranks, *, between_steps: bool = False) -> None:
        """Stop the run if an update has corrupted anything. ``total`` is the sum over ``ranks``, which all stop."""
        if math.isfinite(total):
            return
        facts = Facts(tuning=self._host.tuning, can_roll_back=between_steps, rollbacks=self._journal.record.rollbacks)
        for rank, origin in zip(ranks.members, ranks.gather(self._first_corrupt()), strict=True):
            if origin is not None:
                verdict = Verdict(Outcome(), Cause.OPTIMIZER, origin, (rank,))
                return self._publish(verdict, origin, decide(verdict, facts, self._policy))

    def _first_bad_weight(self) -> Origin | None:
        masters = self._journal.record.masters
        for path, name, weight in self._precision.pins.tree.named_state():
            if not weight.requires_grad or id(weight) in self._bad_before:
                continue
            kinds = finite.non_finite_kinds(weight) - {"-inf"}
            # A cast to fp16 makes inf of a large weight, and a pin gets it back from its master.
            if kinds and not (finite.is_dense(weight) and finite.is_finite(masters.value(weight))):
                return Origin(OriginKind.STATE, Site(path), value=finite.worst(kinds), name=name)
        return None

    def _first_corrupt(self) -> Origin | None:
        names = {id(tensor): (path, name) for path, name, tensor in self._precision.pins.tree.named_state()}
        for optimizer in self._host.optimizers:
            weights = [(w, "", w) for w in parameters_of([optimizer]) if id(w) not in self._bad_before]
            for weight, key, tensor in (*weights, *self._state_of(optimizer)):
                if not finite.is_finite(tensor):
                    path, name = names.get(id(weight), ("", "a weight"))
                    site = Site(path, f"{type(optimizer).__name__}.step")
                    name = f"the {key!r} of {name}" if key else name
                    return Origin(OriginKind.COMPUTED, site, dtype=finite.dtype_name(weight.dtype), name=name)
        return None

    def _state_of(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, str, Tensor]]:
        for weight, state in optimizer.state.items():
            if isinstance(state, dict) and id(weight) not in self._bad_before:
                yield from ((weight, key, value) for key, value in state.items() if isinstance(value, Tensor))

    def _publish(self, verdict: Verdict, origin: Origin, remedy: Remedy) -> None:
        record = self._journal.record
        advice = None
        if remedy.action not in (Action.STOPPED, Action.ROLLED_BACK):
            return
        if record.course.rise is not None:
            verdict = replace(verdict, remark=story(record.course, (), None))
        if origin.dtype == "fp16" and self._precision.masters is None:
            advice = (
                "The update ran in fp16, where an epsilon such as Adam's 1e-8 is zero. "
                "Add MasterWeights(), or leave master_weights on."
            )
        incident = write_incident(
            verdict,
            remedy.action,
            self._precision.pins.tree,
            step=self._step,
            stage="train",
            position=self._position,
            done=self._divergence.go_back() if remedy is Remedy.ROLL_BACK else self._stopped(),
            several_ranks=self._ranks.size > 1,
            advice=advice,
        )
        record.ruined_by = None if remedy is Remedy.ROLL_BACK else incident
        self._journal.publish(incident)

    def _stopped(self) -> str:
        way_back = self._divergence.way_back() or "Resume from a checkpoint that was saved before the trouble began."
        return f"The run was stopped, and no further checkpoint is written. {way_back}"
