"""Run each op of a forward pass a second time in fp32, and note where the two part.

Only torch's ops run twice, never the model's code, so nothing draws again, counts twice or takes another branch. An
error is local, since a value that is off when it passes from one module to another counts as exact from there on.
"""

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_recipes.audit import errors
from amp_recipes.audit.pieces import in_fp32, piece_of
from amp_recipes.audit.store import CopyStore, Fp32Copy, Original
from amp_recipes.numerics import ops
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.ops import Call
from amp_recipes.tracing.origin import Site
from amp_recipes.tracing.suspect import Line, Sources, Suspect, error_limit

_PURE = ("aten", "torchvision")  # other libraries' ops may have effects that they do not declare
_SUMS = ("sum", "mean", "nansum", "nanmean")
_HANDED_ON = 0.2  # of the limit: a smaller error is followed into the next module, which may magnify it
_MOST_SOURCES = 6
# The elements of a tensor that is copied whole. Autograd keeps activations until the step's peak, so they get less
# room than tables of positions and the like.
_ACTIVATION = 2**14
_TABLE = 2**17
_MOST = 2**24

Inputs = list[tuple[Tensor, Fp32Copy]]


class _Rerun(NamedTuple):
    result: Tensor  # the piece of the real result that was computed again
    true: Tensor
    arguments: dict[str, Any]  # in fp32
    inputs: Inputs  # those whose fp32 copies went into it


class Fp32Reference:
    """Keeps fp32 values beside the real ones, and finds where they part. The tracer shows it every forward op.

    Args:
        mending: Modules whose roundings alone are followed. Any result that they put beyond the limit is then replaced
            by the true one, which shows what the step would give without them.

    Attributes:
        errors: The largest error on each line.
    """

    def __init__(self, originals: Iterable[Original] = (), mending: Collection[str] = ()) -> None:
        self.errors: dict[Line, float] = {}
        self._weights: dict[int, int] = {}
        self._whole = sys.maxsize if mending else _ACTIVATION
        self._store = CopyStore(originals)
        self._mending = mending
        self._suspects: dict[Line, Suspect] = {}
        self._written: _Rerun | None = None

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        return tuple(suspect for suspect in self._suspects.values() if suspect.is_local)

    def before_writing(self, call: Call, site: Site, written: Sequence[Tensor]) -> None:
        """Run an op that works in place in fp32 first, on a copy, while its input is still there."""
        self._written = None
        inputs = self._inputs(call, site)
        if len(written) == 1 and written[0].is_floating_point() and self._needs_rerun(call, site, inputs, written):
            self._written = self._run(call, written[0], 0, inputs, in_place=True)
        for tensor in written:
            self._store.drop(tensor)

    def follow(self, call: Call, site: Site, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Judge an op that has ``made`` new tensors, or ``written`` to old ones, or returned a view."""
        if written and self._written is not None:
            self._judge(call, site, self._written)
        elif made and not written:
            inputs = self._inputs(call, site)
            if self._needs_rerun(call, site, inputs, made[:1]):
                self._compare(call.with_fixed_dropout(), site, made, inputs)
        self._written = None
        self._store.end_op(room=3 * self._most_for(call))
        for weight in call.args:  # a larger model has room for larger copies
            if isinstance(weight, nn.Parameter) and id(weight) not in self._weights:
                self._weights[id(weight)] = weight.numel()
                self._whole = max(self._whole, min(sum(self._weights.values()) // 64, _MOST))

    def end_pass(self, results: Iterable[Tensor]) -> None:
        """Note the errors that reached the forward pass's ``results``, and free the memory for the backward pass."""
        for result in ops.dense_tensors(results):
            if (copy := self._store.get(result)) is not None:
                self._hand_on(copy)
        self._store.clear()

    def _most_for(self, call: Call) -> int:
        trains = any(tensor.requires_grad for tensor in ops.dense_tensors(call.args))
        return self._whole if trains and torch.is_grad_enabled() else max(self._whole, _TABLE)

    def _inputs(self, call: Call, site: Site) -> Inputs:
        found = []
        for tensor in ops.dense_tensors([*call.args, *call.kwargs.values()]):
            if (copy := self._store.get(tensor)) is None:
                continue
            arrives = copy.maker not in (None, site.module) and not self._mending
            if arrives and copy.error > _HANDED_ON * error_limit(copy.sources.dtype):
                self._hand_on(copy)
                self._store.drop(tensor)
            else:
                found.append((tensor, copy))
        return found

    def _hand_on(self, copy: Fp32Copy) -> None:
        if copy.suspect is not None:
            self._suspects[copy.suspect] = replace(self._suspects[copy.suspect], handed_on=True)

    def _needs_rerun(self, call: Call, site: Site, inputs: Inputs, results: Sequence[Tensor]) -> bool:
        rounds = any(result.dtype in HALF_DTYPES for result in results)
        if not inputs and not (rounds and (not self._mending or site.module in self._mending)):
            return False
        pure = getattr(call.op, "namespace", None) in _PURE and call.name not in ops.UNINITIALISED
        return pure and (call.name == "native_dropout" or not call.draws_at_random())

    def _run(self, call: Call, result: Tensor, index: int, inputs: Inputs, *, in_place: bool = False) -> _Rerun | None:
        """Compute ``result``, the call's ``index``-th, in fp32: all of it or a piece. Return None if that cannot be."""
        copies = {tensor.untyped_storage(): copy for tensor, copy in inputs}
        used: Inputs = []

        def has_copy(tensor: Tensor) -> bool:
            copy = copies.get(tensor.untyped_storage())
            return copy is not None and copy.dtype == tensor.dtype and copy.covers(tensor)

        def true_values(tensor: Tensor) -> Tensor:
            values = tensor.detach()
            storage = tensor.untyped_storage()
            if has_copy(tensor):
                used.append((tensor, copies[storage]))
                values = copies[storage].view(tensor)
            is_written = in_place and storage is result.untyped_storage()
            return values.to(torch.float32 if values.dtype in HALF_DTYPES else values.dtype, copy=is_written)

        if not result.numel() or result.is_complex():
            return None
        piece = piece_of(call, result, self._most_for(call), has_copy)
        true = piece and in_fp32(call, piece, index, true_values)
        return _Rerun(piece.result, true.result, true.named, used) if piece and true else None

    def _compare(self, call: Call, site: Site, made: Sequence[Tensor], inputs: Inputs) -> None:
        """Judge the op's first result, and the indices of a choice. Other results are for the backward pass."""
        chooses = call.name in errors.SELECTING and not made[-1].is_floating_point()
        for result in (made[0], made[-1]) if chooses and len(made) > 1 else made[:1]:
            index = call.index_of(result)
            if index is None or (rerun := self._run(call, result, index, inputs)) is None:
                continue
            ours, true, arguments, used = rerun
            if result.is_floating_point():
                self._judge(call, site, rerun)
            elif used and chooses:
                self._judge_decision(site, rerun, errors.wrong_choices(call.name, arguments, ours))
            elif used and call.name == "nms":
                self._judge_decision(site, rerun, errors.wrong_survivors(ours, true))
            elif used and (true.shape == ours.shape or ours is result):
                self._judge_decision(site, rerun, errors.wrong_entries(ours, true, arguments))

    def _judge(self, call: Call, site: Site, rerun: _Rerun) -> None:
        result, true, _, inputs = rerun
        rounds = result.dtype if result.dtype in HALF_DTYPES else None
        if true.shape != result.shape or not (inputs or rounds):
            return
        copy = Fp32Copy.of(result, true, _merged(inputs, site, rounds))
        if (error := copy.error) == 0:
            return
        copy.maker = site.module
        if error >= error_limit(copy.sources.dtype):
            copy.suspect = next((each.suspect for _, each in inputs if each.suspect), None)
            if copy.suspect is None:
                if call.name in _SUMS:
                    return  # a mean of values that straddle zero is noise in any precision
                # The op either magnifies what came before, or its own result does not fit.
                own = rounds is not None and copy.measure(result, rounded=True) < error / 2
                sources = copy.sources if own or not inputs else _merged(inputs, site, None)
                if not self._suspect(Suspect(site, error, sources), [] if call.name.endswith("_") else inputs):
                    return
                copy.suspect = site.line
            if self._mending:
                copy.real(result).copy_(copy.values)
        self._note(site, error)
        self._store.put(result, copy)

    def _judge_decision(self, site: Site, rerun: _Rerun, error: float) -> None:
        result, true, _, inputs = rerun
        self._note(site, error)
        if error < error_limit(torch.bfloat16):
            return
        for _, copy in inputs:
            self._hand_on(copy)
        if not any(copy.suspect for _, copy in inputs):
            self._suspect(Suspect(site, error, _merged(inputs, site, None), discrete=True, handed_on=True), inputs)
        if self._mending and true.shape == result.shape:
            result.copy_(true)

    def _suspect(self, suspect: Suspect, inputs: Inputs) -> bool:
        """Record ``suspect``. Return False if an input has changed unseen, as by a Triton kernel in place."""
        for tensor, copy in inputs:
            if copy.measure(tensor) > 2 * copy.error + 1e-6:
                return False
        known = self._suspects.setdefault(suspect.line, suspect)
        if known.error < suspect.error:
            self._suspects[suspect.line] = replace(suspect, handed_on=suspect.handed_on or known.handed_on)
        return True

    def _note(self, site: Site, error: float) -> None:
        self.errors[site.line] = max(self.errors.get(site.line, 0.0), error)


def _merged(inputs: Inputs, site: Site, rounds_to: torch.dtype | None) -> Sources:
    """Return the sources of ``inputs``, after those of an op at ``site`` if it rounds its result."""
    parts = [copy.sources for _, copy in sorted(inputs, key=lambda pair: -pair[1].error)]
    if rounds_to is not None:
        parts.insert(0, Sources(rounds_to, (site,)))
    by_module: dict[str | None, Site] = {}
    for depth in range(_MOST_SOURCES):
        for part in parts:
            if depth < len(part.sites):
                by_module.setdefault(part.sites[depth].module, part.sites[depth])
    fields = tuple(dict.fromkeys(name for part in parts for name in part.fields))
    return Sources(parts[0].dtype, tuple(by_module.values())[:_MOST_SOURCES], fields)
