"""Watch the modules' outputs inside compiled code, with a hook that becomes a part of its graph."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp_recipes.torch_hooks import private_compile, private_dynamo, private_tensors

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class CompiledOutputs:
    """Keeps the highest value of compiled modules' outputs. It outlives the batches, or each would compile anew.

    The hook knows nothing of the module that it is on, so repeated blocks still share their compiled code. A replay,
    which runs eagerly, names the module.

    Attributes:
        peak: The highest value of the outputs so far, which passes NaN on.
    """

    peak: Tensor

    @contextmanager
    def watching(self, modules: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
        self.peak = torch.zeros((), dtype=torch.float32, device=device)
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(self._note))
            yield

    def _note(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if private_tensors.inside_function_transform():
            return
        if torch.compiler.is_compiling() and private_dynamo.is_tracing_subgraph():
            return
        if isinstance(output, dict):
            output = list(output.values())
        for part in output if isinstance(output, (list, tuple)) else [output]:
            if _is_plain(part) and part.numel() > 0:
                self.peak = torch.maximum(self.peak, part.detach().amax().to(self.peak))


def _is_plain(value: Any) -> bool:
    """Whether ``value`` is a dense tensor of ordinary floating-point numbers, in terms that Dynamo can trace."""
    return type(value) is Tensor and value.dtype in _DTYPES and value.layout == torch.strided and not value.is_nested


private_compile.never_compile_alone(CompiledOutputs._note)
