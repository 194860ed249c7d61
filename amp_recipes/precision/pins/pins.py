"""Which modules of a model run in fp32, and what that asks of the modules around them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.numerics import kinds, sharding
from amp_recipes.numerics.finite import is_dense
from amp_recipes.numerics.module_tree import ModuleTree, Scope, ancestors, merge_pins
from amp_recipes.precision.masters.masters import Masters
from amp_recipes.precision.pins import regions, weights
from amp_recipes.precision.pins.modes import PinMode, mode_of
from amp_recipes.precision.pins.serving import pins_of_copy
from amp_recipes.precision.pins.tf32 import without_tf32
from amp_recipes.precision.pins.weights import NORMS
from amp_recipes.precision.pins.wrapped_classes import replaced_methods, set_mode
from amp_recipes.torch_hooks import private_autograd, private_fsdp
from amp_recipes.torch_hooks.patching import assigned


class Pins:
    """Applies pins to a model, tries further ones, and takes them all off again.

    Args:
        masters: Where the fp32 values of half-precision weights are kept. Unless lean, they make norms fp32 too.
        wrap_root: False if the caller enters :meth:`step_region` itself, so the root module can keep its class.
        on_cast: Makes the pins the model's own, which other ``Pins`` leave in place. See :class:`PinMode`.

    Attributes:
        keeps_tf32: Whether the pins need only fp32's range, which TF32 has too, at several times the speed.
    """

    def __init__(
        self,
        tree: ModuleTree,
        *,
        masters: Masters | None = None,
        wrap_root: bool = True,
        on_cast: Callable[..., Any] | None = None,
    ) -> None:
        self.tree = tree
        self.mapping: dict[str, Scope] = {}
        self.keeps_tf32 = False
        self.masters = masters
        self.wrap_root = wrap_root
        self._on_cast = on_cast
        self._found = self._current_modes()
        self._gathered = sharding.gathered_dtypes(tree)
        self._half = weights.half_modules(tree, self._gathered)
        self._weight_dtype = self._trained_half_dtype()
        self._widened = weights.WidenedWeights(tree, masters)
        self._wrapped: list[nn.Module] = []
        self._with_own_methods: list[nn.Module] = []

    @property
    def any(self) -> bool:
        """Whether there are pins, those that the model came with included."""
        return bool(self.mapping or self._found)

    @property
    def meet_half_weights(self) -> bool:
        """Whether there are pins, and half-precision weights beside them."""
        return self.any and bool(self._half)

    @property
    def retyped(self) -> int:
        """How often a parameter has changed its dtype, which DDP cannot follow."""
        return self._widened.retyped

    def apply(self, mapping: Mapping[str, Scope]) -> None:
        """Make ``mapping`` the pins, beside those that the model came with."""
        self.mapping = dict(mapping)
        self._adopt_lasting()
        own = {path: mode.scope for path, mode in self._found.items() if mode.scope}
        pins = merge_pins(own, mapping, self._of_copies(mapping))
        in_fp32 = self._covered(pins)
        pinned = bool(pins) or self._on_cast is not None  # a part of a pinned model may hold no pin
        norms = self._meeting_autocast(NORMS, pinned)

        modes = dict(self._found)  # each rule below overrides those before it
        for pin, scope in pins.items():
            if scope == "own":
                modes.update(dict.fromkeys(self.tree.subtree(pin), PinMode("half")))
        if pinned:
            modes.update({path: PinMode("half", dtype) for path, dtype in self._half.items()})
        for path in self._meeting_autocast((nn.RNNBase,), pinned):
            if self._half[path] == torch.bfloat16:
                modes[path] = PinMode("bf16")
        for path in norms:
            norm = self.tree.modules[path]
            if isinstance(norm, weights.UPCASTING_NORMS) or weights.is_widened_at_each_call(norm):
                modes[path] = PinMode("norm", self._half[path])
        modes.update({path: PinMode(scope, self._half.get(path)) for path, scope in {**pins, **in_fp32}.items()})
        # Under a guard, only those that must learn of a save get a class for that.
        above = {"", *(path for pin in pins for path in ancestors(pin))} if pinned else set()
        above &= self.tree.modules.keys()  # the name of a companion may have dots
        holders = [path for path in above if self._on_cast or hasattr(type(self.tree.modules[path]), "save_pretrained")]
        modes = dict.fromkeys(holders, PinMode("holder")) | modes

        self._set_modes({path: self._with_cast(path, mode) for path, mode in modes.items()})
        self._widened.widen_only([*norms, *in_fp32])
        if self._on_cast is not None:
            self._widened.keep_wide(self.tree.modules)

    def remove(self) -> None:
        """Leave the model as it was found."""
        self.mapping = {}
        self._adopt_lasting()
        self._set_modes(self._found)
        self._widened.widen_only([])

    def set_companion(self, name: str, module: nn.Module | None) -> None:
        """Add a companion to the tree, or with None let one go, with the pins that it has. Call :meth:`apply` next."""
        tree = self.tree
        gone = {path: held for path, held in tree.modules.items() if tree.companion_of(path) == name}
        self._wrapped = [wrapped for wrapped in self._wrapped if tree.path_of(wrapped) not in gone]
        self._found = {path: mode for path, mode in self._found.items() if path not in gone}
        self._half = {path: dtype for path, dtype in self._half.items() if path not in gone}
        self._widened.keep_wide(gone)
        tree.set_companion(name, module)
        half = weights.half_modules(tree, self._gathered)
        self._found |= {path: mode for path, mode in self._current_modes().items() if tree.companion_of(path) == name}
        self._half |= {path: dtype for path, dtype in half.items() if tree.companion_of(path) == name}

    @contextmanager
    def plain_classes(self) -> Iterator[None]:
        """Give the modules their own classes, for code that sorts them by exact type and does not run them."""
        modes = [(module, mode_of(module)) for module in self._wrapped]
        try:
            for module, _ in modes:
                set_mode(module, None)
            yield
        finally:
            for module, mode in modes:
                set_mode(module, mode)

    @contextmanager
    def trying(self, further: Mapping[str, Scope], *, keeps_tf32: bool = False) -> Iterator[None]:
        kept = self.mapping
        try:
            self.apply(merge_pins(kept, further))
            with assigned(self, keeps_tf32=keeps_tf32):
                yield
        finally:
            self.apply(kept)

    def share(self, further: Mapping[str, Scope] | None = None) -> float:
        """Return the share of the model's weights that the pins, with ``further`` ones, hold in fp32."""
        covered = self._covered(merge_pins(self.mapping, further or {}))
        paths = [path for path in covered if self.tree.companion_of(path) is None]
        pinned = weights.count(p for path in paths for p in self.tree.modules[path].parameters(recurse=False))
        return pinned / weights.count(self.tree.root.parameters()) if pinned else 0.0

    def widened(self) -> list[Tensor]:
        """Return the half-precision weights and buffers that are fp32 for now."""
        lasting = (tensor for module in self.tree.modules.values() for tensor, _ in weights.kept_wide(module))
        return [tensor for tensor in (*self._widened.tensors().values(), *lasting) if is_dense(tensor)]

    def own_weights(self, path: str) -> int:
        return weights.count(self.tree.modules[path].parameters(recurse=False))

    def true_fp32(self, device: str) -> AbstractContextManager[None]:
        """Keep TF32 off if the pins need that. For a backward pass outside :meth:`step_region`."""
        return without_tf32(device) if self.mapping and not self.keeps_tf32 else nullcontext()

    @contextmanager
    def step_region(self, device: str, *, half_weights: bool = False) -> Iterator[None]:
        """Provide what the pins need around a whole step, inside the step's autocast.

        Args:
            half_weights: Whether fp32 values meet the half-precision weights even without pins.
        """
        for module in self._with_own_methods:  # a restore puts them back as they were before the pin
            set_mode(module, mode_of(module))
        with self.true_fp32(device), ExitStack() as stack:
            if self._weight_dtype is not None and (half_weights or self.any):
                stack.enter_context(regions.half_weight_region(device, self._weight_dtype, pinned=self.any))
            if self.any:
                # Autocast would narrow the pinned ops again in a backward pass that starts inside the step.
                stack.enter_context(private_autograd.around_backward(regions.without_autocast))
            if "" in self.mapping and not self.wrap_root:
                stack.enter_context(regions.fp32_region(self.mapping[""]))
            yield

    def _of_copies(self, mapping: Mapping[str, Scope]) -> dict[str, Scope]:
        """Return the model's pins as those of its copies among the companions, so that two equal ones stay equal."""
        tree = self.tree
        of_model = tree.by_owner(mapping).get(None)
        found: dict[str, Scope] = {}
        for name, companion in tree.companions.items() if of_model else ():
            for path, scope in pins_of_copy(companion, tree.root, of_model or {}).items():
                found[f"{name}.{path}" if path else name] = scope
        return {path: scope for path, scope in found.items() if path in tree.modules}

    def _current_modes(self) -> dict[str, PinMode]:
        return {path: mode for path, module in self.tree.modules.items() if (mode := mode_of(module))}

    def _trained_half_dtype(self) -> torch.dtype | None:
        """Return the half-precision dtype of the weights that train, or of all weights if none does."""
        dtypes = set()
        for path, module in self.tree.modules.items():
            for weight in weights.own_weights(module):
                if weight.requires_grad and weight.is_floating_point() and not isinstance(module, NORMS):
                    dtypes.add(self._gathered.get(path, weight.dtype))
        return weights.sole_half_dtype(dtypes) if dtypes else self._half.get("")

    def _adopt_lasting(self) -> None:
        """Follow ``keep_in_fp32`` and ``remove_pins``, if they were called while these pins were on."""
        modes = self._current_modes()
        new = {path: mode for path, mode in modes.items() if mode.on_cast and mode != self._found.get(path)}
        self._found = {path: mode for path, mode in self._found.items() if path in modes} | new
        self._widened.keep_wide(new)

    def _with_cast(self, path: str, mode: PinMode) -> PinMode:
        """Return ``mode`` as a lasting one, if these pins are lasting or the module came with that very mode."""
        found = self._found.get(path)
        if self._on_cast is None and found is not None and found._replace(on_cast=None) == mode:
            return found
        return mode if self._on_cast is None else mode._replace(on_cast=self._on_cast)

    def _covered(self, pins: Mapping[str, Scope]) -> dict[str, Scope]:
        """Return every module that ``pins`` put in fp32."""
        covered: dict[str, Scope] = {path: scope for path, scope in pins.items() if scope != "no_float8"}
        for path, scope in pins.items():
            # Attention reads the weights of its out_proj and never calls it, so the two go together.
            parent = path.rpartition(".")[0]
            if isinstance(self.tree.modules.get(parent), nn.MultiheadAttention):
                path = parent
            if scope == "all" or isinstance(self.tree.modules[path], nn.MultiheadAttention):
                covered.update(dict.fromkeys(self.tree.subtree(path), "all"))
        return covered

    def _meeting_autocast(self, kinds: tuple[type[nn.Module], ...], pinned: bool) -> list[str]:
        """Return the half-precision modules of these kinds that meet the autocast which pins and masters bring."""

        def has_masters(path: str, module: nn.Module) -> bool:
            trains = self._weight_dtype is not None or any(p.requires_grad for p in weights.own_weights(module))
            has_wide_masters = self.masters is not None and not self.masters.lean
            return has_wide_masters and trains and self.tree.companion_of(path) is None

        found = {path: m for path, m in self.tree.modules.items() if isinstance(m, kinds) and path in self._half}
        return [path for path, module in found.items() if pinned or has_masters(path, module)]

    def _set_modes(self, modes: Mapping[str, PinMode]) -> None:
        modules = self.tree.modules
        wanted = {id(modules[path]): mode for path, mode in modes.items() if path in modules}
        # The mode that it came with might undo a pin of its own code, and a lone layer may need its class changed.
        wrap_root = self.wrap_root or "" in self._found or kinds.layer_kind(type(self.tree.root)).when_pinned
        wrapped = [modules[path] for path in modes if path in modules and (path or wrap_root)]
        for module in (*self._wrapped, *wrapped):
            set_mode(module, wanted.get(id(module)))
        self._wrapped = wrapped
        self._with_own_methods = [module for module in wrapped if replaced_methods(module)]
        if self._gathered:
            for unit in sharding.units_of(self.tree.root):
                private_fsdp.set_casts(unit, enabled=not modes)  # they would narrow a pin's result again
