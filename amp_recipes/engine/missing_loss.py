"""A training step that ends without a loss: it has passed over its batch on purpose, or it has met a NaN."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import Tensor

from amp_recipes.distributed.ranks import Ranks
from amp_recipes.engine.checks import check_loss
from amp_recipes.engine.step import Step
from amp_recipes.torch_hooks import private_autograd
from amp_recipes.torch_hooks.process_settings import without_compiling
from amp_recipes.tracing.tested_values import TestedValues

_LOOKS_PER_GAP = 8
_LONGEST_GAP = 32


@dataclass
class _Habit:
    """A run that keeps passing over healthy batches is looked at ever more rarely.

    Attributes:
        looks: The second runs since one has found anything.
        wait: The steps without a loss before the next.
    """

    looks: int = 0
    wait: int = 0

    def look_is_due(self) -> bool:
        if self.wait:
            self.wait -= 1
            return False
        self.looks += 1
        self.wait = min(self.looks // _LOOKS_PER_GAP, _LONGEST_GAP)
        return True


_habits: WeakKeyDictionary[Ranks, _Habit] = WeakKeyDictionary()  # ranks that look together must remember the same


class MissingLoss:
    """For one batch. Watching costs time, so a step is watched only in a second run, after it has left no loss.

    A step that returns before it has computed anything is not run again.
    """

    def __init__(self) -> None:
        self._went_missing = False
        self._computed = False
        self._tested: TestedValues | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the user's code, in each run."""
        if self._went_missing:
            self._tested = TestedValues()
            with without_compiling(), self._tested:
                yield
            return
        first_node = private_autograd.next_sequence_number()
        yield
        self._computed = private_autograd.next_sequence_number() != first_node

    def check(self, step: Step, returned: Sequence[Tensor] = (), *, has_trained: bool = False) -> None:
        """In place of ``check_loss``, after a run without a backward pass that the ranks share.

        Args:
            has_trained: Whether this rank has made a pass or an update by itself, and so only joins the others.
        """
        inspection = step.current.inspection
        tested = self._tested
        self._tested = None
        self._computed &= not has_trained
        with inspection.unobserved():
            hidden = [] if tested is None or has_trained else tested.non_finite()
        if hidden:
            _habits.pop(step.ranks, None)
        losses = hidden or returned
        check_loss(step, losses)
        inspection.gradients((), losses)  # so that having no gradients does not count as having good ones
        if self._went_missing or step.trial is not None or not step.setup.options.replay:
            return
        if step.current.failed:
            self._went_missing = True
        elif any(step.ranks.gather(self._computed)) and _habits.setdefault(step.ranks, _Habit()).look_is_due():
            self._went_missing = True
            step.current.failed = True  # with nothing to explain, the recovery only runs it again
