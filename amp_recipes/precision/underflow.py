"""Notice when fp16 rounds the gradients to zero, which no check for NaN can see."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp_recipes.numerics import finite
from amp_recipes.numerics.autograd_graph import leaf_of, nodes_behind

_FAINT = torch.finfo(torch.float16).smallest_normal
_SAMPLE_EVERY = 8
_SAMPLED = 4  # backward passes, and gradients
_LONGEST_REST = 100
_UNWATCHED = nullcontext()


class UnderflowWatch:
    """Tells gradients that are lost from those that are truly zero, with no read from the device of its own.

    A zero among the gradients is only a suspicion: a muted batch or a satisfied hinge gives one too. So the next
    backward pass is watched, node by node. Underflow shows as a faint gradient that goes into a node, and none that
    comes out. Each suspicion that comes to nothing makes the watch rest for longer.

    For each backward pass: run it inside :meth:`watching`, sum each group of :meth:`probes`, and :meth:`judge`.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled
        self._passes = self._rest = self._rests_until = 0
        self._suspicious = False
        self._probe: _Probe | None = None

    def watching(self, losses: Sequence[Tensor]) -> AbstractContextManager[None]:
        if not self._suspicious:
            return _UNWATCHED
        self._probe = _Probe()
        return self._probe.hooked(losses)

    def probes(self, gradients: Sequence[Tensor]) -> tuple[Sequence[Tensor | float], ...]:
        """Groups of scalars, still on their device. Most passes have none, and all ranks have the same number."""
        if self._suspicious:
            probe = self._probe or _Probe()
            self._probe = None
            empty = probe.empty[True] or probe.empty[False]
            return (), probe.vanished, empty, [float(len(empty))]
        if not self._enabled or self._passes % _SAMPLE_EVERY:
            return ()
        # The gradients of the parts in fp32 would hide, in a sum, that the others have none.
        stride = -(-len(gradients) // _SAMPLED) or 1
        sample = gradients[self._passes // _SAMPLE_EVERY % stride :: stride]
        values = [v for g in sample if not g.is_sparse and (v := finite.real_values(g)) is not None]
        narrowest = min((v.dtype for v in values), key=lambda dtype: dtype.itemsize, default=None)
        fused = [v for v in values if not v.is_cpu and v.dtype is narrowest]  # each dtype would cost a launch
        nonzero = [torch.linalg.vector_norm(peaks, 0) for peaks in finite.largest_magnitudes(fused)]
        on_cpu = [finite.peak_on_device(v) != 0 for v in values if v.is_cpu]
        return ([*nonzero, *on_cpu, -float(len(fused) + len(on_cpu))],)  # in sum, minus the number that are all zeros

    def judge(self, total: float, zeros: float = 0, vanished: float = 0, empty: float = 0, weights: float = 0) -> bool:
        """Whether most of the weights have lost their gradient; True once at most. ``total`` is all gradients' sum."""
        self._passes += 1
        if vanished and empty > weights / 2:
            self._enabled = self._suspicious = False
            return True
        if self._suspicious:
            self._rest = min(self._rest + 1, _LONGEST_REST)
            self._rests_until = self._passes + self._rest
        self._suspicious = self._enabled and (total == 0 or zeros != 0) and self._passes >= self._rests_until
        return False


def underflow_warning(step: int, scale: float | None) -> str:
    if scale is None:
        remedy = "This run has no loss scale: use AmpGuard() or LossScaling(), with the plugin's GradScaler enabled"
    else:
        remedy = f"Raise the loss scale, now {scale:.3g}, with min_scale={max(2.0**16, scale * 2**10):.0f} or more"
    return (
        f"At step {step} the gradients underflow: fp16 rounds them to zero, so the model's fp16 layers do not learn. "
        f"{remedy}; or multiply the loss by a constant; or train in bf16. This is said only once."
    )


class _Probe:
    """What one backward pass showed, as flags on its device.

    Attributes:
        vanished: For each gradient that a node made in fp16, whether it is zero though the node got a faint one.
        empty: For each weight, whether its gradient is zero; by whether that came through fp16.
    """

    def __init__(self) -> None:
        self.vanished: list[Tensor] = []
        self.empty: dict[bool, list[Tensor]] = {True: [], False: []}

    @contextmanager
    def hooked(self, losses: Sequence[Tensor]) -> Iterator[None]:
        with ExitStack() as hooks:
            for node in nodes_behind(losses):
                if node.next_functions:
                    to_weight = [leaf_of(after) is not None for after, _ in node.next_functions]
                    hooks.enter_context(node.register_hook(partial(self._see, to_weight, "Compiled" in node.name())))
            yield

    def _see(self, to_weight: list[bool], compiled: bool, made: Sequence[Any], given: Sequence[Any]) -> None:
        peaks = [peak for gradient in given if (peak := _peak(gradient)) is not None]
        if not peaks:
            return
        highest = torch.stack([peak.to(peaks[0].device, torch.float32) for peak in peaks]).amax()
        faint = (highest > 0) & (highest < _FAINT)
        for gradient, is_weights in zip(made, to_weight, strict=False):
            if (peak := _peak(gradient)) is None:
                continue
            in_fp16 = any(value.dtype is torch.float16 for value in (peak, *peaks))
            if in_fp16 or compiled:  # compiled code is one node, which does not show its dtypes
                self.vanished.append((peak == 0) & faint.to(peak.device))
            if is_weights:
                self.empty[in_fp16].append(peak == 0)


def _peak(gradient: Tensor | None) -> Tensor | None:
    values = None if gradient is None else finite.real_values(gradient)
    return None if values is None else finite.peak_on_device(values)
