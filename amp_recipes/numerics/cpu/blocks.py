"""Where the overrides of a CPU's arithmetic act: in the whole process, or in some blocks and their backward passes.

A kernel is registered for all threads, and registering takes long. So the kernels stay, and ask at each call.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from amp_recipes.torch_hooks import private_autograd
from amp_recipes.torch_hooks.kernel_overrides import SharedOverrides

_MOST_EDGES = 2**16  # two for each block; a graph that is older than these has long been freed


class _Blocks(threading.local):
    """Those of one thread. Autograd numbers a thread's nodes as they are made, so a block's nodes are a range."""

    def __init__(self) -> None:
        self.depth = 0
        self.edges: list[int] = []  # ascending: where a range begins, where it ends, and so on
        self.backward_ops = 0  # how often a backward pass was found to be in a block's node

    def add_range(self, start: int, end: int) -> None:
        if start == end:
            return
        del self.edges[(bisect_left(self.edges, start) + 1) // 2 * 2 :]  # the ranges inside this one
        self.edges += (start, end)
        if len(self.edges) > _MOST_EDGES:
            del self.edges[: _MOST_EDGES // 2]


_blocks = _Blocks()


@contextmanager
def block() -> Iterator[None]:
    """Make the installed overrides act on this thread's ops, and on the backward pass of those."""
    start = private_autograd.next_sequence_number()
    _blocks.depth += 1
    try:
        yield
    finally:
        _blocks.depth -= 1
        _blocks.add_range(start, private_autograd.next_sequence_number())


def in_block() -> bool:
    """Whether this thread runs a block, or the backward pass of one. That includes a checkpoint's recomputation."""
    if _blocks.depth:
        return True
    node = private_autograd.running_node()
    if node is None or bisect_right(_blocks.edges, private_autograd.sequence_number(node)) % 2 == 0:
        return False
    _blocks.backward_ops += 1
    return True


def _on_backward(call: private_autograd.BackwardCall) -> Any:
    """The nodes that a block's backward pass makes, for a reentrant checkpoint or a second derivative, are its too."""
    if in_block():
        with block():
            return call.run()
    start = private_autograd.next_sequence_number()
    ops_before = _blocks.backward_ops
    result = call.run()
    if _blocks.backward_ops != ops_before:
        _blocks.add_range(start, private_autograd.next_sequence_number())
    return result


FOLLOWING_BACKWARD = SharedOverrides(lambda: [private_autograd.intercepting_all_threads(_on_backward)])


class Overrides:
    """Kernels that ask :meth:`act_here`, and otherwise leave the call to torch.

    Attributes:
        installed: A re-entrant context, in which they act in each :func:`block`.
        everywhere: A re-entrant context, in which they act in the whole process.
    """

    def __init__(self, make: Callable[[], Iterable[Any]]) -> None:
        self.installed = SharedOverrides(make)
        self.everywhere = SharedOverrides(lambda: [self.installed])

    def act_here(self) -> bool:
        return self.everywhere.is_open or in_block()
