"""Keep an audit short: of a long generation or an unrolled loop, it traces only some of the rounds."""

import bisect
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.tracing.origin import Site

# A small loop is followed for hundreds of rounds, since its error may build up from one to the next.
_OPS_A_LOOP = 512
_OPS_A_LINE = 512
_FEW = 8  # ops of one line; more show a loop


@dataclass
class _Call:
    """A running call of a module, and the calls that it has made in turn, by module and line.

    Attributes:
        skips_round: Whether its latest call was left out, and with it the rest of that round of its loop.
    """

    key: Hashable = None
    ops_before: int = 0
    skips_round: bool = False
    rounds: Counter[Hashable] = field(default_factory=Counter)
    ops: Counter[Hashable] = field(default_factory=Counter)


class Budget:
    """Once the calls of one module from one line have taken many ops, it allows only the 4th, the 16th and so on.

    Args:
        set_aside: Returns a context without the tracer, in which a call costs no more than it would unaudited.
    """

    def __init__(self, tree: ModuleTree, set_aside: Callable[[], AbstractContextManager[Any]]) -> None:
        self._tree = tree
        self._set_aside = set_aside
        self._thread = threading.get_ident()
        self._ops = 0
        self._by_site: Counter[tuple[Site, bool]] = Counter()
        self._hooks: list[RemovableHandle] = []
        self._calls = [_Call()]
        self._depth = 0  # of the calls inside one that is left out
        self._aside = ExitStack()
        self._edges: list[int] = []  # the sequence numbers at which the nodes of such a call begin and end

    def allows(self, site: Site) -> bool:
        """Count an op, and return whether to follow it."""
        backward = private_autograd.running_node() is not None
        key = site, backward
        self._ops += 1
        self._by_site[key] += 1
        if self._by_site[key] <= _FEW:
            return True
        if not self._hooks and self._ops > _OPS_A_LOOP:  # no sooner, since hooks have compiled code compiled anew
            self._hooks = [
                nn.modules.module.register_module_forward_pre_hook(self._enter),
                nn.modules.module.register_module_forward_hook(self._leave, always_call=True),
            ]
        return self._by_site[key] <= _OPS_A_LINE and (backward or not self._calls[-1].skips_round)

    def left_out(self, node: Node) -> bool:
        return bisect.bisect_right(self._edges, private_autograd.sequence_number(node)) % 2 == 1

    def close(self) -> None:
        self._aside.close()
        for hook in self._hooks:
            hook.remove()

    def _counts_call(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return threading.get_ident() == self._thread and private_autograd.running_node() is None

    def _enter(self, module: nn.Module, _: Any) -> None:
        if not self._counts_call():
            return
        if self._depth:
            self._depth += 1
            return
        caller = self._calls[-1]
        key = id(module), self._tree.locate(traceback.walk_stack(sys._getframe(1)))[1]
        caller.rounds[key] += 1
        rounds = caller.rounds[key]
        caller.skips_round = rounds > 2 and caller.ops[key] >= _OPS_A_LOOP and not _is_power_of_four(rounds)
        if caller.skips_round:
            self._depth = 1
            self._edges.append(private_autograd.next_sequence_number())
            self._aside.enter_context(self._set_aside())
        else:
            self._calls.append(_Call(key, self._ops))

    def _leave(self, *_: Any) -> None:
        if not self._counts_call():
            return
        if self._depth:
            self._depth -= 1
            if not self._depth:
                self._edges.append(private_autograd.next_sequence_number())
                self._aside.close()
        elif len(self._calls) > 1:  # or it began before the hooks
            call = self._calls.pop()
            self._calls[-1].ops[call.key] += self._ops - call.ops_before


def _is_power_of_four(number: int) -> bool:
    return number.bit_count() == 1 and number.bit_length() % 2 == 1
