"""A copy of all that training changes, which is restored in place."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from amp_recipes.divergence.storage import Layout, Storage
from amp_recipes.numerics import finite, kinds
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.precision.masters.masters import Masters
from amp_recipes.snapshot.gradients import parameters_of
from amp_recipes.snapshot.model_state import ModelState
from amp_recipes.snapshot.saved_objects import restore_values
from amp_recipes.torch_hooks.private_fsdp import local_shard

_SCHEDULED = ("params", "param_names", "lr", "initial_lr")


class Run(NamedTuple):
    """What a restore point is taken of. ``averages`` are the host's own copies of the model."""

    state: ModelState
    optimizers: Sequence[Optimizer]
    averages: Sequence[nn.Module]
    masters: Masters | None

    def weights(self) -> dict[str, Tensor]:
        """Return the weights that train, by names that hold across a resume."""
        named = {id(weight): name for name, weight in self.state.tree.root.named_parameters()}
        known = parameters_of(self.optimizers) if self.optimizers else self.state.tree.root.parameters()
        weights = (weight for weight in known if weight.requires_grad)
        return {named.get(id(weight), f"outside.{index}"): weight for index, weight in enumerate(weights)}

    def followers(self) -> dict[str, Tensor]:
        """Return the buffers, and whatever may be an EMA of the weights. A frozen base under adapters is left out."""
        weights = self.weights().values()
        root = self.state.tree.root
        shapes = {weight.shape for weight in weights}
        trains = set(map(id, weights))
        held = [pair for slot in self.state.attributes() for pair in named_tensors(slot.holder[slot.key], slot.name)]
        found = {name: t for name, t in (*root.named_parameters(), *held) if t.shape in shapes and id(t) not in trains}
        found = {name: t for name, t in (found | dict(root.named_buffers())).items() if t.is_floating_point()}
        for index, average in enumerate(self.averages):
            found |= average.state_dict(prefix=f"average.{index}.", keep_vars=True)
        copied = {name: kinds.kind_of(t).copied(t) for name, t in found.items() if isinstance(t, Tensor) and t.is_leaf}
        return {name: tensor for name, tensor in copied.items() if tensor is not None}

    def optimizer_states(self) -> Iterator[tuple[str, Tensor, Optimizer]]:
        names = {id(weight): name for name, weight in self.weights().items()}
        for index, optimizer in enumerate(self.optimizers):
            for weight in parameters_of([optimizer]):
                if id(weight) in names:
                    yield f"optimizer.{index}.{names[id(weight)]}", weight, optimizer


class RestorePoint:
    """Its tensors are kept by name, so it outlasts a pin or a resume. No copy is ever made on the device.

    Args:
        make_room: Called whenever the tensors' names, shapes or dtypes have changed.

    Attributes:
        rest: What is no large tensor: each weight's optimizer state, the optimizers' own settings, and ``extras``.
    """

    def __init__(self, make_room: Callable[[Layout], Storage]) -> None:
        self._make_room = make_room
        self._storage: Storage | None = None
        self.rest: dict[str, Any] = {}

    def take(self, run: Run, **extras: Any) -> None:
        weights = run.weights()
        tensors = {f"weight.{name}": local_shard(weight) for name, weight in weights.items()}
        tensors |= {f"follower.{name}": tensor for name, tensor in run.followers().items()}
        states: dict[str, dict[str, Any]] = {}
        for prefix, weight, optimizer in run.optimizer_states():
            states[prefix] = {}
            for key, value in optimizer.state.get(weight, {}).items():
                if isinstance(value, Tensor) and (copied := kinds.kind_of(value).copied(value)) is not None:
                    tensors[f"{prefix}.{key}"] = copied
                    states[prefix][key] = {"on_host": value.is_cpu}
                else:
                    states[prefix][key] = {"value": copy.deepcopy(value)}
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        for name, weight in weights.items():
            wide = torch.promote_types(weight.dtype, torch.float32)  # a master, or a weight that is pinned later
            layout[f"weight.{name}"] = layout[f"live.{name}"] = local_shard(weight).shape, wide
        held = self._room_for(layout)
        for name, tensor in tensors.items():
            is_half_weight = name.startswith("weight.") and tensor.dtype in finite.HALF_DTYPES
            held[name].copy_(run.masters.value(tensor) if run.masters and is_half_weight else tensor.detach())
        self.rest = {"states": states, "settings": list(map(_own_settings, run.optimizers)), **extras}

    def restore(self, run: Run) -> None:
        for name, weight in run.weights().items():
            restored = self._put(f"weight.{name}", weight)
            if restored is not None and run.masters is not None and weight.dtype in finite.HALF_DTYPES:
                run.masters.offer(weight, restored.to(weight.device, copy=True))
        for name, tensor in run.followers().items():
            self._put(f"follower.{name}", tensor)
        for prefix, weight, optimizer in run.optimizer_states():
            now = optimizer.state.pop(weight, {})
            for key, saved in self.rest["states"].get(prefix, {}).items():
                value = now.get(key)
                if "value" in saved:
                    value = copy.deepcopy(saved["value"])
                elif not isinstance(value, Tensor) or self._put(f"{prefix}.{key}", value) is None:
                    value = self._held[f"{prefix}.{key}"].to("cpu" if saved["on_host"] else weight.device, copy=True)
                optimizer.state[weight][key] = value
        for optimizer, settings in zip(run.optimizers, self.rest["settings"], strict=False):
            for group, saved in zip(optimizer.param_groups, settings, strict=False):
                group.update(copy.deepcopy(saved))

    @contextmanager
    def standing_in(self, run: Run) -> Iterator[None]:
        """Put the old values into the weights that train. A teacher or a target network stays as it is today."""
        swapped = []
        try:
            for name, weight in run.weights().items():
                if (live := self._held.get(f"live.{name}")) is not None and live.shape == local_shard(weight).shape:
                    live.copy_(local_shard(weight).detach())
                    swapped.append((name, weight))
                    self._put(f"weight.{name}", weight)
            yield
        finally:
            for name, weight in swapped:
                self._put(f"live.{name}", weight)

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: tensor.clone() for name, tensor in self._held.items() if not name.startswith("live.")}
        return {"tensors": tensors, "rest": self.rest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in state["tensors"].items()}
        layout |= {
            name.replace("weight.", "live.", 1): form for name, form in layout.items() if name.startswith("weight.")
        }
        held = self._room_for(layout)
        self.rest = dict(state["rest"])
        for name, tensor in state["tensors"].items():
            held[name].copy_(tensor)

    def close(self) -> None:
        """Give its room back."""
        self._storage = None
        self.rest = {}

    @property
    def _held(self) -> Mapping[str, Tensor]:
        return {} if self._storage is None else self._storage.tensors

    def _room_for(self, layout: Layout) -> Mapping[str, Tensor]:
        self.rest = {}  # until the new values are all there
        if self._storage is None or self._storage.layout != layout:
            self.close()
            self._storage = self._make_room(layout)
        return self._held

    def _put(self, name: str, tensor: Tensor) -> Tensor | None:
        """Copy the saved value into ``tensor`` and return it, or return None if there is none that fits."""
        tensor = local_shard(tensor)
        if (saved := self._held.get(name)) is None or saved.shape != tensor.shape:
            return None
        restore_values(tensor, saved.to(tensor.dtype))
        return saved


def _own_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the state that an optimizer outside torch keeps in its groups, such as an estimate of the step size."""
    if type(optimizer).__module__.startswith("torch."):
        return []
    return [copy.deepcopy({k: v for k, v in group.items() if k not in _SCHEDULED}) for group in optimizer.param_groups]
