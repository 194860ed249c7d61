"""Compare each float8 layer with its wider self, and take those that float8 spoils out of it.

float8 has three bits, so a sound layer is some 4% off, which an audit of half precision would not let pass. A spoilt
one has values so far below the largest that shares their scale that they become zero.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_recipes.audit.effect import Effect, measurable
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.diagnosis.verdict import Rounding, Verdict
from amp_recipes.incident import Cause
from amp_recipes.numerics import kinds
from amp_recipes.numerics.module_tree import ModuleTree, Scope
from amp_recipes.precision.loss_scale import LossScale
from amp_recipes.precision.pins.regions import without_autocast
from amp_recipes.torch_hooks import private_autograd, private_ops
from amp_recipes.tracing.origin import Origin, OriginKind, Site
from amp_recipes.tracing.suspect import Sources, Suspect

_FLOAT8 = torch.float8_e4m3fn
_LIMIT = 0.15  # four times the ordinary error, and more than rounding can do to a product
_GRADIENT_TOLERANCE = 0.25  # any change makes the later layers round anew
_MOST_ROWS = 256  # of the input, and of the weight


def float8_layers(tree: ModuleTree) -> list[str]:
    return [path for path, module in tree.modules.items() if kinds.layer_kind(type(module)) is kinds.FLOAT8_LINEAR]


@contextmanager
def comparing_float8(tree: ModuleTree, found: dict[str, Suspect]) -> Iterator[None]:
    """Put each layer whose result is beyond the limit into ``found``, by its path."""
    with ExitStack() as hooks:
        for path in float8_layers(tree):
            hook = partial(_compare, found, path)
            hooks.enter_context(tree.modules[path].register_forward_hook(hook, prepend=True, with_kwargs=True))
        yield


def _compare(found: dict[str, Suspect], path: str, layer: Any, args: Any, kwargs: Any, output: Tensor) -> None:
    given = args[0] if args else kwargs["input"]
    is_recomputed = private_autograd.running_node() is not None
    if path in found or is_recomputed or not all(map(kinds.is_dense, (given, layer.weight, output))):
        return
    with private_ops.without_modes(), without_autocast(), torch.no_grad():
        given = given.reshape(-1, layer.in_features)
        rows = _spread(len(given))
        columns = _spread(layer.out_features)
        inputs = given[rows].float()
        weight = layer.weight[columns].float()
        bias = 0.0 if layer.bias is None else layer.bias[columns].float()
        true = inputs @ weight.T + bias
        # Where the terms of a sum cancel, the ordinary error is that of the terms.
        size = true.abs().maximum((inputs.square() @ weight.square().T).sqrt())

        def error_of(result: Tensor) -> float:
            return float(((result - true) / size).clamp(-1, 1).square().nanmean().sqrt())

        if (error := error_of(output.reshape(-1, layer.out_features)[rows, columns])) > _LIMIT:
            site = Site(path, "the product")
            rowwise = error_of(_rounded_by_row(inputs) @ _rounded_by_row(weight).T + bias)
            found[path] = Suspect(site, error, Sources(_FLOAT8, (site,)), rowwise_is_sound=rowwise < _LIMIT / 2)


def _spread(length: int) -> slice:
    """An odd step does not keep meeting the same place in each sequence."""
    return slice(None, None, -(-length // _MOST_ROWS) | 1)


def _rounded_by_row(matrix: Tensor) -> Tensor:
    scale = torch.finfo(_FLOAT8).max / matrix.abs().amax(1, keepdim=True).clamp(min=1e-12)
    return (matrix * scale).to(_FLOAT8).float() / scale


def is_of_float8(suspect: Suspect) -> bool:
    return suspect.sources.dtype == _FLOAT8


def judge_float8(step: Replayable, seen: Outcome, scale: LossScale | None) -> Verdict:
    """Return the verdict on the spoilt layers, which has no cause unless they change the step's result."""
    suspects = list(filter(is_of_float8, seen.suspects))
    if not suspects:
        return Verdict(seen)
    paths = [suspect.line[0] for suspect in suspects]
    in_fp32: dict[str, Scope] = dict.fromkeys(paths, "all")
    in_half: dict[str, Scope] = dict.fromkeys(paths, "no_float8")
    trial, sound = measurable(step, Trial(in_fp32), scale)
    effect = Effect(replay(step, replace(trial, pins={})), sound)
    if not (sound.ok and effect.matters(_GRADIENT_TOLERANCE)):
        return Verdict(seen)
    pins = in_half if replay(step, replace(trial, pins=in_half)).ok else in_fp32
    worst = max(suspects, key=lambda suspect: suspect.error)
    if all(suspect.rowwise_is_sound for suspect in suspects):
        way_out = 'Rowwise scaling would avoid it: Float8LinearConfig.from_recipe_name("rowwise").'
    else:
        way_out = "Even rowwise scaling loses them, so leave the layer out with module_filter_fn."
    remark = f"Values that share a scale with a far larger one become zero. {way_out}"
    rounding = Rounding(worst, None, str(effect), tuple(suspect.line for suspect in suspects))
    origin = Origin(OriginKind.COMPUTED, worst.site, dtype="float8")
    return Verdict(seen, Cause.ROUNDING, origin, (seen.rank,), pins, remark=remark, rounding=rounding)
