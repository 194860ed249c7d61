"""Watch the modules' outputs where there are no gradients: the ``argmax`` of NaN logits looks like any other."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.numerics import finite, torch_private
from amp_recipes.numerics.module_tree import ModuleTree, is_within
from amp_recipes.numerics.nested import tensors_in


@contextmanager
def watching_outputs(tree: ModuleTree, exempt: Collection[str], see: Callable[[str, Tensor], None]) -> Iterator[None]:
    """Call ``see(path, values)`` for each floating-point output of a module whose path is not in ``exempt``."""

    def hook(module: nn.Module, inputs: Any, output: Any) -> None:
        path = tree.path_of(module)
        if path is None or path in exempt or torch_private.inside_function_transform():
            return
        if type(module) is nn.Sequential:
            return  # it returns what its last layer returned
        for tensor in [output] if isinstance(output, Tensor) else tensors_in(output):
            if (values := finite.real_values(tensor)) is not None:
                see(path, values)

    if tree.compiled:
        # A hook inside compiled code would break its graph.
        eager = [m for path, m in tree.modules.items() if not any(is_within(path, part) for part in tree.compiled)]
        handles = [m.register_forward_hook(hook) for m in eager if not isinstance(m, torch.jit.ScriptModule)]
    else:
        # A global hook, unlike a module's, is not copied with the model and leaves the transformer's fast path on.
        handles = [nn.modules.module.register_module_forward_hook(hook)]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def watching_calls(tree: ModuleTree, see: Callable[[str, list[Tensor], bool], None]) -> Iterator[None]:
    """Call ``see(path, tensors, returning)`` with what goes into and comes out of each module. For eager code."""

    def hook(module: nn.Module, inputs: Any, *output: Any) -> None:
        if (path := tree.path_of(module)) is not None and not torch_private.inside_function_transform():
            see(path, tensors_in(output or inputs), bool(output))

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(hook), hooks.register_module_forward_hook(hook):
        yield
