"""A divergence in words."""

from collections.abc import Sequence
from statistics import median

from amp_recipes.divergence.loss_history import WINDOW, LossHistory, Spike
from amp_recipes.incident import Position
from amp_recipes.reporting.messages.phrases import operation, position_in_words
from amp_recipes.tracing.origin import Origin

AFTER_ROLLBACK = (
    "If it comes back, lower the learning rate or clip the gradients. "
    "If the task has changed on purpose, call guard.objective_changed() as it does."
)


def story(course: LossHistory, probes: Sequence[Sequence[float]], overflow: Origin | None) -> str:
    """Describe the spike, the ``probes`` that the old weights won, and the ``overflow`` that brought it to light."""
    sentences = ["The weights have grown beyond a million." if course.rise is None else _rise(course.rise)]
    if probes:
        live, old = map(median, zip(*probes[-3:], strict=True))
        sentences.append(f"On the latest batches the loss is {live:.3g}, where the earlier weights give {old:.3g}.")
    elif course.stays_up and course.rise is not None and not course.rise.extreme:
        sentences.append(
            f"It has not come down in the last {WINDOW} updates, and the run began at {median(course.first):.3g}. "
            "A new task can look the same: call guard.objective_changed() when one begins."
        )
    if overflow is not None:
        sentences.append(f"The {overflow.value} from {operation(overflow)} only follows from that.")
    return " ".join(sentences)


def _rise(rise: Spike) -> str:
    position = position_in_words(Position(rise.epoch, rise.batch_index))
    began = f"The rise began at step {rise.step}" + (f" ({position})" if position else "")
    before = "" if rise.gradient_before is None else f"from {rise.gradient_before:.3g} "
    gradient = "" if rise.gradient is None else f", and the gradient norm {before}to {rise.gradient:.3g}"
    return f"{began}. The loss went from {rise.level:.3g} to {rise.loss:.3g}{gradient}."


def last_good(path: str | None) -> str | None:
    return None if path is None else f"The last good checkpoint is {path}."


def advice(spike: Spike | None, way_back: str | None, *, could_roll_back: bool) -> str:
    sentences = [way_back] if way_back else []
    if spike is not None and not way_back:
        sentences.append(f"If you have a checkpoint from before step {spike.step}, resume from it.")
    sentences.append("Lower the learning rate, warm it up, or clip the gradients.")
    if could_roll_back:
        sentences.append("With on_divergence='roll_back' the guard undoes it by itself.")
    return " ".join(sentences)


def several_optimizers(on_divergence: str, count: int) -> str:
    return (
        f"on_divergence={on_divergence!r} takes the loss as a measure of progress, and this run has {count} "
        "optimizers. If they follow losses of their own, as a GAN's do, it is none: the guard then neither stops nor "
        "rolls back a run whose loss rises. Optimizers that all step after one backward pass are covered."
    )
