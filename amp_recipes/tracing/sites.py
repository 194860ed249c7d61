"""Tell which module, op and line is running, in the backward pass too."""

import bisect
import functools
import sys
import traceback
from typing import Any

from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from amp_recipes.numerics.autograd_graph import leaf_of
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.tracing.origin import Site


class Sites:
    """Keeps the site of each forward op under the sequence number of its autograd node."""

    def __init__(self, tree: ModuleTree) -> None:
        self.last: dict[str | None, Site] = {}  # each module's latest op
        self._tree = tree
        self._numbers: list[int] = []
        self._sites: list[Site] = []

    def here(self, op: str) -> Site:
        """Return the site of the op that is being dispatched. Call it for every op."""
        module, source = self._tree.locate(traceback.walk_stack(sys._getframe(1)))
        node = private_autograd.running_node()
        if node is None:
            site = Site(module or "", op, source)
            self.last[module or ""] = site
        elif module is None and source is None:  # one of torch's own formulas
            site = self.of_node(node)
        else:  # a custom backward, a hook, or a checkpointed forward pass that is run again
            forward = self.of_node(node)
            site = Site(forward.module if module is None else module, op, source or forward.source, in_backward=True)
        # Autograd made this op's node just before it passed the op on.
        number = private_autograd.next_sequence_number() - 1
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._sites.append(site)
        return site

    def caller_of(self, path: str) -> Site:
        """Return the site of the code that is calling the module at ``path``."""
        module, source = self._tree.locate(traceback.walk_stack(sys._getframe(1)), beyond=path)
        return Site(module or "", None, source)

    @functools.cached_property
    def _owners(self) -> dict[int, str]:
        """The module of each weight, by ``id``; the first one if it is tied."""
        return {id(tensor): path for path, _, tensor in reversed(list(self._tree.named_state()))}

    def of_node(self, node: Node) -> Site:
        if (weight := leaf_of(node)) is not None:
            return Site(self._owners.get(id(weight), ""), "accumulate_grad")
        # A custom Function's node is made before its first op, which may make a later node, as a cached cast does.
        number = private_autograd.sequence_number(node)
        custom = isinstance(node, BackwardCFunction)
        index = bisect.bisect_left(self._numbers, number) if custom else bisect.bisect_right(self._numbers, number) - 1
        return self._sites[index] if 0 <= index < len(self._sites) else Site("", node.name())

    def of_error(self, error: BaseException) -> Site:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        module, source = self._tree.locate(frames)
        if module is None:  # a custom backward runs as a method of its node, and of no module
            # Only torch's own frames are read, since reading a frame's variables keeps them alive.
            torchs = (frame for frame, _ in frames if frame.f_globals.get("__name__") == BackwardCFunction.__module__)
            owners = (frame.f_locals.get("self") for frame in torchs)
            node: Any = next((owner for owner in owners if isinstance(owner, BackwardCFunction)), None)
            module = None if node is None else self.of_node(node).module
        return Site(module or "", type(error).__name__, source)
