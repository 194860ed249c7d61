"""Run each op of a forward pass a second time in fp32, and note where the two part.

Only torch's ops run twice, never the model's code, so nothing draws again, counts twice or takes another branch. An
error is local, since a value that is off when it passes from one module to another counts as exact from there on.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from amp_recipes.audit import errors
from amp_recipes.audit.store import Original, Shadow, ShadowStore
from amp_recipes.numerics import ops
from amp_recipes.numerics.finite import HALF_DTYPES
from amp_recipes.numerics.ops import Call
from amp_recipes.tracing.origin import Site
from amp_recipes.tracing.pieces import Piece, piece_of, run_in_fp32
from amp_recipes.tracing.suspect import Line, Sources, Suspect, error_limit

_PURE = ("aten", "torchvision")  # other libraries' ops may have effects that they do not declare
_SUMS = ("sum", "mean", "nansum", "nanmean")
_HANDED_ON = 0.2  # of the limit: a smaller error is followed into the next module, which may magnify it
_MOST_SOURCES = 6
# The elements of a tensor that is shadowed whole. Autograd keeps activations until the step's peak, so they get less
# room than tables of positions and the like.
_ACTIVATION = 2**14
_TABLE = 2**17
_MOST = 2**24

Inputs = list[tuple[Tensor, Shadow]]


class Shadows:
    """The tracer shows it every forward op.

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
        self._store = ShadowStore(originals)
        self._mending = mending
        self._suspects: dict[Line, Suspect] = {}
        self._written: tuple[Tensor, Tensor, Inputs] | None = None

    @property
    def suspects(self) -> tuple[Suspect, ...]:
        return tuple(suspect for suspect in self._suspects.values() if suspect.is_local)

    def before_writing(self, call: Call, site: Site, written: Sequence[Tensor]) -> None:
        """An op that works in place is shadowed first, on a copy, while its input is still there."""
        self._written, inputs = None, self._inputs(call, site)
        if len(written) == 1 and written[0].is_floating_point() and self._is_worth_it(call, site, inputs, written):
            ran = self._run(call, written[0], inputs, copied=written[0])
            if ran is not None and (true := ran[1].returned[0]).shape == ran[0].result.shape:
                self._written = ran[0].result, true, ran[2]
        for tensor in written:
            self._store.drop(tensor)

    def follow(self, call: Call, site: Site, made: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """The op has run. It has ``made`` new tensors, or ``written`` to old ones, or returned a view."""
        if written and self._written is not None:
            self._judge(call, site, *self._written)
        elif made and not written and self._is_worth_it(call, site, inputs := self._inputs(call, site), made[:1]):
            self._shadow(call.without_chance(), site, made, inputs)
        self._written = None
        self._store.end_op(room=3 * self._most_for(call))
        for weight in call.args:  # a larger model has room for larger shadows
            if isinstance(weight, nn.Parameter) and id(weight) not in self._weights:
                self._weights[id(weight)] = weight.numel()
                self._whole = max(self._whole, min(sum(self._weights.values()) // 64, _MOST))

    def end_pass(self, results: Iterable[Tensor]) -> None:
        """The forward pass hands on its ``results``, and leaves its memory to the backward pass."""
        for result in ops.dense_tensors(results):
            if (shadow := self._store.get(result)) is not None:
                self._hand_on(shadow)
        self._store.clear()

    def _most_for(self, call: Call) -> int:
        trains = any(tensor.requires_grad for tensor in ops.dense_tensors(call.args))
        return self._whole if trains and torch.is_grad_enabled() else max(self._whole, _TABLE)

    def _inputs(self, call: Call, site: Site) -> Inputs:
        found = []
        for tensor in ops.dense_tensors([*call.args, *call.kwargs.values()]):
            if (shadow := self._store.get(tensor)) is None:
                continue
            arrives = shadow.maker not in (None, site.module) and not self._mending
            if arrives and shadow.error > _HANDED_ON * error_limit(shadow.sources.dtype):
                self._hand_on(shadow)
                self._store.drop(tensor)
            else:
                found.append((tensor, shadow))
        return found

    def _hand_on(self, shadow: Shadow) -> None:
        if shadow.suspect is not None:
            self._suspects[shadow.suspect] = replace(self._suspects[shadow.suspect], handed_on=True)

    def _is_worth_it(self, call: Call, site: Site, inputs: Inputs, results: Sequence[Tensor]) -> bool:
        rounds = any(result.dtype in HALF_DTYPES for result in results)
        if not inputs and not (rounds and (not self._mending or site.module in self._mending)):
            return False
        pure = getattr(call.op, "namespace", None) in _PURE and call.name not in ops.UNINITIALISED
        return pure and (call.name == "native_dropout" or not call.draws_at_random())

    def _run(
        self, call: Call, result: Tensor, inputs: Inputs, copied: Tensor | None = None
    ) -> tuple[Piece, Call, Inputs] | None:
        """The piece that was computed, the call in fp32, and the inputs whose shadows went into it."""
        shadows = {tensor.untyped_storage(): shadow for tensor, shadow in inputs}
        used: Inputs = []

        def has_shadow(tensor: Tensor) -> bool:
            shadow = shadows.get(tensor.untyped_storage())
            return shadow is not None and shadow.dtype == tensor.dtype and shadow.covers(tensor)

        def true_values(tensor: Tensor) -> Tensor:
            values = tensor.detach()
            if has_shadow(tensor):
                used.append((tensor, shadow := shadows[tensor.untyped_storage()]))
                values = shadow.view(tensor)
            is_written = copied is not None and tensor.untyped_storage() is copied.untyped_storage()
            return values.to(torch.float32 if values.dtype in HALF_DTYPES else values.dtype, copy=is_written)

        if (
            not result.numel()
            or result.is_complex()
            or (piece := piece_of(call, result, self._most_for(call), has_shadow)) is None
        ):
            return None
        again = run_in_fp32(call, piece.named, true_values)
        return None if again is None else (piece, again, used)

    def _shadow(self, call: Call, site: Site, made: Sequence[Tensor], inputs: Inputs) -> None:
        """Of several results, the first counts, and the indices of a choice. The rest are for the backward pass."""
        chooses = call.name in errors.SELECTING and not made[-1].is_floating_point()
        for result in {id(each): each for each in (made[0], made[-1 if chooses else 0])}.values():
            index = call.index_of(result)
            if index is None or (ran := self._run(call, result, inputs)) is None:
                continue
            (piece, again, used) = ran
            true = ran[1].returned[index]
            if result.is_floating_point():
                if true.shape == piece.result.shape:
                    self._judge(call, site, piece.result, true, used)
            elif used and chooses:
                error = errors.wrong_choices(call.name, again.named, piece.result)
                self._judge_decision(site, piece.result, true, used, error)
            elif used and call.name == "nms":
                self._judge_decision(site, piece.result, true, used, errors.wrong_survivors(piece.result, true))
            elif used and (true.shape == piece.result.shape or piece.result is result):
                error = errors.wrong_entries(piece.result, true, list(ops.dense_tensors(again.args)))
                self._judge_decision(site, piece.result, true, used, error)

    def _judge(self, call: Call, site: Site, result: Tensor, true: Tensor, inputs: Inputs) -> None:
        rounds = result.dtype if result.dtype in HALF_DTYPES else None
        if not (inputs or rounds):
            return
        shadow = Shadow.of(result, true, _merged(inputs, site, rounds))
        if (error := shadow.error) == 0:
            return
        shadow.maker = site.module
        if error >= error_limit(shadow.sources.dtype):
            shadow.suspect = next((each.suspect for _, each in inputs if each.suspect), None)
            if shadow.suspect is None:
                if call.name in _SUMS:
                    return  # a mean of values that straddle zero is noise in any precision
                # The op either magnifies what came before, or its own result does not fit.
                own = rounds is not None and shadow.measure(result, rounded=True) < error / 2
                sources = shadow.sources if own or not inputs else _merged(inputs, site, None)
                if not self._suspect(Suspect(site, error, sources), [] if call.name.endswith("_") else inputs):
                    return
                shadow.suspect = site.module or "", site.source
            if self._mending:
                shadow.real(result).copy_(shadow.values)
        self._note(site, error)
        self._store.put(result, shadow)

    def _judge_decision(self, site: Site, result: Tensor, true: Tensor, inputs: Inputs, error: float) -> None:
        self._note(site, error)
        sources = _merged(inputs, site, None)
        if error < error_limit(torch.bfloat16):
            return
        for _, shadow in inputs:
            self._hand_on(shadow)
        if not any(shadow.suspect for _, shadow in inputs):
            self._suspect(Suspect(site, error, sources, discrete=True, handed_on=True), inputs)
        if self._mending and true.shape == result.shape:
            result.copy_(true)

    def _suspect(self, suspect: Suspect, inputs: Inputs) -> bool:
        """Return False if an input is no longer what was shadowed, as after a Triton kernel that works in place."""
        for tensor, shadow in inputs:
            if shadow.measure(tensor) > 2 * shadow.error + 1e-6:
                return False
        if (known := self._suspects.get(suspect.line)) is None or known.error < suspect.error:
            self._suspects[suspect.line] = replace(
                suspect, handed_on=suspect.handed_on or bool(known and known.handed_on)
            )
        return True

    def _note(self, site: Site, error: float) -> None:
        line = site.module or "", site.source
        self.errors[line] = max(self.errors.get(line, 0.0), error)


def _merged(inputs: Inputs, site: Site, rounds_to: torch.dtype | None) -> Sources:
    """The sources of ``inputs``, after those of an op at ``site`` if it rounds its result."""
    parts = [shadow.sources for _, shadow in sorted(inputs, key=lambda pair: -pair[1].error)]
    if rounds_to is not None:
        parts.insert(0, Sources(rounds_to, (site,)))
    by_module: dict[str | None, Site] = {}
    for depth in range(_MOST_SOURCES):
        for part in parts:
            if depth < len(part.sites):
                by_module.setdefault(part.sites[depth].module, part.sites[depth])
    fields = tuple(dict.fromkeys(name for part in parts for name in part.fields))
    return Sources(parts[0].dtype, tuple(by_module.values())[:_MOST_SOURCES], fields)
