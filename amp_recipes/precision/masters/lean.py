"""The lean update: bf16 weights are updated in fp32, a batch at a time, by the user's own optimizer.

Between updates a weight has only a remainder beside it, and the optimizer's state is in bf16, as it is unguarded.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.numerics import foreach
from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.numerics.sharding import sharded_like
from amp_recipes.precision.masters import pieces, remainders
from amp_recipes.precision.masters.masters import Masters
from amp_recipes.precision.masters.optimizer_state import with_held
from amp_recipes.precision.masters.pieces import Layout, Piece, Row
from amp_recipes.precision.pins import regions
from amp_recipes.snapshot.gradients import match_gradient_dtypes, parameters_of
from amp_recipes.torch_hooks import private_training
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.torch_hooks.private_fsdp import local_shard

State = dict[str, Any]


class _Needs(Enum):
    """What an optimizer must see at once."""

    ELEMENT = auto()
    TENSOR = auto()
    TENSOR_AND_OWN_STATE = auto()  # it chooses its state's dtypes, whatever the weight's


_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")
# By the package and the class that define `step`. Each calls its closure first, and keeps all its state by weight.
_OPTIMIZERS = {
    **{f"torch.{name}.step": _Needs.ELEMENT for name in _ELEMENTWISE},
    "torch.Adafactor.step": _Needs.TENSOR,
    "torch.Muon.step": _Needs.TENSOR,
    "transformers.Adafactor.step": _Needs.TENSOR_AND_OWN_STATE,
    "bitsandbytes.Optimizer8bit.step": _Needs.TENSOR_AND_OWN_STATE,
}


def knows(optimizer: Optimizer) -> bool:
    """Whether ``optimizer`` is known to call its closure first, and to treat each tensor alone."""
    return _name_of_step(optimizer) in _OPTIMIZERS


def moves_weights_outside_step(optimizer: Optimizer) -> bool:
    """A schedule-free optimizer does, in ``eval`` and ``train``. Its state must then have the weights' own dtype."""
    return callable(getattr(type(optimizer), "eval", None)) and not any(map(knows, with_held(optimizer)))


def suits(optimizer: Optimizer) -> bool:
    """Whether ``optimizer`` is known, and the half-precision weights that it trains are dense bf16."""
    if not knows(optimizer) or optimizer.defaults.get("differentiable"):
        return False
    for weight in parameters_of([optimizer]):
        if weight.dtype in HALF_DTYPES and weight.requires_grad:
            is_sparse = weight.grad is not None and weight.grad.is_sparse
            if weight.dtype is not torch.bfloat16 or is_sparse or not is_dense(local_shard(weight)):
                return False
    return True


@contextmanager
def stepping(optimizer: Optimizer, masters: Masters, count_update: Callable[[], int]) -> Iterator[None]:
    """Make each step of ``optimizer`` a lean one, whoever calls it.

    The update is made after the user's last pre-hook. The step itself then finds no weights, and they are back before
    the first post-hook. So hooks, schedulers and wrappers see one step, of the model's own weights.

    Args:
        count_update: Counts an update and returns its number, on which the rounding of the optimizer's state depends.
    """

    def update(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), regions.without_autocast():  # a step may call the optimizer inside its autocast
            _Update(optimizer, masters, count_update()).run()
        emptied.enter_context(assigned(optimizer, param_groups=[]))
        return args[:1], {"closure": lambda: loss}

    with (
        ExitStack() as emptied,
        optimizer.register_step_pre_hook(torch.compiler.disable(update)),
        private_training.register_first_step_post_hook(optimizer, torch.compiler.disable(lambda *_: emptied.close())),
    ):
        yield


class _Update:
    def __init__(self, optimizer: Optimizer, masters: Masters, number: int) -> None:
        self._optimizer = optimizer
        self._masters = masters
        self._needs = _OPTIMIZERS[_name_of_step(optimizer)]
        self._number = number
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)  # a tied weight may be listed twice
        for group_index, group in enumerate(optimizer.param_groups):
            for index, weight in enumerate(group["params"]):
                self._places[id(weight)].append((group_index, index))
        self._new_states: dict[int, State] = defaultdict(dict)  # each waits for its weight's last piece

    def run(self) -> None:
        due = [weight for weight in dict.fromkeys(parameters_of([self._optimizer])) if weight.grad is not None]
        aliases = _aliases_among(due)  # widened together, the last one to be written back would undo the others
        narrow = [weight for weight in due if weight.dtype is torch.bfloat16 and id(weight) not in aliases]
        if others := [weight for weight in due if weight.dtype is not torch.bfloat16 or id(weight) in aliases]:
            match_gradient_dtypes(others)
            self._step(others, others, self._optimizer.state)
        self._remainders = {id(weight): self._masters.remainder(weight) for weight in narrow}
        for device in dict.fromkeys(weight.device for weight in narrow):
            for batch in self._batches([weight for weight in narrow if weight.device == device]):
                self._update(batch)
        match_gradient_dtypes(narrow)  # accumulation sums them in fp32

    def _batches(self, weights: list[Tensor]) -> Iterator[list[Piece]]:
        if self._needs is not _Needs.ELEMENT:
            return pieces.whole_batches(weights, pieces.batch_size(sum(map(Tensor.numel, weights)), weights[0].device))
        size = pieces.batch_size(sum(local_shard(weight).numel() for weight in weights), weights[0].device)
        return pieces.cut_batches(weights, size, self._can_cut)

    def _can_cut(self, weight: Any) -> bool:
        moments = [value for value in self._state_of(weight).values() if self._is_moment(value, weight)]
        return pieces.lie_alike([weight, weight.grad, self._remainders[id(weight)], *moments])

    def _update(self, batch: list[Piece]) -> None:
        weights = [piece.of(piece.weight) for piece in batch]
        held = [piece.of(self._remainders[id(piece.weight)]) for piece in batch]
        layout = Layout(weights, keep_strides=self._needs is _Needs.ELEMENT)
        exact = layout.new_row()
        spare = layout.new_row()  # holds the gradients during the step
        integers = layout.row_in(spare.memory.view(torch.int32))

        foreach.copy_into(exact.views, weights)
        foreach.copy_into(integers.views, held)
        remainders.add_(exact.memory, integers.memory)
        foreach.copy_into(spare.views, [piece.of(piece.weight.grad) for piece in batch])  # type: ignore[arg-type]
        moments: dict[str, Row] = defaultdict(layout.new_row)
        states = self._widen_states(batch, moments)

        stand_ins = [self._shown(view, piece) for view, piece in zip(exact.views, batch, strict=True)]
        for stand_in, gradient, piece in zip(stand_ins, spare.views, batch, strict=True):
            stand_in.grad = self._shown(gradient, piece)
        self._step([piece.weight for piece in batch], stand_ins, dict(zip(stand_ins, states, strict=True)))

        foreach.copy_into(weights, exact.views)
        foreach.copy_into(spare.views, weights)
        remainders.subtract(exact.memory, spare.memory, out=integers.memory)
        foreach.copy_into(held, integers.views)
        self._narrow_states(batch, stand_ins, states, moments)

    def _widen_states(self, batch: list[Piece], moments: Mapping[str, Row]) -> list[State]:
        states = []
        targets = []
        sources = []
        for index, piece in enumerate(batch):
            state = dict(self._state_of(piece.weight))
            for key, value in state.items():
                if self._is_moment(value, piece.weight):
                    targets.append(moments[key].views[index])
                    sources.append(piece.of(value))
                    state[key] = self._shown(targets[-1], piece)
                elif isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
                    state[key] = value.float()  # small, such as Adafactor's factors
                elif isinstance(value, Tensor) and not piece.is_last:
                    state[key] = value.clone()  # the count of steps must go up once for the whole weight
            states.append(state)
        foreach.copy_into(targets, sources)
        return states

    def _narrow_states(
        self, batch: list[Piece], stand_ins: list[Tensor], states: list[State], moments: Mapping[str, Row]
    ) -> None:
        targets = []
        sources = []
        for index, (piece, stand_in, state) in enumerate(zip(batch, stand_ins, states, strict=True)):
            for key, value in state.items():
                if self._is_moment(value, stand_in):
                    sources.append(moments[key].views[index])
                    if value is not sources[-1]:  # the optimizer has just made it
                        sources[-1].copy_(local_shard(value))
                    state[key] = self._narrow_moment(piece.weight, key)
                    targets.append(piece.of(state[key]))
            if state and piece.is_last:
                self._optimizer.state[piece.weight].update(state)
        for row in moments.values():
            remainders.round_stochastically_(row.memory, self._number)
        foreach.copy_into(targets, sources)

    def _narrow_moment(self, weight: Tensor, key: str) -> Tensor:
        """The one that the optimizer holds, unless it has none yet, or one in fp32 from a pin or a checkpoint."""
        moment = self._state_of(weight).get(key)
        if moment is not None and moment.dtype is torch.bfloat16:
            return moment
        made = self._new_states[id(weight)]
        if key not in made:
            made[key] = torch.empty_like(weight)
        return made[key]

    def _step(self, weights: Sequence[Tensor], stand_ins: Sequence[Tensor], state: Mapping[Tensor, State]) -> None:
        """Have the optimizer update ``stand_ins`` alone, each with the settings of its weight."""
        optimizer = self._optimizer
        with ExitStack() as stack:
            by_place = _name_of_step(optimizer).startswith("bitsandbytes")
            if by_place:
                stack.enter_context(private_training.sharing_bitsandbytes_overrides(optimizer, weights, stand_ins))
            groups = [{**group, "params": []} for group in optimizer.param_groups]
            pairs = zip(weights, stand_ins, strict=True)
            listed = [(place, stand_in) for weight, stand_in in pairs for place in self._places[id(weight)]]
            for (group_index, index), stand_in in sorted(listed, key=lambda each: each[0]):
                members = groups[group_index]["params"]
                if by_place:  # it looks up a weight's own settings by its place, and passes over one with no gradient
                    members += [torch.empty(0)] * (index - len(members))
                members.append(stand_in)
            groups = [group for group in groups if by_place or group["params"]]
            with assigned(optimizer, param_groups=groups, state=state):
                private_training.step_without_hooks(optimizer)

    def _shown(self, view: Tensor, piece: Piece) -> Tensor:
        """An optimizer that needs a whole tensor must know of the other ranks' shards."""
        return view if self._needs is _Needs.ELEMENT else sharded_like(view, piece.weight)

    def _state_of(self, weight: Tensor) -> State:
        return self._optimizer.state.get(weight, {})

    def _is_moment(self, value: Any, weight: Tensor) -> bool:
        """Whether this state has a value for each element of ``weight``, and so is kept in bf16."""
        if self._needs is _Needs.TENSOR_AND_OWN_STATE or not isinstance(value, Tensor):
            return False
        return value.dim() > 0 and value.shape == weight.shape


def _aliases_among(weights: list[Tensor]) -> set[int]:
    """Return the ``id`` of each weight that begins where another does, as one that is tied to a transpose."""
    plain = [weight for weight in weights if type(weight) is nn.Parameter and is_dense(weight) and weight.numel()]
    starts = Counter(map(Tensor.data_ptr, plain))
    return {id(weight) for weight in plain if starts[weight.data_ptr()] > 1} if len(starts) < len(plain) else set()


def _name_of_step(optimizer: Optimizer) -> str:
    step = type(optimizer).step
    return f"{step.__module__.partition('.')[0]}.{step.__qualname__}"
