"""Watch every op of a step, to follow each non-finite value from the op that made it to wherever it ends up."""

import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from amp_recipes.numerics import finite, ops
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.torch_hooks import private_autograd, private_fsdp, private_ops
from amp_recipes.torch_hooks.patching import assigned
from amp_recipes.tracing.budget import Budget
from amp_recipes.tracing.meter import Meter
from amp_recipes.tracing.origin import Site
from amp_recipes.tracing.output_watch import watching_calls
from amp_recipes.tracing.recomputation import TracedCall
from amp_recipes.tracing.sites import Sites
from amp_recipes.tracing.suspect import Line, Suspect
from amp_recipes.tracing.taints import Taints

_LOGSUMEXP = ("logsumexp", "softmax_lse", "lse")  # attention kernels pad it with inf
_CASTS = ("_to_copy", "to")


class Reference(Protocol):
    """Is shown each op, to compare its result with fp32's."""

    errors: dict[Line, float]

    @property
    def suspects(self) -> tuple[Suspect, ...]: ...

    def comparing_layers(self, tree: ModuleTree) -> AbstractContextManager[None]: ...

    def before_writing(self, call: ops.Call, site: Site, written: Sequence[Tensor]) -> None: ...

    def follow(self, call: ops.Call, site: Site, made: Sequence[Tensor], written: Sequence[Tensor]) -> None: ...

    def end_pass(self, results: Iterable[Tensor]) -> None: ...


class Tracer(private_ops.OpObserver):
    """A dispatch mode that shows each op to the ``taints``, the ``meter`` and the ``reference``. It changes no value.

    Its own tensors are small beside the op's. What it has no memory for is left unmeasured.

    Attributes:
        saw_graph: Whether autograd recorded any op but a cast, which autocast may record even under ``no_grad``.
        budget: None unless long loops are only sampled.
        seconds: The time that its own work has taken.
    """

    def __init__(
        self,
        tree: ModuleTree,
        fields: Mapping[str, Tensor],
        meter: Meter,
        reference: Reference | None = None,
        *,
        samples_loops: bool = False,
    ) -> None:
        super().__init__()
        self.sites = Sites(tree)
        self.meter = meter
        self.reference = reference
        itself = weakref.proxy(self)  # a cycle would keep an audit's tensors until Python's collector runs
        self.budget = Budget(tree, lambda: itself.set_aside()) if samples_loops else None
        self.seconds = 0.0
        self.taints = Taints(tree, fields, self.sites)
        self.tree = tree
        self._paused = False
        self.saw_graph = False

    def paused(self) -> AbstractContextManager[None]:
        return assigned(self, _paused=True)

    def watching_modules(self) -> AbstractContextManager[None]:
        """Also look at what modules take and return, which tells in which of them an unseen kernel ran."""
        return watching_calls(self.tree, self._at_border)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or private_fsdp.begins_gather(op):
            return self.run(op, args, kwargs)
        is_spared = self.budget is not None and private_ops.is_view(op)  # it computes nothing
        if is_spared and not torch.is_grad_enabled() and private_autograd.running_node() is None:
            return self.run(op, args, kwargs)
        call = TracedCall(op, args, kwargs)
        call.site = self.sites.here(call.name)
        if is_spared and call.site.op != "accumulate_grad":
            return self.run(op, args, kwargs)
        if self.budget is not None and not self.budget.allows(call.site):
            return self.run(op, args, kwargs)
        arguments = list(ops.dense_tensors([*args, *kwargs.values()]))
        if private_ops.is_collective(op):
            _memory_permitting(self.taints.note_collective, arguments, call.site)
            return self.run(op, args, kwargs)
        if call.name == "copy_" and self.taints.delivers(arguments):
            return self.run(op, args, kwargs)
        if not self.saw_graph and call.name not in _CASTS and torch.is_grad_enabled():
            self.saw_graph = any(tensor.requires_grad for tensor in arguments)
        self.seconds -= time.perf_counter()
        try:
            self._follow(call, arguments)
        finally:
            self.seconds += time.perf_counter()
        return call.returned

    def _follow(self, call: TracedCall, arguments: list[Tensor]) -> None:
        """Run ``call``, and look at what it reads and writes."""
        name = call.name
        written = ops.written_tensors(call.op, call.args, call.kwargs)
        statistics = ops.running_statistics(name, call.args)
        unread = statistics + written if name in ops.OVERWRITING or not name.endswith("_") else []
        if ops.is_attention(name):
            unread += [call.named[key] for key in _LOGSUMEXP if key in call.named]
        reads = Counter(map(id, arguments)) - Counter(map(id, unread))  # `exp(x, out=x)` does read its x
        call.inputs = [t for t in arguments if t.is_floating_point() and id(t) in reads and t is not call.packed]
        if written:
            with private_ops.without_modes():
                _memory_permitting(call.before_writing, written)
                if self.reference is not None:
                    _memory_permitting(self.reference.before_writing, call, call.site, written)
        try:
            start = time.perf_counter()
            call.returned = self.run(call.op, call.args, call.kwargs)
            self.seconds -= time.perf_counter() - start
        except Exception as error:
            _memory_permitting(self.taints.note_error, call, error)
            raise
        with private_ops.without_modes():
            self._look_at_results(call, arguments, written, statistics)

    def _look_at_results(
        self, call: TracedCall, arguments: list[Tensor], written: list[Tensor], statistics: list[Tensor]
    ) -> None:
        name = call.name
        _memory_permitting(self.taints.note_reading, call)
        read = {id(tensor.untyped_storage()) for tensor in arguments}
        made = [t for t in ops.dense_tensors([call.returned]) if id(t.untyped_storage()) not in read]
        if self.reference is not None:
            _memory_permitting(self.reference.follow, call, call.site, made, written)
        if name == "lift_fresh":  # the op by which torch.tensor and from_numpy hand over their result
            made = arguments
            call.inputs = []
        if name in _CASTS and self.taints.copies_bad_field(call, made):
            return
        if name in ops.UNINITIALISED:  # in a backward pass the site names the forward op
            return self.taints.note_made(made, replace(call.site, op=name))
        self.taints.note_made(made, call.site)
        if ops.is_attention(name) and "backward" not in name and "bwd" not in name:
            made[1:] = [tensor for tensor in made[1:] if tensor.dtype != torch.float32]  # all but the logsumexp
        for position, output in enumerate((made or written) + statistics):
            floating = output.is_floating_point() or output.is_complex()
            if floating and not _memory_permitting(self._look_at, output, position, call):
                self.taints.note_unmeasured(call, output)

    def _look_at(self, output: Tensor, position: int, call: TracedCall) -> None:
        low, high = finite.extremes(output)
        backward = private_autograd.running_node() is not None
        _memory_permitting(self.meter.note, call.site, output, low, high, backward=backward)
        if not (math.isfinite(low) and math.isfinite(high)):
            return self.taints.note_non_finite(call, output)
        self.taints.note_finite(output)
        if backward and position == 0:
            _memory_permitting(self.meter.count_underflow, call, output)

    def _at_border(self, path: str, tensors: list[Tensor], returning: bool) -> None:
        if not self._paused:
            with self.paused():
                _memory_permitting(self.taints.note_border, path, list(ops.dense_tensors(tensors)), returning)


def _memory_permitting(work: Callable[..., None], *args: Any, **kwargs: Any) -> bool:
    """Do some of the tracer's own work, and say whether there was memory for it."""
    try:
        work(*args, **kwargs)
    except (RuntimeError, MemoryError) as error:
        if not ops.is_out_of_memory(error):
            raise
        return False
    return True


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    if tracer is None:
        yield
        return
    budget = closing(tracer.budget) if tracer.budget else nullcontext()
    layers = tracer.reference.comparing_layers(tracer.tree) if tracer.reference else nullcontext()
    # Sequence numbers count by thread, and on an accelerator backward has threads of its own.
    with torch.autograd.set_multithreading_enabled(False), tracer, budget, layers:
        yield
