"""Walk the autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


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
