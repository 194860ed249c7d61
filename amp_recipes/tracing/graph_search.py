"""Locate a fault that does not repeat, from the failed attempt's saved tensors and its bad gradients."""

import functools
import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from amp_recipes.numerics import finite, ops
from amp_recipes.numerics.autograd_graph import leaf_of, nodes_behind
from amp_recipes.torch_hooks import private_autograd, private_deepspeed

_MOST_SUSPECTS = 32
_RESHAPING = ("View", "Reshape", "ToCopy", "Clone", "Transpose", "Permute", "Expand", "Squeeze", "Unsqueeze", "TBack")

NodeKey = tuple[str, int]  # a node's name, and how many of that name came before it: the same in a replay


@dataclass(frozen=True)
class BadNode:
    """A node whose result, or in the backward pass whose gradient, was not finite."""

    key: NodeKey
    value: str
    extent: str  # how much of which tensor
    position: int  # of the node, in the forward pass


def _nodes(results: Iterable[Tensor]) -> dict[Node, NodeKey]:
    """Return the graph behind ``results``, in the order of the forward pass."""
    found = (node for node in nodes_behind(results) if leaf_of(node) is None)
    counts: Counter[str] = Counter()
    keys = {}
    for node in sorted(found, key=private_autograd.sequence_number):
        keys[node] = (node.name(), counts[node.name()])
        counts[node.name()] += 1
    return keys


def _only_rearranges(node: Node) -> bool:
    return node.name().removeprefix("Unsafe").startswith((*_RESHAPING, *private_deepspeed.PASSING_NODES))


def _maker(node: Node) -> Node:
    while _only_rearranges(node):
        parent = node.next_functions[0][0]
        if parent is None or leaf_of(parent) is not None:
            break
        node = parent
    return node


def _saved(nodes: Iterable[Node]) -> Iterator[tuple[Node, Tensor]]:
    for node in nodes:
        for tensor in private_autograd.saved_tensors(node):
            if finite.is_dense(tensor) and not tensor.untyped_storage().nbytes():
                continue  # a weight that FSDP has freed until the backward pass
            # The 2.0 of `x * 2.0` is saved as a tensor that turns back into a number under a dispatch mode.
            if tensor.dim() or tensor.grad_fn is not None or tensor.dtype not in (torch.float64, torch.complex128):
                yield node, tensor


def find_suspects(results: Sequence[Tensor]) -> tuple[BadNode, ...]:
    """Return the earliest nodes with a non-finite result. Some may be harmless: a healthy replay has those too."""
    keys = _nodes(results)
    found: dict[Node, BadNode] = {}
    for reader, tensor in (*[(r.grad_fn, r) for r in results if r.grad_fn is not None], *_saved(keys)):
        maker = _maker(tensor.grad_fn) if tensor.grad_fn in keys else reader
        if maker not in found and (kinds := finite.non_finite_kinds(tensor)):
            if "NaN" not in kinds and not tensor.requires_grad and ops.is_attention(reader.name()):
                continue  # its mask, or its logsumexp, which kernels pad with inf
            values = finite.real_values(tensor)
            assert values is not None
            extent = f"{finite.count_non_finite(values)} of the {'x'.join(map(str, values.shape)) or 1} values"
            found[maker] = BadNode(keys[maker], finite.worst(kinds), extent, list(keys).index(maker))
            if len(found) == _MOST_SUSPECTS:
                break
    return tuple(found[node] for node in keys if node in found)


def locate(
    suspects: Sequence[BadNode], bad_weights: Collection[int], results: Sequence[Tensor]
) -> tuple[BadNode, list[Node]] | None:
    """Return what a failed attempt showed, and the replay's nodes that could have done it, the likeliest first.

    Args:
        bad_weights: The ``id`` of each weight whose gradient the failed attempt corrupted.
        results: Those of the replay.
    """
    keys = _nodes(results)
    if suspects:
        harmless = {(each.key, each.value, each.extent) for each in find_suspects(results)}
        by_key = {key: node for node, key in keys.items()}
        for suspect in suspects:
            if (suspect.key, suspect.value, suspect.extent) not in harmless and suspect.key in by_key:
                return suspect, _back_to_kept_results(by_key[suspect.key], keys)
    elif bad_weights and (nodes := _leading_to(bad_weights, keys)):
        return BadNode(keys[nodes[0]], "NaN", "", list(keys).index(nodes[0])), nodes
    return None


def _back_to_kept_results(node: Node, keys: Collection[Node]) -> list[Node]:
    """Return ``node``, and those before it whose result autograd does not keep, so that nobody can vouch for it."""
    visited = {_maker(tensor.grad_fn) for _, tensor in _saved(keys) if tensor.grad_fn is not None}
    found = [node]
    for reader in found:
        for maker in (_maker(parent) for parent, _ in reader.next_functions if parent is not None and parent in keys):
            if maker not in visited and not _only_rearranges(maker):
                visited.add(maker)
                found.append(maker)
    return found


def _leading_to(weights: Collection[int], keys: Iterable[Node]) -> list[Node]:
    """Return the nodes with a gradient that flows into all of ``weights``, and into as few others as can be."""
    bits = {weight: 1 << position for position, weight in enumerate(weights)}  # a set of weights is an integer
    wanted = sum(bits.values())
    reached: dict[Node | None, int] = {}
    fitting: list[tuple[int, bool, Node]] = []
    for node in keys:  # in the order of the forward pass, so parents come first
        for parent, _ in node.next_functions:
            if (weight := leaf_of(parent)) is not None:
                reached[parent] = bits.setdefault(id(weight), 1 << len(bits))
        by_gradient = [reached.get(parent, 0) for parent, _ in node.next_functions]
        reached[node] = functools.reduce(operator.or_, by_gradient, 0)
        covering = [found.bit_count() for found in by_gradient if found & wanted == wanted]
        if reached[node] & wanted == wanted and not _only_rearranges(node):
            # One fault corrupts one of a node's gradients more readily than several.
            fitting.append((min(covering, default=reached[node].bit_count()), not covering, node))
    fewest = min((count for count, _, _ in fitting), default=0)
    return [node for count, _, node in sorted(fitting, key=lambda fit: fit[1]) if count == fewest]
