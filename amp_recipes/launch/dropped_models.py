"""Free the models that a program has dropped. Each is in a cycle with its guard, which only Python's collector ends."""

import gc
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from amp_recipes.launch.models import LaunchedModel
from amp_recipes.launch.patches import wrap_method

_WORTH_A_COLLECTION = 2**22  # weights


class DroppedModels:
    """Collects where a program asks for memory or gives it back, if a large model has lost a reference."""

    def __init__(self, stack: ExitStack, models: Callable[[], Iterable[LaunchedModel]]) -> None:
        self._models = models
        self._fewest_references: WeakKeyDictionary[LaunchedModel, int] = WeakKeyDictionary()
        for module in (torch.cuda, torch.mps, torch.accelerator):
            wrap_method(stack, module, "empty_cache", self._collect_first)
        for name in ("to", "cuda"):
            wrap_method(stack, nn.Module, name, self._collect_first)

    def collect(self) -> None:
        if self._any_lost_a_reference():
            gc.collect()

    def _any_lost_a_reference(self) -> bool:
        """A collection takes a tenth of a second or more, and some loops empty the cache at every step."""
        counts = {model: sys.getrefcount(model.root) for model in self._models() if model.size >= _WORTH_A_COLLECTION}
        fewest = self._fewest_references
        lower = {model: count for model, count in counts.items() if model not in fewest or count < fewest[model]}
        fewest.update(lower)
        return bool(lower)

    def _collect_first(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.collect()
        return original(*args, **kwargs)
