"""Whether a flaw that leaves every value finite changes what a step gives."""

from dataclasses import dataclass, replace

from torch import Tensor

from amp_recipes.audit.errors import relative_error
from amp_recipes.diagnosis.outcome import Outcome, Trial
from amp_recipes.diagnosis.replay import Replayable, replay
from amp_recipes.precision.loss_scale import LossScale

_RESULT_TOLERANCE = 0.01


@dataclass(frozen=True)
class Effect:
    """Two runs of a step, with the flaw and without it.

    Attributes:
        same_forward: Whether they differ only in the backward pass. Then a few large gradients that are right do not
            excuse the others, which an optimizer like Adam takes as seriously.
    """

    flawed: Outcome
    sound: Outcome
    same_forward: bool = False

    def matters(self, gradient_tolerance: float) -> bool:
        errors = (self._loss_error(), self._worst_result()[1])
        return self.flawed.ok and (max(errors) > _RESULT_TOLERANCE or self._gradient_error() > gradient_tolerance)

    def __str__(self) -> str:
        name, error = self._worst_result()
        parts = [f"{name} is off by {error:.0%}"] if error > _RESULT_TOLERANCE else []
        if self._loss_error() > _RESULT_TOLERANCE:
            parts = [f"the loss is {self.flawed.loss:.4g} against {self.sound.loss:.4g} with fp32 there"]
        if self._gradient_error():
            parts.append(f"the gradients differ by {self._gradient_error():.0%}")
        return ", and ".join(parts)

    def _loss_error(self) -> float:
        # A loss near zero may be a difference of larger terms, so its rounding is not relative to itself.
        error = abs(self.flawed.loss - self.sound.loss) / max(abs(self.sound.loss), 0.1)
        return error if self.sound.gradient_sample is not None else 0.0

    def _gradient_error(self) -> float:
        ours = self.flawed.gradient_sample
        theirs = self.sound.gradient_sample
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return 0.0
        size = max(ours.double().norm(), theirs.double().norm())
        if size == 0:
            return 0.0
        difference = ours.double() - theirs
        typical = (difference.abs() / ours.abs().maximum(theirs.abs())).nanmedian() if self.same_forward else 0.0
        return max(float(difference.norm() / size), float(typical))

    def _worst_result(self) -> tuple[str, float]:
        ours = self.flawed.results
        theirs = self.sound.results
        errors = {key: _difference(ours[key], theirs[key]) for key in ours if key in theirs}
        return max(((name, error) for (_, name), error in errors.items()), key=lambda pair: pair[1], default=("", 0.0))


def measurable(step: Replayable, trial: Trial, scale: LossScale | None) -> tuple[Trial, Outcome]:
    """Run ``trial`` to compare it with another. Gradients that a flaw had cut off may need a lower scale."""
    trial = replace(trial, eager=True, sample=True)
    scales = dict.fromkeys(max(scale.value / f, min(scale.value, 1.0)) for f in (4, 256, 2**32)) if scale else [None]
    for lower in scales if step.gradients.exist else ():
        if (outcome := replay(step, with_gradients := replace(trial, scale=lower, backward=True))).ok:
            return with_gradients, outcome
    return trial, replay(step, trial)


def _difference(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return 1.0
    if ours.is_floating_point() or (ours.dtype.itemsize == 1 and ours.max() > 1):  # the latter are pixels
        return relative_error(ours.double(), theirs)
    return float((ours != theirs).double().mean())
