"""Check the weights before the first step and after updates, without a read of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.diagnosis.outcome import Outcome
from amp_recipes.diagnosis.verdict import Verdict
from amp_recipes.distributed.ranks import Ranks
from amp_recipes.incident import Cause
from amp_recipes.numerics import finite
from amp_recipes.run.host import Moment, now
from amp_recipes.run.policy import Facts
from amp_recipes.run.setup import Setup
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks import private_tensors
from amp_recipes.tracing.origin import Origin, OriginKind, Site

# The optimizer's state is larger than the weights, and overflows only when a gradient's square does.
_HUGE_GRADIENT = 1e15
_STATE_EVERY = 100
_WEIGHTS_EVERY = 16  # updates, unless the model is small or the run has just begun
_FEW_WEIGHTS = 32
_FEW_ELEMENTS = 2**20


class WeightCheck:
    """The check's result rides on the next step's first read, and is forced before a checkpoint or an evaluation.

    A bad weight nearly always shows in the next loss, so most updates of a large model are checked only on a failure.

    Args:
        settle: Acts on a verdict, which as a rule stops the run.

    Attributes:
        gradient_norm: That of the latest backward pass.
    """

    def __init__(self, setup: Setup, *, settle: Callable[[Verdict, Facts, Moment], None]) -> None:
        self._setup = setup
        self._settle = settle
        self._tree = setup.state.tree
        self.gradient_norm = 0.0
        self._pending: list[Tensor] = []
        self._by_shard: Tensor | None = None
        self._updates = 0
        self._last_update = now(setup.host)
        self._state_checked = True
        self._awaits_joint_check = False  # equal on all ranks, whatever one of them has checked alone
        self._unchecked: dict[int, list[Tensor]] = {}  # by optimizer, the weights of updates since the last check
        self._masks: set[int] = set()  # the ids of the weights that held -inf from the start
        self._updated: list[Tensor] = []
        self._writes_at_update = 0

    def before_training(self) -> None:
        """Stop if a weight that trains is NaN or inf. Masks of -inf may be there, and are not the optimizer's doing."""
        ranks = self._setup.parallel.ranks
        weights = list(self._tree.root.parameters())
        (total,) = ranks.sum_scalars(finite.finite_probes(weights))
        self._masks = set()
        if not math.isfinite(total):
            self.report_bad_weight(ranks)
            self._masks = {id(weight) for weight in weights if not finite.is_finite(weight)}

    def after_update(self, optimizer: Optimizer, *, is_urgent: bool) -> None:
        setup = self._setup
        weights = setup.parallel.weights_of(optimizer)
        has_masters = setup.precision.masters is not None or setup.parallel.holds_gradients
        half_state = bool(setup.precision.half_weight_dtypes) and not has_masters
        self._state_checked = half_state or self._updates % _STATE_EVERY == 0 or self.gradient_norm > _HUGE_GRADIENT
        is_due = self._updates < _WEIGHTS_EVERY or self._updates % _WEIGHTS_EVERY == 0
        self._updates += 1
        self._awaits_joint_check = True
        self._last_update = now(setup.host)
        is_checked = is_urgent or is_due or self._state_checked or setup.parallel.is_sharded or _is_small(weights)
        if is_checked:
            is_held = setup.parallel.holds_gradients
            weights = [w for w in weights if (is_held or w.grad is not None) and id(w) not in self._masks]
        self._updated = weights
        self._writes_at_update = private_tensors.write_count(weights)
        if not is_checked:
            self._unchecked[id(optimizer)] = weights
            return
        state = [tensor for _, _, tensor in self._state_of(optimizer)] if self._state_checked else []
        self._pending += finite.finite_probes(self._take_unchecked(weights) + state)
        if setup.parallel.is_sharded and setup.host.saves_on_one_rank:
            self._share_with_other_shards()

    def after_failure(self, ranks: Ranks) -> None:
        """Stop if an update without a check has corrupted a weight. A collective."""
        is_written = bool(self._unchecked) and private_tensors.write_count(self._updated) != self._writes_at_update
        probes = [] if is_written else finite.finite_probes(self._take_unchecked())  # then the diagnosis finds it
        if not math.isfinite(ranks.sum_scalars(probes)[0]):
            self.report_corrupt_update(ranks)

    def take_pending(self) -> list[Tensor]:
        """Return scalars whose sum is finite if the updates since the last call have corrupted nothing."""
        pending = self._pending
        self._pending = []
        return pending

    def written(self) -> list[Tensor]:
        """Return scalars that check the weights of the last update again, if other code has written to them since."""
        if self._unchecked:
            return []
        updated = self._updated
        self._updated = []
        if not updated or private_tensors.write_count(updated) == self._writes_at_update:
            return []
        return finite.finite_probes(updated)

    def forget(self) -> None:
        """Other weights have been loaded."""
        self._pending = []
        self._unchecked = {}
        self._by_shard = None

    def check_now(self, ranks: Ranks) -> None:
        """Check the last update and the optimizers' state. A collective, if an update has come since the last one."""
        if not self._awaits_joint_check:
            return
        self._awaits_joint_check = ranks is not self._setup.parallel.ranks
        if not self._state_checked:
            state = (tensor for optimizer in self._setup.host.optimizers for _, _, tensor in self._state_of(optimizer))
            self._pending += finite.finite_probes(state)
        self._pending += finite.finite_probes(self._take_unchecked())
        self._state_checked = True
        self.read_pending(ranks)

    def read_pending(self, ranks: Ranks, *, can_roll_back: bool = False) -> None:
        (total,) = ranks.sum_scalars(self.take_pending())
        if not math.isfinite(total):
            self.report_corrupt_update(ranks, can_roll_back=can_roll_back)

    def check_other_shards(self) -> None:
        """Stop if the last update has corrupted any rank's shard. It is no collective."""
        totals = [] if self._by_shard is None else self._by_shard.tolist()
        for rank, total in enumerate(totals):
            if not math.isfinite(total):
                origin = Origin(OriginKind.COMPUTED, Site(), name="that rank's shard of the weights or their state")
                return self._report(Cause.OPTIMIZER, origin, rank, self._last_update)

    def report_corrupt_update(self, ranks: Ranks, *, can_roll_back: bool = False) -> None:
        """Name what the last update has corrupted on any of ``ranks``, which all act on it. A collective."""
        own = self._first_corrupt()
        # Under ZeRO each rank updates a part of the weights, and then all have what any of them has corrupted.
        stepped = parameters_of(self._setup.host.optimizers)
        is_source = own is not None and not all(map(finite.is_finite, stepped))
        by_rank = zip(ranks.members, ranks.gather((own, is_source)), strict=True)
        found = [(origin, rank, is_source) for rank, (origin, is_source) in by_rank if origin is not None]
        if found:
            origin, rank, _ = max(found, key=itemgetter(2))
            self._report(Cause.OPTIMIZER, origin, rank, self._last_update, can_roll_back=can_roll_back)

    def report_bad_weight(self, ranks: Ranks) -> None:
        """Stop if any rank has one. A saturating op such as ``tanh`` hides an inf from the loss. A collective."""
        for rank, origin in zip(ranks.members, ranks.gather(self._first_bad_weight()), strict=True):
            if origin is not None:
                return self._report(Cause.STATE, origin, rank, now(self._setup.host))

    def _take_unchecked(self, further: Sequence[Tensor] = ()) -> list[Tensor]:
        weights = {id(weight): weight for each in (*self._unchecked.values(), further) for weight in each}
        self._unchecked = {}
        return [weight for key, weight in weights.items() if key not in self._masks]

    def _report(self, cause: Cause, origin: Origin, rank: int, moment: Moment, *, can_roll_back: bool = False) -> None:
        setup = self._setup
        facts = Facts(tuning=setup.host.tuning, can_roll_back=can_roll_back, rollbacks=setup.record.rollbacks)
        self._by_shard = None
        self._settle(Verdict(Outcome(), cause, origin, (rank,)), facts, moment)

    def _share_with_other_shards(self) -> None:
        """The result stays on the device until a save."""
        device = self._setup.state.device
        self._by_shard = torch.zeros(dist.get_world_size(), dtype=torch.float32, device=device)
        if self._pending:
            probes = torch.stack([probe.to(device) for probe in self._pending])
            self._by_shard[dist.get_rank()] = (probes * 0).sum()  # a sum of large finite values could overflow
        dist.all_reduce(self._by_shard)

    def _first_bad_weight(self) -> Origin | None:
        masters = self._setup.record.masters
        for path, name, weight in self._tree.named_state():
            if not weight.requires_grad or id(weight) in self._masks:
                continue
            kinds = finite.non_finite_kinds(weight) - {"-inf"}
            # A cast to fp16 makes inf of a large weight, and a pin gets it back from its master.
            if kinds and not (finite.is_dense(weight) and finite.is_finite(masters.value(weight))):
                return Origin(OriginKind.STATE, Site(path), value=finite.worst(kinds), name=name)
        return None

    def _first_corrupt(self) -> Origin | None:
        names = {id(tensor): (path, name) for path, name, tensor in self._tree.named_state()}
        for optimizer in self._setup.host.optimizers:
            weights = [(w, "", w) for w in self._setup.parallel.weights_of(optimizer) if id(w) not in self._masks]
            for weight, key, tensor in (*weights, *self._state_of(optimizer)):
                if not finite.is_finite(tensor):
                    path, name = names.get(id(weight), ("", "a weight"))
                    site = Site(path, f"{type(optimizer).__name__}.step")
                    name = f"the {key!r} of {name}" if key else name
                    return Origin(OriginKind.COMPUTED, site, dtype=finite.dtype_name(weight.dtype), name=name)
        return None

    def _state_of(self, optimizer: Optimizer) -> Iterator[tuple[Tensor, str, Tensor]]:
        for weight, state in optimizer.state.items():
            if isinstance(state, dict) and id(weight) not in self._masks:
                for key, value in state.items():
                    # bitsandbytes' paged state looks like CPU memory, and reading it would pull it off the device.
                    if isinstance(value, Tensor) and not getattr(value, "is_paged", False):
                        yield weight, key, value


def _is_small(weights: list[Tensor]) -> bool:
    return len(weights) <= _FEW_WEIGHTS and sum(map(Tensor.numel, weights)) <= _FEW_ELEMENTS
