"""Where a model and its companions keep state, and which of it is copied before a step."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from amp_recipes.numerics import kinds
from amp_recipes.numerics.finite import is_dense
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.nested import ATOMS, named_tensors
from amp_recipes.snapshot.buffers import Buffers
from amp_recipes.snapshot.companions import Companions
from amp_recipes.snapshot.holders import MEMORY, holder_for, holder_of
from amp_recipes.snapshot.saved_objects import LONG, SMALL, SavedObjects
from amp_recipes.snapshot.scan import FEW, Changes, Part, Scanner, ScanResult
from amp_recipes.snapshot.settled import SettledModules
from amp_recipes.snapshot.slots import Slot
from amp_recipes.snapshot.weights import Weights
from amp_recipes.torch_hooks import private_deepspeed, private_fsdp, private_tensors

_NOT_STATE = private_tensors.MODULE_INTERNALS | private_tensors.METRIC_INTERNALS
_MOST_RESULTS = 16
_LONGEST_GAP = 1024  # steps between two scans, unless they are costly
_SETTLING_STEPS = 2  # before the attributes are copied for good; a first step may still add some
_CHEAP_SCAN = 25_000
_COST_A_STEP = 200  # microseconds; what a scan costs beyond the first is spread out


class ModelState:
    """Outlives the steps, so that a snapshot need not walk the model.

    Args:
        constants: Names of attributes that are no state, in any module.
        spared: Objects whose changes are never undone, should the model hold them.
        adopt: As for :class:`Companions`. By default the tree does it by itself.

    Attributes:
        exempt: Names of buffers that are non-finite by design, such as masks, and are not checked.
        steps: The training steps that have begun.
        buffers: Those of the modules that are not ``settled``.
        metrics: The states of torchmetrics' metrics.
        lazy: The modules that had yet to make their tensors, when the model was last looked at.
    """

    def __init__(
        self,
        tree: ModuleTree,
        device: torch.device,
        constants: Collection[str] = (),
        spared: Sequence[Any] = (),
        adopt: Callable[[str, nn.Module | None], None] | None = None,
    ) -> None:
        self.tree = tree
        self.device = device
        self.spared = spared
        self.exempt: set[str] = set()
        self.changes = Changes()
        self.scanner = Scanner()
        self.companions = Companions(tree, adopt=adopt or tree.set_companion)
        self._not_state = _NOT_STATE | set(constants)
        self.steps = 0
        self._next_scan = 0
        self._scanned = False
        self._own_dicts: list[dict[Any, Any]] = []
        self._restless: set[str] = set()
        self._moved_weights: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        """Look at the model again: it may have new modules."""
        self.tree.refresh()
        self.devices = list(dict.fromkeys([self.device, *self.tree.accelerators()]))
        self._companions_seen = self.companions.version
        modules = dict(self.tree.modules)
        for name, outside in self.companions.unpinned.items():
            modules.update({path: m for path, m in outside.named_modules(prefix=name) if self.tree.path_of(m) is None})
        prefixed = [(f"{path}." if path else "", module) for path, module in modules.items()]
        custom = {prefix: module for prefix, module in prefixed if self._has_attributes(module)}
        self._custom = custom
        self.lazy = [each for each in modules.values() if any(map(is_lazy, private_tensors.own_buffers(each).values()))]
        self._children = [private_tensors.own_children(module) for module in modules.values() if _may_grow(module)]
        self._child_count = sum(map(len, self._children))
        self._attributes = [(prefix, vars(module)) for prefix, module in custom.items()]
        buffers = ((prefix, private_tensors.own_buffers(module)) for prefix, module in prefixed)
        self._all_buffers = [(prefix, holder) for prefix, holder in buffers if holder or prefix in custom]
        self.settled = SettledModules({}, self._restless)
        self._settled_for = -_SETTLING_STEPS
        self._list_unsettled()
        weights = [
            Part(prefix + key, 0, weight)
            for prefix, module in prefixed
            for key, weight in private_tensors.own_parameters(module).items()
            if weight is not None and is_dense(weight) and not private_fsdp.is_under_fsdp(module)  # it frees them
            if not private_deepspeed.is_partitioned(weight)
        ]
        biases: list[Any] = [module.bias for module in modules.values() if kinds.layer_kind(type(module)).is_quantized]
        self._cast_biases = [bias for bias in biases if bias is not None and not bias.requires_grad]
        self.weights = Weights(weights, self.changes, self._moved_weights)
        self.metrics = [
            Slot(prefix + key, vars(module), key)
            for prefix, module in custom.items()
            for key in private_tensors.metric_state_names(module)
        ]

    def keep_too(self, entries: dict[Any, Any]) -> None:
        """Have each snapshot keep the entries of a dict of the guard's own."""
        self._own_dicts.append(entries)

    def attributes(self, *, settled: bool = True) -> list[Slot]:
        """Return the attributes that hold more than a number or a text, perhaps not those of ``settled`` modules."""
        return [
            Slot(prefix + key, holder, key)
            for prefix, holder in (self._attributes if settled else self._unsettled)
            for key in filterfalse(self._not_state.__contains__, holder)
            if type(holder[key]) not in ATOMS
        ]

    def stored_results(self, *, attributes: bool) -> dict[str, Tensor]:
        """Return the tensors in the metrics' states, and perhaps the attributes, by name. Of a long list, the last."""
        slots = self.attributes() + self.metrics if attributes else self.metrics
        found = (list(named_tensors(slot.holder.get(slot.key), slot.name)) for slot in slots)
        return dict(pair for tensors in found for pair in tensors[-_MOST_RESULTS:])

    def keep(self, slots: list[Slot], saved: SavedObjects) -> list[Part]:
        """Keep what is small or known to change, and return the tensors in ``slots`` that were left out."""
        saved.keep_dicts(self._holders + self._own_dicts)
        for bias in self._cast_biases:
            saved.keep_holder(bias, MEMORY)
        for slot in self.metrics:
            if isinstance(state := slot.holder[slot.key], Tensor):
                saved.keep(state)
        held = saved.held
        for _, _, weight in self.weights.written:
            if id(weight) not in held:
                saved.keep_array(weight)
        left_out: list[Part] = []
        for name, holder, key in slots:
            left_out += self.keep_within(name, holder[key], saved)
        left_out += self.scanner.tensors()
        return [part for part in left_out if id(part.value) not in held]

    def begin_step(self, *, training: bool) -> bool:
        """Return whether a scan is due: at steps 0, 1, 2, 4, 8 and so on, since most changes show early."""
        self.steps += training
        if self._companions_seen != self.companions.version or sum(map(len, self._children)) != self._child_count:
            self.refresh()
            self._scanned = False
        self.weights.begin_step()
        return not self._scanned or self.steps > self._next_scan

    def scan(self, slots: list[Slot], held: set[int], *, after_failure: bool = False) -> ScanResult:
        roots = [(w.name, w.value) for w in self.weights.all] + [(s.name, s.holder.get(s.key)) for s in slots]
        found = self.scanner.run(roots, held, after_failure=after_failure)
        for part in found.changed:
            self.changes.add(part)
        step = self.steps - 1
        self._scanned = True
        gap = max(min(step, _LONGEST_GAP), (found.cost - _CHEAP_SCAN) // _COST_A_STEP)
        self._next_scan = step + (gap if step > 0 else 1)
        return found

    def follow_settled(self, *, survey: bool) -> bool:
        """Bring ``settled`` up to date before a step, and return whether in a survey. A new copy has many more."""
        self._settled_for += 1
        survey |= self._settled_for.bit_count() <= 1
        before = self.settled.prefixes
        if self._settled_for == 0:
            self.settled = SettledModules.of(self._custom, self._not_state, self.spared, self._restless)
        else:
            self.settled = self.settled.before_step(survey=survey)
        if len(self.settled.prefixes) != len(before):
            self._list_unsettled()
        return survey

    def _list_unsettled(self) -> None:
        self._unsettled = [each for each in self._attributes if each[0] not in self.settled.prefixes]
        self._holders = [holder for _, holder in self._unsettled]
        self.buffers = Buffers([each for each in self._all_buffers if each[0] not in self.settled.prefixes])

    def _has_attributes(self, module: nn.Module) -> bool:
        """Return whether its attributes are restored. Those of torch's own layers are, if that costs a step nothing."""
        if not type(module).__module__.startswith("torch.nn."):
            return True
        held = {key: value for key, value in vars(module).items() if key not in self._not_state}
        if any(isinstance(value, list | dict | Tensor) for key, value in held.items() if not key.startswith("_")):
            return True  # the user has added it
        return not private_tensors.own_buffers(module) and all(type(value) in ATOMS for value in held.values())

    def keep_within(self, name: str, value: Any, saved: SavedObjects, *, library_data: bool = False) -> Iterator[Part]:
        """Keep the first ``FEW`` objects, ``SMALL`` elements and all that is known to change. Yield other tensors."""
        written = self.changes.written
        deepest = self.changes.depths.get(name, 0)
        objects = FEW
        elements = SMALL
        level = [value]
        depth = 0
        while level:
            below: list[Any] = []
            for part in level:
                kind: type = type(part)
                if kind in ATOMS or id(part) in saved.held:
                    continue
                if isinstance(part, Tensor):
                    if not is_dense(part):
                        continue
                    small = (size := part.numel()) <= elements and not isinstance(part, nn.Parameter)
                    # A compiled kernel writes where nothing can step in before it.
                    unseen = depth == 0 and self.steps == 1 and bool(self.tree.compiled)
                    if small or unseen or (name, part.shape) in written:
                        saved.keep_array(part)
                        elements -= size * small
                    else:
                        yield Part(name, depth, part)
                elif isinstance(part, np.ndarray):
                    if (small := part.size <= elements) or (name, part.shape) in written:
                        saved.keep_array(part)
                        elements -= part.size * small
                elif (holder := holder_of(part) if library_data else holder_for(kind)) is not None:
                    parts = holder.parts(part)
                    if len(parts) <= LONG or (name, None) in written:
                        saved.keep_holder(part, holder)
                    else:
                        saved.keep_length(part)
                    if depth < deepest:
                        below += parts
                    elif len(parts) <= objects:
                        below += parts
                        objects -= len(parts)
            level = below
            depth += 1


def _may_grow(module: nn.Module) -> bool:
    """Return whether a run may add modules to it, as in progressive growing."""
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    return is_container or not type(module).__module__.startswith("torch.nn.")
