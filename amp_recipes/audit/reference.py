"""Run each op of a step a second time in fp32, to see where the two part.

Only torch's ops run twice, never the model's code, so nothing draws again, counts twice or takes another branch. An
error is local, since a value that is off when it passes from one module to another counts as exact from there on.
"""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from amp_recipes.audit.errors import SELECTING
from amp_recipes.audit.float8 import comparing_float8
from amp_recipes.audit.pieces import Piece, in_fp32, piece_of
from amp_recipes.audit.store import CopyStore, Original
from amp_recipes.audit.suspects import Inputs, Rerun, Suspects
from amp_recipes.numerics import ops
from amp_recipes.numerics.finite import FLOAT8_DTYPES, HALF_DTYPES
from amp_recipes.numerics.module_tree import ModuleTree
from amp_recipes.numerics.ops import Call
from amp_recipes.numerics.slicing import sample
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.tracing.origin import Site
from amp_recipes.tracing.suspect import Comparison, Suspect, error_limit

_PURE = ("aten", "torchvision")  # other libraries' ops may have effects that they do not declare
_HANDED_ON = 0.2  # of the limit: a smaller error is followed into the next module, which may magnify it
# Their gradient comes from their result, which next to 1 has no digits left for it.
_SATURATING = ("sigmoid", "sigmoid_", "tanh", "tanh_")
_NEXT_TO_ONE = 0.98
# The elements of a tensor that is copied whole. Autograd keeps activations until the step's peak, so they get less
# room than tables of positions and the like.
_ACTIVATION = 2**14
_TABLE = 2**17
_MOST = 2**24
_COPIES = 3  # of that size, at a time


class Fp32Reference:
    """Keeps fp32 values beside the real ones. The tracer shows it every op.

    Attributes:
        errors: The largest error on each line.
    """

    def __init__(self, originals: Iterable[Original], comparison: Comparison) -> None:
        self._comparison = comparison
        self._suspects = Suspects(comparison)
        self.errors = self._suspects.errors
        self._in_float8: dict[str, Suspect] = {}
        self._weights: dict[int, int] = {}
        self._whole = sys.maxsize if comparison.mending else _ACTIVATION
        self._store = CopyStore(originals if comparison.forward and not comparison.nudging else ())
        self._written: Rerun | None = None

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        return (*self._in_float8.values(), *self._suspects.local())

    def comparing_layers(self, tree: ModuleTree) -> AbstractContextManager[None]:
        """A float8 layer is compared as a whole, and not in the trials that look into another suspect."""
        return comparing_float8(tree, self._in_float8) if self._comparison == Comparison() else nullcontext()

    def before_writing(self, call: Call, site: Site, written: Sequence[Tensor]) -> None:
        """Run an op that works in place in fp32 first, on a copy, while its input is still there."""
        self._written = None
        if len(written) == 1 and written[0].is_floating_point() and self._is_compared(call, site):
            inputs = self._inputs(call, site)
            if self._needs_rerun(call, site, inputs, written[0]):
                self._written = self._run(call, site, written[0], 0, inputs, in_place=True)
        for tensor in written:
            self._store.drop(tensor)

    def follow(self, call: Call, site: Site, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Judge an op that has ``made`` new tensors, or ``written`` to old ones, or returned a view."""
        if site.op == "accumulate_grad":
            self._hand_on(call.args)
        elif written and self._written is not None:
            self._judge_numbers(self._written)
        elif made and not written and self._is_compared(call, site):
            inputs = self._inputs(call, site)
            if self._needs_rerun(call, site, inputs, made[0]):
                self._compare(call.with_fixed_dropout(), site, made, inputs)
        self._written = None
        self._store.end_op(room=_COPIES * self._most_for(call))
        for weight in call.args:  # a larger model has room for larger copies
            if isinstance(weight, nn.Parameter) and id(weight) not in self._weights:
                self._weights[id(weight)] = weight.numel()
                self._whole = max(self._whole, min(sum(self._weights.values()) // 64, _MOST))

    def end_pass(self, results: Iterable[Tensor]) -> None:
        """Note the errors that reached the forward pass's ``results``, and free the memory for the backward pass."""
        self._hand_on(results)
        self._store.end_forward()

    def _hand_on(self, results: Iterable[Tensor]) -> None:
        for result in ops.dense_tensors(results):
            if (copy := self._store.get(result)) is not None:
                self._suspects.hand_on(copy, is_score=True)

    def _is_compared(self, call: Call, site: Site) -> bool:
        if not _in_backward():
            return self._comparison.forward or call.name in _SATURATING
        recomputes = site.in_backward and torch.is_grad_enabled()  # a checkpoint's forward pass was compared already
        return self._comparison.backward and not recomputes and site.op != "accumulate_grad"

    def _most_for(self, call: Call) -> int:
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in ops.dense_tensors(call.args))
        return self._whole if trains or _in_backward() else max(self._whole, _TABLE)

    def _inputs(self, call: Call, site: Site) -> Inputs:
        """Return the op's inputs that have fp32 copies. Those that bring an error from another module lose theirs."""
        mending = self._comparison.mending
        found = []
        for tensor in ops.dense_tensors([*call.args, *call.kwargs.values()]):
            if (copy := self._store.get(tensor)) is None:
                continue
            if mending:  # gradients are mended only where they go wrong, or the whole model's noise would count
                ends = _in_backward() and site.module not in mending and not copy.for_backward
            else:
                arrives = copy.maker not in (None, site.module)
                ends = arrives and copy.error > _HANDED_ON * error_limit(copy.sources.dtype)
            if ends:
                self._suspects.hand_on(copy, is_score=tensor.numel() == 1)
                self._store.drop(tensor)
            else:
                found.append((tensor, copy))
        return found

    def _needs_rerun(self, call: Call, site: Site, inputs: Inputs, result: Tensor) -> bool:
        comparison = self._comparison
        if comparison.nudging:
            is_source = result.dtype == torch.float32 and site.module in comparison.nudging
        else:
            is_source = result.dtype in HALF_DTYPES and (not comparison.mending or site.module in comparison.mending)
        if not (inputs or is_source) or result.dtype in FLOAT8_DTYPES:
            return False
        pure = getattr(call.op, "namespace", None) in _PURE and call.name not in ops.UNINITIALISED
        return pure and (call.name == "native_dropout" or not call.draws_at_random())

    def _run(
        self, call: Call, site: Site, result: Tensor, index: int, inputs: Inputs, *, in_place: bool = False
    ) -> Rerun | None:
        """Compute ``result``, the call's ``index``-th, in fp32: all of it or a piece. Return None if that cannot be."""
        copies = {tensor.untyped_storage(): copy for tensor, copy in inputs}
        used: Inputs = []

        def has_copy(tensor: Tensor) -> bool:
            copy = copies.get(tensor.untyped_storage())
            return copy is not None and copy.dtype == tensor.dtype and copy.covers(tensor)

        def real_values(tensor: Tensor) -> Tensor:
            is_written = in_place and tensor.untyped_storage() is result.untyped_storage()
            return tensor.detach().to(torch.float32 if tensor.dtype in HALF_DTYPES else tensor.dtype, copy=is_written)

        def true_values(tensor: Tensor) -> Tensor:
            if not has_copy(tensor):
                return real_values(tensor)
            copy = copies[tensor.untyped_storage()]
            used.append((tensor, copy))
            return copy.view(tensor).clone() if in_place else copy.view(tensor)

        if not result.numel() or result.is_complex():
            return None
        most = self._most_for(call)
        piece = piece_of(call, result, index, most, has_copy)
        if piece is None or (_in_backward() and _largest_part(call, piece) > _COPIES * most):
            return None  # a backward pass begins at the step's peak
        if (true := in_fp32(call, piece, index, true_values)) is None:
            return None
        if true.result.shape != piece.result.shape and piece.result is not result:
            return None
        unrounded = in_fp32(call, piece, index, real_values) if self._comparison.blames else None
        return Rerun(
            call.name, site, _in_backward(), piece.result, true.result, true.named, used, unrounded and unrounded.result
        )

    def _compare(self, call: Call, site: Site, made: Sequence[Tensor], inputs: Inputs) -> None:
        """Judge the op's first result, and the indices of a choice. Other results are for the backward pass."""
        chooses = call.name in SELECTING and not made[-1].is_floating_point()
        for result in (made[0], made[-1]) if chooses and len(made) > 1 else made[:1]:
            index = call.index_of(result)
            if index is None or (rerun := self._run(call, site, result, index, inputs)) is None:
                continue
            if result.is_floating_point():
                self._judge_numbers(rerun)
            elif rerun.inputs:
                self._suspects.judge_decisions(rerun)

    def _judge_numbers(self, rerun: Rerun) -> None:
        if (copy := self._suspects.judge_numbers(rerun)) is None:
            return
        if rerun.op in _SATURATING and self._comparison.backward:
            copy.for_backward = bool((sample(copy.values).abs() > _NEXT_TO_ONE).float().mean() > 1 / 4)
        self._store.put(rerun.result, copy)


def _in_backward() -> bool:
    return private_autograd.running_node() is not None


def _largest_part(call: Call, piece: Piece) -> int:
    """Count the elements of the largest input that was cut. That of a convolution is still a whole image."""
    parts = ((part, call.named.get(name)) for name, part in piece.named.items() if isinstance(part, Tensor))
    return max((part.numel() for part, whole in parts if whole is not None and part.shape != whole.shape), default=0)
