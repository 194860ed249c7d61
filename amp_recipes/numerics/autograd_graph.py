"""Walk the autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn


def nodes_behind(roots: Iterable[Tensor]) -> Iterator[Any]:
    """Yield each node that a backward pass from ``roots`` would reach, once."""
    pending: list[Any] = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def leaf_of(node: Any) -> Tensor | None:
    """Return the weight or input into whose ``.grad`` the node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def weights_behind(roots: Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters into which a backward pass from ``roots`` accumulates."""
    return [leaf for leaf in map(leaf_of, nodes_behind(roots)) if isinstance(leaf, nn.Parameter)]
