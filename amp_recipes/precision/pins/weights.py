"""The weights and buffers of pinned modules: which can move to fp32, and moving them there and back."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from amp_recipes.numerics import kinds, sharding
from amp_recipes.numerics.finite import HALF_DTYPES, is_dense, is_packed
from amp_recipes.numerics.former_memory import FormerMemory
from amp_recipes.numerics.module_tree import ModuleTree, ancestors
from amp_recipes.precision.masters.masters import Masters, Slot
from amp_recipes.precision.pins.modes import mode_of
from amp_recipes.snapshot.saved_objects import restore_values
from amp_recipes.torch_hooks import private_fsdp, private_tensors

UPCASTING_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
NORMS = (*UPCASTING_NORMS, *_BATCH_NORMS, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_OWN_DTYPES = "_dtypes_without_pins"  # an attribute of a module whose tensors a lasting pin has widened, by their names
_keeps_dtypes = ContextVar("keeps_dtypes", default=False)


@contextmanager
def keeping_dtypes() -> Iterator[None]:
    """Have new pins widen weights at each call, not for good: an earlier call's graph still holds them as they are."""
    token = _keeps_dtypes.set(True)
    try:
        yield
    finally:
        _keeps_dtypes.reset(token)


def is_widened_at_each_call(module: nn.Module) -> bool:
    return _keeps_dtypes.get() or sharding.is_managed(module)


class WidenedWeights:
    """Holds some half-precision modules' tensors in fp32. ``masters`` keeps their exact values at other times."""

    def __init__(self, tree: ModuleTree, masters: Masters | None) -> None:
        self.retyped = 0
        self._tree = tree
        self._masters = masters
        self._half_dtypes: dict[tuple[str, str], torch.dtype] = {}  # by the module's path and the tensor's name
        self._former: WeakKeyDictionary[torch.UntypedStorage, FormerMemory] = WeakKeyDictionary()  # by the fp32 memory

    def widen_only(self, paths: Iterable[str]) -> None:
        """Put the tensors of these modules in fp32, and give all others their own dtype back."""
        modules = self._tree.modules
        wanted = {(path, name): tensor for path in paths for name, tensor in _widenable(modules[path]).items()}
        changed = set()
        # Tensors made under inference_mode could not be trained afterwards.
        with torch.inference_mode(False), torch.no_grad():
            for (path, name), tensor in self.tensors().items():
                if (path, name) not in wanted:
                    self._narrow((modules[path], name), tensor, self._half_dtypes[path, name])
                    changed.add(modules[path])
            self._half_dtypes = {key: dtype for key, dtype in self._half_dtypes.items() if key in wanted}
            for (path, name), tensor in wanted.items():
                is_saved_by_graphs = isinstance(tensor, nn.Parameter) or isinstance(modules[path], NORMS)
                if tensor.dtype in HALF_DTYPES and not (is_saved_by_graphs and _keeps_dtypes.get()):
                    self._half_dtypes[path, name] = tensor.dtype
                    self._widen((modules[path], name), tensor)
                    changed.add(modules[path])
            for module in changed:
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()  # cuDNN wants the weights in one block

    def keep_wide(self, paths: Collection[str]) -> None:
        """Leave these modules' tensors in fp32 until :func:`narrow_for_good`."""
        for path, name in [key for key in self._half_dtypes if key[0] in paths]:
            held = vars(self._tree.modules[path])
            held[_OWN_DTYPES] = {**held.get(_OWN_DTYPES, {}), name: self._half_dtypes.pop((path, name))}

    def tensors(self) -> dict[tuple[str, str], Tensor]:
        """Return the widened tensors that the model still has, by path and name."""
        paths = {path for path, _ in self._half_dtypes if path in self._tree.modules}
        held = {path: _widenable(self._tree.modules[path]) for path in paths}
        return {(path, name): held[path][name] for path, name in self._half_dtypes if name in held.get(path, ())}

    def _widen(self, slot: Slot, tensor: Tensor) -> None:
        former = FormerMemory(tensor) if is_dense(tensor) and is_packed(tensor) else None
        tensor.data = tensor.data.float() if self._masters is None else self._masters.take(tensor, slot)
        if former is not None:
            self._former[tensor.untyped_storage()] = former
        self.retyped += isinstance(tensor, nn.Parameter)

    def _narrow(self, slot: Slot, tensor: Tensor, dtype: torch.dtype) -> None:
        if self._masters is not None:
            self._masters.offer(tensor, tensor.data, slot)
        narrow = tensor.data.to(dtype)
        former = self._former.pop(tensor.untyped_storage(), None)
        if former is not None and (held := former.if_held(narrow)) is not None:
            restore_values(held, narrow)
            narrow = held
        tensor.data = narrow
        self.retyped += isinstance(tensor, nn.Parameter)


def kept_wide(module: nn.Module) -> list[tuple[Tensor, torch.dtype]]:
    """Return the module's tensors that a pin holds in fp32, each with the dtype that it would have otherwise."""
    wide = {name: tensor for name, tensor in _widenable(module).items() if tensor.dtype == torch.float32}
    dtypes = vars(module).get(_OWN_DTYPES)
    mode = mode_of(module)
    if dtypes is None and mode and mode.weights and (mode.kind in ("own", "all") or isinstance(module, NORMS)):
        dtypes = dict.fromkeys(wide, mode.weights)  # as in a copy that was made during a run
    return [(wide[name], dtype) for name, dtype in (dtypes or {}).items() if name in wide]


def narrow_for_good(module: nn.Module) -> None:
    with torch.inference_mode(False):
        for tensor, dtype in kept_wide(module):
            tensor.data = tensor.data.to(dtype)
    forget_dtypes(module)
    if isinstance(module, nn.RNNBase):
        module.flatten_parameters()


def forget_dtypes(module: nn.Module) -> None:
    vars(module).pop(_OWN_DTYPES, None)


def own_weights(module: nn.Module) -> list[Tensor]:
    """Return the weights whose dtype a pin overrides, without those of the module's children."""
    return [weight for weight in kinds.telling_weights(module) if kinds.kind_of(weight).can_pin]


def count(weights: Iterable[Tensor]) -> int:
    """Return how many numbers those of ``weights`` that can be pinned stand for. A tied one counts once."""
    distinct = {id(weight): weight for weight in weights}.values()
    return sum(kind.size(weight) for weight in distinct if (kind := kinds.kind_of(weight)).can_pin)


def half_modules(tree: ModuleTree, gathered: Mapping[str, torch.dtype]) -> dict[str, torch.dtype]:
    """Return the modules whose weights, their children's included, are all of one half-precision dtype."""
    dtypes: dict[str, set[torch.dtype]] = {}
    for path, module in tree.modules.items():
        is_norm = isinstance(module, NORMS)
        with_buffers = is_norm and not sharding.is_managed(module)
        tensors = _widenable(module).values() if with_buffers else own_weights(module)
        found = {gathered.get(path, tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
        mode = mode_of(module)
        if mode and mode.weights:  # an earlier pin may have widened them
            found = {mode.weights if dtype == torch.float32 else dtype for dtype in found}
        holders = [path] if is_norm or not found else [path, *ancestors(path)]
        for holder in holders:
            dtypes.setdefault(holder, set()).update(found)
    return {path: dtype for path, held in dtypes.items() if (dtype := sole_half_dtype(held))}


def sole_half_dtype(dtypes: set[torch.dtype]) -> torch.dtype | None:
    return next((dtype for dtype in HALF_DTYPES if dtypes == {dtype}), None)


def _widenable(module: nn.Module) -> dict[str, Tensor]:
    """Return what a pin widens for as long as it lasts. Sharded weights are widened at each call instead."""
    weights = {} if private_fsdp.is_under_fsdp(module) else private_tensors.own_parameters(module)
    held = {**weights, **private_tensors.own_buffers(module)}
    return {
        name: tensor for name, tensor in held.items() if tensor is not None and kinds.kind_of(tensor).is_widened(tensor)
    }
