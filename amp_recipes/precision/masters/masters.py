"""The fp32 values of weights that are held in fp16 or bf16."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.numerics import foreach
from amp_recipes.numerics.finite import HALF_DTYPES, fusable_groups, is_dense
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.sharding import is_distributed
from amp_recipes.precision.masters.handover import Block, Handover
from amp_recipes.precision.masters.optimizer_state import with_held
from amp_recipes.precision.masters.remainders import remainder_of, with_remainder
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks import private_tensors
from amp_recipes.torch_hooks.private_fsdp import local_shard

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters or buffers


def slots_in(model: nn.Module) -> Iterator[tuple[Slot, Tensor]]:
    """Every parameter and buffer, also those that ``state_dict`` leaves out."""
    for module in model.modules():
        for name, tensor in (private_tensors.own_parameters(module) | private_tensors.own_buffers(module)).items():
            if tensor is not None:
                yield (module, name), tensor


class Masters:
    """The exact values behind half-precision tensors.

    The model has the last word: where a weight is no longer its master rounded, someone has written to it (a clamp, a
    moving average, ``load_state_dict``), and the master follows.

    A bf16 tensor may have a remainder in place of a master. That of a sharded weight is this rank's.

    A parameter is known by its identity. A buffer is known by its ``slot``, since ``Module.to`` replaces it.

    Attributes:
        lean: Whether this run's weights that train get remainders.
        nudged: The remainders or masters of the tensors that a rule of the user's updates. An entry is replaced and
            never written to, so a copy of this dict is enough to undo a step.
    """

    _blocks: tuple[Block, ...] = ()  # on an accelerator
    _unshared: frozenset[int] = frozenset()  # masters that no longer lie in the memory that was offered

    def __init__(self) -> None:
        self._masters: dict[int | Slot, nn.Parameter] = {}
        self._remainders: dict[int | Slot, Tensor] = {}
        self._weights: dict[int | Slot, Tensor] = {}  # holding a parameter keeps its id from being reused
        self.nudged: dict[int | Slot, Tensor] = {}
        self.lean = False

    def offer(self, tensor: Tensor, exact: Tensor, slot: Slot | None = None) -> None:
        """Make ``exact`` the master of ``tensor``. That of a frozen weight or a buffer waits in the host's memory."""
        shard = local_shard(tensor)
        if not (is_dense(exact) and is_dense(shard) and exact.dtype == torch.float32 and exact.shape == shard.shape):
            return
        with private_tensors.without_subclass_overrides():
            exact = exact.detach()
        had_remainder = _key(tensor, slot) in self._remainders
        self._forget(tensor, slot)
        if self.lean and tensor.requires_grad and (had_remainder or not exact.is_cpu):
            self._remainders[self._hold(tensor, slot)] = remainder_of(exact)
        else:
            self._master(tensor, slot).data = exact if tensor.requires_grad else exact.cpu()
            self._unshared = frozenset()

    def nudge(self, tensor: Tensor, exact: Tensor, slot: Slot) -> None:
        """Keep ``exact``, which ``tensor`` holds rounded, beside it on its device."""
        self.nudged[self._hold(tensor, slot)] = remainder_of(exact) if tensor.dtype is torch.bfloat16 else exact

    def remainder(self, weight: Tensor) -> Tensor:
        """That of a bf16 weight, laid out like it, to be updated in place. It takes the place of the master."""
        shard = local_shard(weight)
        remainder = self._remainders.get(id(weight))
        if remainder is None or _form(remainder) != _form(shard):
            remainder = torch.zeros_like(shard, dtype=torch.int16)
            if (beside := self._beside(weight, None)) is not None:
                is_remainder = beside.dtype is torch.int16
                remainder.copy_(beside if is_remainder else remainder_of(self.value(weight, device="cpu")))
            self._forget(weight, None)
            self._remainders[self._hold(weight, None)] = remainder
        return remainder

    @contextmanager
    def narrowing(self, model: nn.Module) -> Iterator[None]:
        """The fp32 values of whatever is cast to half precision meanwhile become its masters."""
        before = {slot: tensor.detach() for slot, tensor in slots_in(model) if is_dense(tensor)}
        yield
        for slot, tensor in slots_in(model):
            if tensor.dtype in HALF_DTYPES and slot in before:
                self.offer(tensor, before[slot], slot)

    def offer_state(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """Offer copies of the fp32 entries of a ``state_dict`` to those tensors of ``model`` that are half."""
        for name, tensor, slot in _entries(model):
            exact = state.get(name)
            if tensor.dtype in HALF_DTYPES and isinstance(exact, Tensor) and exact.dtype == torch.float32:
                self.offer(tensor, exact.clone(), slot)

    def value(self, tensor: Tensor, slot: Slot | None = None, *, device: str | None = None) -> Tensor:
        """The best fp32 value of ``tensor``, or of this rank's shard, on ``device`` or else on its own."""
        with private_tensors.without_subclass_overrides():  # a nudged tensor's would ask for this value again
            held = local_shard(tensor).detach().to(device=device)
        if (beside := self._beside(tensor, slot)) is None:
            return held.float()
        beside = beside.detach().to(held.device)
        if beside.dtype is torch.int16:
            return with_remainder(held, beside)
        return torch.where(beside.to(held.dtype) == held, beside, held)

    def take(self, tensor: Tensor, slot: Slot | None = None) -> Tensor:
        """The best fp32 value of ``tensor``, which from now on holds that value itself."""
        value = self.value(tensor, slot)
        self._forget(tensor, slot)
        return value

    def fill_state(self, model: nn.Module, state: dict[str, Any]) -> None:
        """Put the masters in place of the half-precision entries of a ``state_dict`` of ``model``.

        They go to the host, since the device may have no room for a second copy, and so the other entries do too.
        """
        entries = [(name, tensor, slot) for name, tensor, slot in _entries(model) if name in state]
        filled = {id(t) for _, t, slot in entries if is_dense(t) and self._beside(t, slot) is not None}
        values: dict[int, Tensor] = {}  # so that tied weights stay tied
        for name, tensor, slot in entries if filled else ():
            if id(tensor) in filled or (is_dense(tensor) and not tensor.is_cpu):
                if id(tensor) not in values:
                    is_filled = id(tensor) in filled
                    values[id(tensor)] = self.value(tensor, slot, device="cpu") if is_filled else state[name].cpu()
                state[name] = values[id(tensor)]

    def state_dict(self, model: nn.Module, widened: Iterable[Tensor]) -> dict[str, dict[str, Tensor]]:
        """Copies, on the host and by ``state_dict`` name. The tensors that pins have ``widened`` count as masters."""
        wanted = set(map(id, widened))
        state: dict[str, dict[str, Tensor]] = {"masters": {}, "remainders": {}}
        copies: dict[int, Tensor] = {}  # so that a tied weight is stored once
        for name, tensor, slot in _entries(model):
            beside = self._beside(tensor, slot)
            if beside is None and id(tensor) not in wanted:
                continue
            is_remainder = beside is not None and beside.dtype is torch.int16
            if id(tensor) not in copies:
                source = beside if beside is not None and is_remainder else self.value(tensor, slot)
                copies[id(tensor)] = source.to("cpu", copy=is_remainder or id(tensor) in wanted)
            state["remainders" if is_remainder else "masters"][name + _part_of(tensor)] = copies[id(tensor)]
        return state

    def load_state_dict(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """It may come before the model has loaded its own state."""
        self._remainders.clear()
        self.nudged.clear()
        self.offer_state(model, state.get("masters", {}))
        for name, tensor, slot in _entries(model):
            remainder = state.get("remainders", {}).get(name + _part_of(tensor))
            if remainder is not None and remainder.dtype is torch.int16:
                self._forget(tensor, slot)
                self._remainders[self._hold(tensor, slot)] = remainder.to("cpu", copy=True)

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """What lies beside the half-precision weights that train, up to date, in dtypes that a collective takes."""
        weights = [p for p in model.parameters() if p.dtype in HALF_DTYPES and p.requires_grad]
        return [self.remainder(p).view(torch.bfloat16) if self.lean else self._current(p).data for p in weights]

    def move_to_host(self) -> None:
        self._blocks = ()
        for master in self._masters.values():
            master.data = master.data.cpu()
        for held in (self._remainders, self.nudged):
            held.update({key: tensor.cpu() for key, tensor in held.items()})

    @contextmanager
    def updating(self, optimizer: Optimizer, tree: ModuleTree, *, keep_dtype: bool) -> Iterator[None]:
        """Let the masters stand in for the weights, in the model too, so that hooks and clipping work in fp32.

        The half-precision weights are freed meanwhile: they and the fp32 gradients never exist together.

        Args:
            keep_dtype: DDP loses track of a parameter whose dtype changes, so under it the weights are empty
                meanwhile. Otherwise they show their masters, for code that holds references to them.
        """
        weights = [p for p in parameters_of([optimizer]) if p.dtype in HALF_DTYPES and p.grad is not None]
        masters = {id(weight): self._master(weight) for weight in weights}
        slots = [
            (holder, name, weight)
            for holder in map(private_tensors.own_parameters, tree.modules.values())
            for name, weight in holder.items()
            if id(weight) in masters
        ]
        handover = Handover(masters, keep_dtype=keep_dtype)
        with _standing_in(optimizer, weights, masters):
            try:
                for holder, name, weight in slots:
                    holder[name] = masters[id(weight)]
                self._hand_over(weights, handover)
                yield
            finally:
                for holder, name, weight in slots:
                    holder[name] = weight
                handover.hand_back()

    def _hand_over(self, weights: list[Tensor], handover: Handover) -> None:
        together = {id(weight): weight for weight in weights if foreach.can_fuse(weight)}
        alone = [weight for weight in weights if id(weight) not in together]
        for block in self._blocks_of(together) if together else ():
            block.follow(self._masters, handover.free)
        for batch in foreach.batches(alone, takes=3, frees=0):
            masters = [self._masters[id(weight)] for weight in batch]
            if not (self._unshared.issuperset(map(id, batch)) and _are_rounded_on_host(masters, batch)):
                for weight in batch:
                    self._current(weight)
        self._unshared = self._unshared.union(map(id, alone))
        handover.free(alone)
        handover.widen_gradients()

    def _blocks_of(self, weights: dict[int, Tensor]) -> Iterator[Block]:
        """New blocks are made one at a time, each in the memory that the one before has freed."""
        known = [block for block in self._blocks if not block.keys.isdisjoint(weights)]
        complete = not set(weights).difference(*(block.keys for block in known))
        if complete and all(block.is_intact(self._masters) for block in known):
            yield from known
            return
        self._blocks = tuple(block for block in self._blocks if block not in known)
        # A weight without a gradient moves too. Its master would keep the whole of its old block alive.
        resting = {id(w): w for block in known for w in block.weights if id(w) in self._masters and foreach.can_fuse(w)}
        for kind in fusable_groups(sorted((resting | weights).values(), key=Tensor.numel)):
            for batch in foreach.batches(kind, takes=Block.TAKES, frees=Block.FREES):
                self._blocks += (Block(batch, self._masters, self.value),)
                yield self._blocks[-1]

    def _master(self, tensor: Tensor, slot: Slot | None = None) -> nn.Parameter:
        if (key := _key(tensor, slot)) not in self._masters:
            has_remainder = key in self._remainders
            exact = self.take(tensor, slot) if has_remainder else torch.empty(0, dtype=torch.float32, device="cpu")
            self._masters[self._hold(tensor, slot)] = nn.Parameter(exact)
        return self._masters[key]

    def _beside(self, tensor: Tensor, slot: Slot | None) -> Tensor | None:
        """Its remainder or its master. None too if it has been given another dtype or shape since."""
        key = _key(tensor, slot)
        found = self.nudged.get(key, self._remainders.get(key, self._masters.get(key)))
        if found is None or found.shape != local_shard(tensor).shape:
            return None
        return found if tensor.dtype in ((torch.bfloat16,) if found.dtype is torch.int16 else HALF_DTYPES) else None

    def _hold(self, tensor: Tensor, slot: Slot | None) -> int | Slot:
        if (key := _key(tensor, slot)) is not slot:
            self._weights[key] = tensor
        return key

    def _forget(self, tensor: Tensor, slot: Slot | None) -> None:
        for held in (self.nudged, self._remainders, self._masters, self._weights):
            held.pop(_key(tensor, slot), None)

    def _current(self, tensor: Tensor) -> nn.Parameter:
        value = self.value(tensor)
        master = self._master(tensor)
        master.data = value
        return master


def _key(tensor: Tensor, slot: Slot | None) -> int | Slot:
    return id(tensor) if slot is None or isinstance(tensor, nn.Parameter) else slot


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.device


def _part_of(tensor: Any) -> str:
    """What sets the name of this rank's shard apart."""
    if not is_distributed(tensor):
        return ""
    return f"[shard {tensor.device_mesh.get_coordinate()[-1]} of {tensor.device_mesh.size(-1)}]"


def _entries(model: nn.Module) -> list[tuple[str, Tensor, Slot | None]]:
    """The tensors of the model's ``state_dict``, with their keys and slots."""
    slots = {id(tensor): slot for slot, tensor in slots_in(model)}
    state = model.state_dict(keep_vars=True)
    return [(name, tensor, slots.get(id(tensor))) for name, tensor in state.items() if isinstance(tensor, Tensor)]


@contextmanager
def _standing_in(optimizer: Optimizer, weights: list[Tensor], masters: Mapping[int, Tensor]) -> Iterator[None]:
    pairs = [(weight, masters[id(weight)]) for weight in weights]
    for weight, master in pairs:
        vars(master).update(vars(weight))  # such as a factor for the learning rate
    _substitute(optimizer, pairs)
    try:
        yield
    finally:
        _substitute(optimizer, [(master, weight) for weight, master in pairs])


def _substitute(optimizer: Optimizer, pairs: list[tuple[Any, Any]]) -> None:
    replacements = {id(old): new for old, new in pairs}
    for each in with_held(optimizer):
        for group in each.param_groups:
            group["params"][:] = [replacements.get(id(p), p) for p in group["params"]]
        for old, new in pairs:
            if old in each.state:
                each.state[new] = each.state.pop(old)


def _are_rounded_on_host(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Whether each weight is surely its master rounded. A CPU can ask that first, and save most of the work."""
    dtype = weights[0].dtype
    for master, weight in zip(masters, weights, strict=True):
        comparable = weight.is_cpu and master.is_cpu and weight.dtype is dtype and is_dense(weight)
        if not comparable or master.shape != weight.shape or master.stride() != weight.stride():
            return False
    exact, held = (private_tensors.flatten_all(side) if len(side) > 1 else side[0].data for side in (masters, weights))
    same = exact.to(dtype=dtype).view(torch.int16).numpy() == held.view(torch.int16).numpy()
    return bool(same.all())  # torch.equal is not vectorised
