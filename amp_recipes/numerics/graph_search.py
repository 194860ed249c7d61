"""Locate a fault that does not repeat, from the tensors that the failed attempt saved for its backward pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.autograd.graph import Node

from amp_recipes.numerics import finite, torch_private

_MOST_SUSPECTS = 32
_RESHAPING = ("View", "Reshape", "ToCopy", "Clone", "Transpose", "Permute", "Expand", "Squeeze", "Unsqueeze", "TBack")

NodeKey = tuple[str, int]  # a node's name, and how many of that name came before it: the same in a replay


@dataclass(frozen=True)
class Suspect:
    """A node whose result was not finite."""

    key: NodeKey
    value: str
    extent: str  # how much of which tensor
    position: int  # of the node, in the forward pass


def _nodes(results: Iterable[Tensor]) -> dict[Node, NodeKey]:
    """The graph behind ``results``, in the order of the forward pass."""
    found: set[Node] = set()
    pending = [result.grad_fn for result in results]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    counts: Counter[str] = Counter()
    keys = {}
    for node in sorted(found, key=torch_private.sequence_number):
        keys[node] = (node.name(), counts[node.name()])
        counts[node.name()] += 1
    return keys


def _maker(node: Node) -> Node:
    """Go back past the ops that only rearrange values."""
    while node.name().removeprefix("Unsafe").startswith(_RESHAPING):
        parent = node.next_functions[0][0]
        if parent is None or hasattr(parent, "variable"):
            break
        node = parent
    return node


def find_suspects(results: Sequence[Tensor]) -> tuple[Suspect, ...]:
    """The earliest nodes with a non-finite result. Some may be innocent: a healthy replay has those too."""
    keys = _nodes(results)
    found: dict[Node, Suspect] = {}
    held = ((node, tensor) for node in keys for tensor in torch_private.saved_tensors(node))
    for reader, tensor in (*[(r.grad_fn, r) for r in results if r.grad_fn is not None], *held):
        maker = _maker(tensor.grad_fn) if tensor.grad_fn in keys else reader
        if maker not in found and (kinds := finite.non_finite_kinds(tensor)):
            values = finite.real_values(tensor)
            assert values is not None
            extent = f"{int((~values.isfinite()).sum())} of the {'x'.join(map(str, values.shape)) or 1} values"
            found[maker] = Suspect(keys[maker], finite.worst(kinds), extent, list(keys).index(maker))
            if len(found) == _MOST_SUSPECTS:
                break
    return tuple(found[node] for node in keys if node in found)


def first_cleared(suspects: Sequence[Suspect], results: Sequence[Tensor]) -> tuple[Suspect, Node] | None:
    """The first of ``suspects`` that is finite in a healthy replay with these ``results``, and its node there."""
    innocent = {(suspect.key, suspect.value, suspect.extent) for suspect in find_suspects(results)}
    nodes = {key: node for node, key in _nodes(results).items()}
    for suspect in suspects:
        if (suspect.key, suspect.value, suspect.extent) not in innocent and suspect.key in nodes:
            return suspect, nodes[suspect.key]
    return None
