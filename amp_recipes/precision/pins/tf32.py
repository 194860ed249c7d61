"""Keep fp32 products out of TF32, which has fp16's mantissa, and out of bf16.

torch has two sets of switches for that. Kernels follow the new one, ``fp32_precision``; but the getters of the old one,
which ``cudnn.flags`` and Inductor call, raise unless the two agree. So both are set.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch

from amp_recipes.torch_hooks.process_settings import ProcessSetting

_ROUNDING = ("tf32", "bf16")
_SWITCHES = ProcessSetting()


def _switches(device: str) -> list[Any]:
    backends: Any = torch.backends
    # cuDNN's are on by default, even where there is no cuDNN.
    cudnn = [backends.cudnn.conv, backends.cudnn.rnn] if device == "cuda" else []
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn, *cudnn]


def allows_tf32(device: str) -> bool:
    return any(switch.fp32_precision in _ROUNDING for switch in _switches(device))


def without_tf32(device: str) -> AbstractContextManager[None]:
    """The switches are the process's, so this reaches backward's threads. Enter it outside of compiled code."""
    return _SWITCHES.changed_by(_switched_off(device))


@contextmanager
def _switched_off(device: str) -> Iterator[None]:
    with ExitStack() as stack:
        if allows_tf32(device):
            for switch in _switches(device):
                stack.callback(_restore, switch, switch.fp32_precision)
            with suppress(RuntimeError):  # the two sets disagree already
                if (precision := torch.get_float32_matmul_precision()) != "highest":
                    stack.callback(torch.set_float32_matmul_precision, precision)
                    torch.set_float32_matmul_precision("highest")
            with suppress(RuntimeError):
                if device == "cuda" and torch.backends.cudnn.allow_tf32:
                    torch.backends.cudnn.allow_tf32 = False
                    stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            for switch in _switches(device):
                if switch.fp32_precision in _ROUNDING:
                    switch.fp32_precision = "ieee"
        yield


def _restore(switch: Any, precision: str) -> None:
    """A switch that is ``"none"`` shows its parent's value, and should go on following it."""
    switch.fp32_precision = "none"
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision
