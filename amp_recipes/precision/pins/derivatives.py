"""Keep a pin's derivatives in fp32 when a backward pass begins under autocast, as an inner ``autograd.grad`` does.

Autocast would narrow the products of that pass. So the pin's nodes switch it off, which the engine undoes after each
node. They hand that duty on to the nodes behind them, and to those that they make for a higher derivative. An ordinary
backward pass, outside autocast, calls one hook for each of the pin's results and no more.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics.nested import tensors_in
from amp_recipes.precision.pins.regions import active_autocast
from amp_recipes.torch_hooks.private_autograd import running_node

_MARK = "amp_recipes.without_autocast"


def keep_from_autocast(result: Any) -> None:
    """Have every backward pass run without autocast from the tensors in ``result`` on."""
    _cover(tensor.grad_fn for tensor in tensors_in(result))


def _cover(nodes: Iterable[Any]) -> None:
    for node in nodes:
        if node is not None and node.next_functions and _MARK not in node.metadata:
            node.metadata[_MARK] = True
            node.register_prehook(_switch_off)


def _switch_off(_: Any) -> None:
    node: Any = running_node()
    if (autocast := active_autocast()) is None:
        return
    torch.set_autocast_enabled(autocast[0], False)
    _cover(behind for behind, _ in node.next_functions)
    if torch.is_grad_enabled():  # as with create_graph=True
        node.register_hook(_cover_made)


def _cover_made(made: tuple[Tensor | None, ...], _: Any) -> None:
    _cover(gradient.grad_fn for gradient in made if gradient is not None)
