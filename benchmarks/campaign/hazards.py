"""Simulated mistakes in a module's own code. The arithmetic that then fails is real."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_GAP = 2.0**-14  # 1 - _GAP is 1 in fp16 and in bf16


def _gap(values: Tensor) -> Tensor:
    return 1 - (values * 0 + (1 - _GAP))


def _hidden_term(term: Tensor, values: Tensor) -> Tensor:
    """Add ``term`` to the gradient alone."""
    return values + (term - term.detach()).to(values.dtype)


HAZARDS: dict[str, Callable[[Tensor], Tensor]] = {
    "overflow": lambda values: values * 2.0**24 / 2.0**24,
    "gradient overflow": lambda values: _hidden_term(values / 2.0**40 * 2.0**40, values),
    "divisor rounds to 0": lambda values: values * _GAP / _gap(values),
    "root's argument rounds to 0": lambda values: values + _gap(values).sqrt(),
    "0 / 0": lambda values: values * 0 / torch.zeros_like(values),
    "log 0": lambda values: values + (values * 0).log().to(values.dtype),
    "root of 0": lambda values: values + (values * 0).sqrt(),
}
# By cause and phase. bf16 has fp32's range, so the overflows are fp16's alone.
FORMS = {
    ("precision", "forward"): ("overflow", "divisor rounds to 0"),
    ("precision", "backward"): ("gradient overflow", "root's argument rounds to 0"),
    ("math", "forward"): ("0 / 0", "log 0"),
    ("math", "backward"): ("root of 0",),
}


def add_hazard(module: nn.Module, form: str, is_due: Callable[[], bool]) -> None:
    """Make the hazard the last lines of ``module.forward``, for the calls at which ``is_due()``."""
    original: Any = type(module)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = original.forward(self, *args, **kwargs)
        if not is_due():
            return output
        return (HAZARDS[form](output[0]), *output[1:]) if isinstance(output, tuple) else HAZARDS[form](output)

    module.__class__ = type(original.__name__, (original,), {"forward": forward})
