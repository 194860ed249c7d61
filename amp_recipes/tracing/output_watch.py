"""Watch the modules' outputs where there are no gradients: the ``argmax`` of NaN logits looks like any other."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.numerics import finite
from amp_recipes.numerics.module_tree import ModuleTree, is_within
from amp_recipes.numerics.nested import tensors_in
from amp_recipes.torch_hooks import private_tensors
from amp_recipes.tracing.output_peaks import OutputPlan


@contextmanager
def watching_outputs(
    tree: ModuleTree, exempt: Collection[str], see: Callable[[str, Tensor], None], plan: OutputPlan | None = None
) -> Iterator[None]:
    """Call ``see(path, values)`` for each floating-point output of a module whose path is not in ``exempt``.

    Args:
        plan: For a run in which compiled code stays compiled. All its outputs are then seen as one, at the end.
    """

    def hook(module: nn.Module, inputs: Any, output: Any) -> None:
        path = tree.path_of(module)
        if path is None or path in exempt or private_tensors.inside_function_transform():
            return
        if type(module) is nn.Sequential:
            return  # it returns what its last layer returned
        for tensor in [output] if isinstance(output, Tensor) else tensors_in(output):
            if (values := finite.real_values(tensor)) is not None:
                see(path, values)

    if plan is None or not tree.compiled:
        # A global hook, unlike a module's, is not copied with the model and leaves the transformer's fast path on.
        with nn.modules.module.register_module_forward_hook(hook):
            yield
        return
    compiled = []
    with ExitStack() as hooks:
        for path, module in _hookable(tree, exempt).items():
            if any(is_within(path, part) for part in tree.compiled):
                compiled.append(module)
            else:
                hooks.enter_context(module.register_forward_hook(hook))
        hooks.enter_context(plan.compiled.watching(compiled, tree.device))
        yield
    see(tree.compiled[0], plan.compiled.peak.unsqueeze(0))


def _hookable(tree: ModuleTree, exempt: Collection[str]) -> dict[str, nn.Module]:
    """Return the modules to hook: no metric, nor any in a transformer's layer, whose fast path a hook turns off."""
    fused = [path for path, module in tree.modules.items() if isinstance(module, nn.TransformerEncoderLayer)]
    return {
        path: module
        for path, module in tree.modules.items()
        if path not in exempt
        and type(module) is not nn.Sequential
        and not isinstance(module, torch.jit.ScriptModule)
        and not private_tensors.metric_state_names(module)
        and not any(is_within(path, layer) for layer in fused)
    }


@contextmanager
def watching_calls(tree: ModuleTree, see: Callable[[str, list[Tensor], bool], None]) -> Iterator[None]:
    """Call ``see(path, tensors, returning)`` with what goes into and comes out of each module. For eager code."""

    def hook(module: nn.Module, inputs: Any, *output: Any) -> None:
        if (path := tree.path_of(module)) is not None and not private_tensors.inside_function_transform():
            see(path, tensors_in(output or inputs), bool(output))

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(hook), hooks.register_module_forward_hook(hook):
        yield
