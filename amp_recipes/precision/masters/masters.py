"""fp32 master copies of weights that are held in fp16 or bf16."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.numerics import foreach
from amp_recipes.numerics.finite import HALF_DTYPES, fusable_groups, is_dense
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.precision.masters.handover import Block, Handover
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.torch_hooks import private_tensors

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

    A parameter is known by its identity. A buffer is known by its ``slot``, since ``Module.to`` replaces it.
    """

    _blocks: tuple[Block, ...] = ()  # on an accelerator
    _unshared: frozenset[int] = frozenset()  # masters that no longer lie in the memory that was offered

    def __init__(self) -> None:
        self._masters: dict[int | Slot, nn.Parameter] = {}
        self._weights: dict[int | Slot, Tensor] = {}  # holding a parameter keeps its id from being reused

    def offer(self, tensor: Tensor, exact: Tensor, slot: Slot | None = None) -> None:
        """Make ``exact`` the master of ``tensor``. That of a frozen weight or a buffer waits in the host's memory."""
        if is_dense(exact) and is_dense(tensor) and exact.dtype == torch.float32 and exact.shape == tensor.shape:
            self._master(tensor, slot).data = exact.detach() if tensor.requires_grad else exact.detach().cpu()
            self._unshared = frozenset()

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

    def value(self, tensor: Tensor, slot: Slot | None = None) -> Tensor:
        """The best fp32 value of ``tensor``."""
        held = tensor.detach()
        master = self._masters.get(_key(tensor, slot))
        if master is None or master.shape != held.shape:
            return held.float()
        exact = master.detach().to(held.device)
        return torch.where(exact.to(held.dtype) == held, exact, held)

    def take(self, tensor: Tensor, slot: Slot | None = None) -> Tensor:
        """The best fp32 value of ``tensor``, which from now on holds that value itself."""
        value = self.value(tensor, slot)
        self._masters.pop(_key(tensor, slot), None)
        self._weights.pop(_key(tensor, slot), None)
        return value

    def fill_state(self, model: nn.Module, state: dict[str, Any]) -> None:
        """Put the masters in place of the half-precision entries of a ``state_dict`` of ``model``.

        They go to the host, since the device may have no room for a second copy, and so the other entries do too.
        """
        entries = [(name, tensor, slot) for name, tensor, slot in _entries(model) if name in state]
        filled = {id(t) for _, t, slot in entries if t.dtype in HALF_DTYPES and _key(t, slot) in self._masters}
        values: dict[int, Tensor] = {}  # so that tied weights stay tied
        for name, tensor, slot in entries if filled else ():
            if id(tensor) in filled or (is_dense(tensor) and not tensor.is_cpu):
                if id(tensor) not in values:
                    values[id(tensor)] = (self.value(tensor, slot) if id(tensor) in filled else state[name]).cpu()
                state[name] = values[id(tensor)]

    def exact_values(self, model: nn.Module, widened: Iterable[Tensor]) -> dict[str, Tensor]:
        """Copies, on the host and by ``state_dict`` name, of the masters and of the tensors that pins have widened."""
        wanted = set(map(id, widened))
        values = {}
        for name, tensor, slot in _entries(model):
            if id(tensor) in wanted or (tensor.dtype in HALF_DTYPES and _key(tensor, slot) in self._masters):
                values[name] = self.value(tensor, slot).to("cpu", copy=id(tensor) in wanted)
        return values

    def tensors(self, model: nn.Module) -> list[Tensor]:
        """The up-to-date masters of the half-precision weights that train."""
        return [self._current(p).data for p in model.parameters() if p.dtype in HALF_DTYPES and p.requires_grad]

    def move_to_host(self) -> None:
        self._blocks = ()
        for master in self._masters.values():
            master.data = master.data.cpu()

    @contextmanager
    def in_optimizer(self, optimizer: Optimizer, weights: list[Tensor]) -> Iterator[dict[int, nn.Parameter]]:
        """Let the masters of ``weights`` stand in for them in the optimizer's groups and state."""
        masters = {id(weight): self._current(weight) for weight in weights}
        with _standing_in(optimizer, weights, masters):
            yield masters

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
            self._masters[key] = nn.Parameter(torch.empty(0, dtype=torch.float32, device="cpu"))
            if key is not slot:
                self._weights[key] = tensor
        return self._masters[key]

    def _current(self, tensor: Tensor) -> nn.Parameter:
        value = self.value(tensor)
        master = self._master(tensor)
        master.data = value
        return master


def match_optimizer_state(optimizer: Optimizer, *, with_masters: bool) -> None:
    """Widen the half-precision state of weights that are updated in fp32: a pin may have come after it was made."""
    for weight, state in optimizer.state.items():
        if isinstance(state, dict) and (with_masters or weight.dtype == torch.float32):
            state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF_DTYPES})


def _key(tensor: Tensor, slot: Slot | None) -> int | Slot:
    return id(tensor) if slot is None or isinstance(tensor, nn.Parameter) else slot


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
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(id(p), p) for p in group["params"]]
    for old, new in pairs:
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)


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
