"""Which modules of a model run in fp32."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from amp_recipes.numerics import sharding
from amp_recipes.numerics.finite import HALF_DTYPES, is_dense
from amp_recipes.numerics.module_tree import ModuleChoice, ModuleTree, Scope, ancestors, is_within, without_fabric
from amp_recipes.precision.masters.masters import Masters, Slot, slots_in
from amp_recipes.precision.pins import regions
from amp_recipes.precision.pins.tf32 import without_tf32
from amp_recipes.precision.pins.wrapped_classes import PinMode, replaced_methods, role_of, set_role
from amp_recipes.torch_hooks import private_autograd, private_fsdp, private_tensors

_UPCASTING_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NORMS = (*_UPCASTING_NORMS, *_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)

Model = TypeVar("Model", bound=nn.Module)

_left_by_guards = WeakIdKeyDictionary()  # by module and name, the fp32 values that the end of a run has rounded


def keep_in_fp32(model: Model, modules: ModuleChoice) -> Model:
    """Make some modules of ``model`` compute in fp32, under autocast or among half-precision weights.

    The model is changed in place and returned. Its ``state_dict`` keys stay the same, and it can still be copied,
    pickled and compiled. Half-precision weights of those modules become fp32, as do norm layers'. It may come before
    or after ``model.half()``; before, those weights are never rounded. ``docs/serving.md`` is its guide.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        >>> _ = keep_in_fp32(model, ["1"])
        >>> with torch.autocast("cpu", dtype=torch.float16):
        ...     model(torch.ones(4)).dtype
        torch.float32

    Args:
        model: Any module.
        modules: Paths and globs over ``model.named_modules()``, or a mapping such as a guard's ``fp32_modules``, from
            path to scope. Scope ``"own"`` covers the module's own code and leaves its children in half precision;
            ``"all"``, which a list implies, covers the children too.

    Raises:
        ValueError: A path matches no module, or a quantized one. The model is then unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"keep_in_fp32 takes a torch.nn.Module as its first argument; got a {type(model).__name__}.")
    tree = ModuleTree(without_fabric(model))
    pins = _with_whole_adapted_layers(tree, tree.resolve(modules))
    for path, scope in pins.items():
        if found := first_quantized(tree.modules[path].named_parameters(path, recurse=scope == "all")):
            raise ValueError(
                f"keep_in_fp32 cannot pin bitsandbytes' 8-bit and 4-bit layers: {found}, which cannot move to fp32. "
                "Pin other modules, or load this one in half precision."
            )
        if isinstance(tree.modules[path], torch.jit.ScriptModule):
            warnings.warn(
                f"{path or 'The model'} is TorchScript, whose autocast cannot be switched, so its pin may do nothing. "
                "Pin a module around it.",
                stacklevel=2,
            )
    exact = Masters()
    for (module, name), tensor in slots_in(tree.root):
        if (value := _left_by_guards.get(module, {}).get(name)) is not None:
            exact.offer(tensor, value, (module, name))
    Pins(tree, masters=exact if pins else None, lasting=True).apply(pins)
    return model


def first_quantized(weights: Iterable[tuple[str, Tensor]]) -> str | None:
    """Name the first of these weights that holds packed bytes, which a cast would take for numbers."""
    for name, weight in weights:
        if any(kind.__module__.startswith("bitsandbytes") for kind in type(weight).__mro__):
            return f"{name} is a {type(weight).__name__}"
    return None


def _with_whole_adapted_layers(tree: ModuleTree, pins: Mapping[str, Scope]) -> dict[str, Scope]:
    """PEFT's merge needs an adapter's weights in one dtype, and keeps only the base layer, with that one's pin."""
    layers = [path.removesuffix(".base_layer") for path in tree.modules if path.endswith(".base_layer")]
    outside_base = [pin for pin in pins if "base_layer" not in pin.split(".")]
    return merge_pins(pins, {layer: "all" for layer in layers if any(is_within(pin, layer) for pin in outside_base)})


def merge_pins(*mappings: Mapping[str, Scope]) -> dict[str, Scope]:
    """The union, without the pins that a pin of scope "all" covers."""
    merged: dict[str, Scope] = {}
    for mapping in mappings:
        merged.update({path: scope for path, scope in mapping.items() if merged.get(path) != "all"})
    return {path: scope for path, scope in merged.items() if all(merged.get(up) != "all" for up in ancestors(path))}


class Pins:
    """Applies pins to a model, tries further ones, and takes them all off again.

    Args:
        masters: Where the fp32 values of half-precision weights are kept. With them, norm layers are fp32 too.
        wrap_root: False if the caller enters :meth:`step_region` itself, so the root module can keep its class.
        lasting: Whether the pins are the model's own from now on. Other ``Pins`` leave those in place.

    Attributes:
        mapping: The pins that were applied.
        gathered: The modules whose sharded weights FSDP gathers in half precision.
        retyped: How often a parameter changed its dtype, which DDP cannot follow.
    """

    def __init__(
        self, tree: ModuleTree, *, masters: Masters | None = None, wrap_root: bool = True, lasting: bool = False
    ) -> None:
        self.tree = tree
        self.mapping: dict[str, Scope] = {}
        self.retyped = 0
        self._masters = masters
        self._wrap_root = wrap_root
        self._lasting = lasting
        self._found = {path: role for path, module in tree.modules.items() if (role := role_of(module))}
        self.gathered = sharding.gathered_dtypes(tree)
        self._half = _wholly_half(tree, self.gathered)
        weights = ((path, p) for path, m in tree.modules.items() if not isinstance(m, NORMS) for p in _own(m))
        trainable = {
            self.gathered.get(path, p.dtype) for path, p in weights if p.requires_grad and p.is_floating_point()
        }
        self.weight_dtype = _common_half_dtype(trainable) if trainable else self._half.get("")
        self._promoted: dict[tuple[str, str], torch.dtype] = {}
        self._exact = masters if masters is not None else Masters()
        self._wrapped: list[nn.Module] = []
        self._with_own_methods: list[nn.Module] = []

    @property
    def any(self) -> bool:
        """Whether there are pins, those that the model came with included."""
        return bool(self.mapping or self._found)

    def apply(self, mapping: Mapping[str, Scope]) -> None:
        """Make ``mapping`` the pins, beside those that the model came with."""
        self.mapping = dict(mapping)
        self._adopt_lasting()
        own: dict[str, Scope] = {path: r.kind for path, r in self._found.items() if r.kind in ("own", "all")}
        pins = merge_pins(own, mapping)
        in_fp32 = self._covered(pins)
        roles = {
            path: PinMode("half") for pin, scope in pins.items() if scope == "own" for path in self.tree.subtree(pin)
        }
        pinned = bool(pins) or (self._lasting and self.any)  # a part of a pinned model may hold no pin itself
        if pinned:
            roles.update({path: PinMode("half", dtype) for path, dtype in self._half.items()})
        norms = self._meeting_autocast(NORMS, pinned)
        recurrent = self._meeting_autocast((nn.RNNBase,), pinned)
        roles.update({path: PinMode("bf16") for path in recurrent if self._half[path] == torch.bfloat16})
        modules = self.tree.modules
        sharded = private_fsdp.is_under_fsdp
        upcasting = [path for path in norms if isinstance(modules[path], _UPCASTING_NORMS) or sharded(modules[path])]
        roles.update({path: PinMode("norm", self._half[path]) for path in upcasting})
        roles.update({path: PinMode(scope, self._half.get(path)) for path, scope in in_fp32.items()})
        roles = {**self._found, **roles}
        if self._lasting:
            holders = {path: PinMode("holder") for pin in pins for path in ancestors(pin)}
            roles = {path: role._replace(lasting=True) for path, role in (holders | roles).items()}
        self._set(roles, [*norms, *in_fp32])

    def remove(self) -> None:
        """Leave the model as it was found."""
        self.mapping = {}
        self._adopt_lasting()
        self._set(self._found, [])

    def leave_exact_values(self) -> None:
        """For a later ``keep_in_fp32``: :meth:`remove` rounds the pinned weights again, and makes inf of large ones."""
        for path in self._covered(self.mapping) if self._promoted else ():
            held = _state(module := self.tree.modules[path]).items()
            widened = {name: t for name, t in held if (path, name) in self._promoted and is_dense(t)}
            _left_by_guards[module] = {name: tensor.detach().cpu() for name, tensor in widened.items()}

    @contextmanager
    def plain_classes(self) -> Iterator[None]:
        """For code that sorts modules by their exact type, and does not run them."""
        roles = [(module, role_of(module)) for module in self._wrapped]
        try:
            for module, _ in roles:
                set_role(module, None)
            yield
        finally:
            for module, role in roles:
                set_role(module, role)

    @contextmanager
    def trying(self, further: Mapping[str, Scope]) -> Iterator[None]:
        kept = self.mapping
        try:
            self.apply(merge_pins(kept, further))
            yield
        finally:
            self.apply(kept)

    def share(self, further: Mapping[str, Scope] | None = None) -> float:
        """The share of the weights that the pins, with ``further`` ones, hold in fp32."""
        paths = self._covered(merge_pins(self.mapping, further or {}))
        pinned = {id(p): p.numel() for path in paths for p in _own(self.tree.modules[path])}
        if not pinned:
            return 0.0
        return sum(pinned.values()) / sum(p.numel() for p in self.tree.root.parameters() if _can_pin(p))

    def widened(self) -> list[Tensor]:
        """The half-precision weights and buffers that are fp32 for now."""
        states = self._promoted_states()
        held = (states[path].get(name) for path, name in self._promoted if path in states)
        return [tensor for tensor in held if tensor is not None and is_dense(tensor)]

    def own_weights(self, path: str) -> int:
        return sum(p.numel() for p in _own(self.tree.modules[path]))

    def true_fp32(self, device: str) -> AbstractContextManager[None]:
        """Keep TF32 off while pins are applied or on trial. For a backward pass outside :meth:`step_region`."""
        return without_tf32(device) if self.mapping else nullcontext()

    @contextmanager
    def step_region(self, device: str, *, half_weights: bool = False) -> Iterator[None]:
        """What the pins need around a whole step, inside the step's autocast.

        Args:
            half_weights: Whether fp32 values meet the half-precision weights even without pins.
        """
        for module in self._with_own_methods:  # a rollback restores them as they were before the pin
            set_role(module, role_of(module))
        with self.true_fp32(device), ExitStack() as stack:
            if self.weight_dtype is not None and (half_weights or self.any):
                stack.enter_context(regions.half_weight_region(device, self.weight_dtype, pinned=self.any))
            if self.any:
                # Autocast would narrow the pinned ops again in a backward pass that starts inside the step.
                stack.enter_context(private_autograd.around_backward(regions.without_autocast))
            if "" in self.mapping and not self._wrap_root:
                stack.enter_context(regions.fp32_region(self.mapping[""]))
            yield

    def _promoted_states(self) -> dict[str, dict[str, Tensor]]:
        """The tensors of each module in which some were widened."""
        paths = {path for path, _ in self._promoted}
        return {path: _state(self.tree.modules[path]) for path in paths if path in self.tree.modules}

    def _adopt_lasting(self) -> None:
        """``keep_in_fp32`` may have been called while these pins were on. What it did must stay."""
        roles = ((path, role_of(module)) for path, module in self.tree.modules.items())
        new = {path: role for path, role in roles if role and role.lasting and role != self._found.get(path)}
        self._found |= new
        self._promoted = {slot: dtype for slot, dtype in self._promoted.items() if slot[0] not in new}

    def _covered(self, pins: Mapping[str, Scope]) -> dict[str, Scope]:
        covered = dict(pins)
        for path, scope in pins.items():
            # Attention reads the weights of its out_proj and never calls it, so the two go together.
            if isinstance(self.tree.modules.get(parent := path.rpartition(".")[0]), nn.MultiheadAttention):
                path = parent
            if scope == "all" or isinstance(self.tree.modules[path], nn.MultiheadAttention):
                covered.update(dict.fromkeys(self.tree.subtree(path), "all"))
        return covered

    def _meeting_autocast(self, kinds: tuple[type[nn.Module], ...], pinned: bool) -> list[str]:
        """The half-precision modules of these kinds that meet the autocast which pins and masters bring."""

        def trains(module: nn.Module) -> bool:
            return self.weight_dtype is not None or any(p.requires_grad for p in _own(module))

        found = {path: m for path, m in self.tree.modules.items() if isinstance(m, kinds) and path in self._half}
        return [path for path, module in found.items() if pinned or (self._masters is not None and trains(module))]

    def _set(self, roles: Mapping[str, PinMode], in_fp32: Iterable[str]) -> None:
        modules = self.tree.modules
        wanted = {id(modules[path]): role for path, role in roles.items() if path in modules}
        wrap_root = self._wrap_root or "" in self._found  # the role that it came with might undo a pin of its own code
        wrapped = [modules[path] for path in roles if path in modules and (path or wrap_root)]
        for module in (*self._wrapped, *wrapped):
            set_role(module, wanted.get(id(module)))
        self._wrapped = wrapped
        for unit in sharding.units_of(self.tree.root) if self.gathered else ():
            private_fsdp.set_casts(unit, enabled=not roles)  # they would narrow a pin's result again
        self._with_own_methods = [module for module in wrapped if replaced_methods(module)]
        slots = {(path, name): tensor for path in in_fp32 for name, tensor in _state(modules[path]).items()}
        states = self._promoted_states()
        changed = set()
        # Tensors made under inference_mode could not be trained afterwards.
        with torch.inference_mode(False), torch.no_grad():
            for path, name in self._promoted.keys() - slots.keys():
                dtype = self._promoted.pop((path, name))
                if path in states and (tensor := states[path].get(name)) is not None:
                    self._retype((modules[path], name), tensor, dtype)
                    changed.add(path)
            for (path, name), tensor in slots.items():
                if tensor.dtype in HALF_DTYPES:
                    self._promoted[path, name] = tensor.dtype
                    self._retype((modules[path], name), tensor, torch.float32)
                    changed.add(path)
            for path in changed:
                if isinstance(recurrent := modules[path], nn.RNNBase):
                    recurrent.flatten_parameters()  # cuDNN wants the weights in one block

    def _retype(self, slot: Slot, tensor: Tensor, dtype: torch.dtype) -> None:
        if dtype == torch.float32:
            tensor.data = self._exact.take(tensor, slot)
        else:
            if self._masters is not None:
                self._masters.offer(tensor, tensor.data, slot)
            tensor.data = tensor.data.to(dtype)
        self.retyped += isinstance(tensor, nn.Parameter)


def _can_retype(tensor: Tensor) -> bool:
    """An offloaded weight leaves a meta tensor in its place, in whose dtype accelerate loads it for each call."""
    return is_dense(tensor) or (tensor.is_meta and type(tensor) in (Tensor, nn.Parameter))


def _can_pin(weight: Tensor) -> bool:
    return _can_retype(weight) or sharding.is_distributed(weight)


def _own(module: nn.Module) -> list[Tensor]:
    return [p for p in private_tensors.own_parameters(module).values() if p is not None and _can_pin(p)]


def _state(module: nn.Module) -> dict[str, Tensor]:
    """What a pin widens for as long as it lasts. Sharded weights are widened at each call instead."""
    weights = {} if private_fsdp.is_under_fsdp(module) else private_tensors.own_parameters(module)
    held = {**weights, **private_tensors.own_buffers(module)}
    return {name: tensor for name, tensor in held.items() if tensor is not None and _can_retype(tensor)}


def _common_half_dtype(dtypes: set[torch.dtype]) -> torch.dtype | None:
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(HALF_DTYPES) else None


def _wholly_half(tree: ModuleTree, gathered: Mapping[str, torch.dtype]) -> dict[str, torch.dtype]:
    """The modules whose weights, their children's included, are all of one half-precision dtype."""
    dtypes: dict[str, set[torch.dtype]] = {}
    for path, module in tree.modules.items():
        is_norm = isinstance(module, NORMS)
        tensors = _state(module).values() if is_norm and not private_fsdp.is_under_fsdp(module) else _own(module)
        found = {gathered.get(path, tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
        if found and (role := role_of(module)) and role.weights:  # an earlier pin may have widened them
            found = {role.weights if dtype == torch.float32 else dtype for dtype in found}
        for holder in (path, *(() if is_norm or not found else ancestors(path))):
            dtypes.setdefault(holder, set()).update(found)
    return {path: held.pop() for path, held in dtypes.items() if len(held) == 1 and held <= set(HALF_DTYPES)}
