"""Processes whose model has no wrapper: one device, or several that only evaluate."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_recipes.distributed.ranks import NoCollectives, OutOfStep, Ranks
from amp_recipes.distributed.roll_call import roll_call
from amp_recipes.snapshot.gradients import Gradients, parameters_of
from amp_recipes.snapshot.saved_objects import SavedObjects


class Parallel:
    """What the engine asks of a wrapper such as DDP. Here there is none, so nothing is done.

    Attributes:
        ranks: All the processes; ``alone`` is this one by itself.
        wraps: Whether a wrapper holds on to the weights, whose dtypes must then stay as they are.
        is_sharded: Whether every backward pass is a collective, in which one rank's gradients reach all the others.
        gathers_weights: Whether every forward pass is a collective too.
        holds_gradients: Whether it takes the gradients out of ``.grad``, and makes the updates itself.
        will_skip_update: Whether it will skip the next one for an overflow, so that no gradient matters until then.
        shards: Into how many parts each weight is cut.
        constants: Attributes in which the wrapper keeps its own state on modules.
    """

    wraps = False
    is_sharded = False
    gathers_weights = False
    holds_gradients = False
    will_skip_update = False
    shards = 1
    constants: Collection[str] = ()

    def __init__(self, device: torch.device, *, together: bool = False) -> None:
        self.ranks = Ranks(device, together=together)
        self.alone = Ranks(device)

    @property
    def compresses(self) -> bool:
        """Whether sharing the gradients may overflow where a replay does not."""
        return False

    @property
    def shares_buffers(self) -> bool:
        """Whether every rank will get the buffers of rank zero when the next step begins."""
        return False

    @property
    def needs_rebuild(self) -> bool:
        return False

    @property
    def averages(self) -> bool | None:
        """Whether the wrapper averages the gradients of the present run; None if that has not called it."""
        return None

    @property
    def talks_before_forward(self) -> bool:
        """Whether the wrapper may communicate as the next step begins, even if that does not average."""
        return False

    @property
    def is_retired(self) -> bool:
        """Whether the gradients must be averaged by hand until :meth:`rebuild`."""
        return False

    def retire(self) -> None:
        """Keep the wrapper out of backward passes until :meth:`rebuild`."""

    def hold_back_unshared_pins(self) -> bool:
        """Give the tensors the dtypes that they have on the other ranks, and return whether that took pins off."""
        return False

    def share_buffers(self, saved: SavedObjects) -> None:
        """Give the saved copies of the buffers rank zero's values, as the wrapper does to the buffers."""

    def begin_run(self, *, trains: bool) -> None:
        """Begin an attempt or a trial; one that ``trains`` may count. ``end_run`` follows the step."""
        if self.ranks.size > 1:
            roll_call().begin_step()

    def end_run(self) -> None:
        if self.ranks.size > 1:
            roll_call().end_step()

    def catch_up(self, check: str) -> bool:
        """After an exception, join the wrapper's collectives in which the other ranks wait.

        Returns:
            Whether all ranks are now sure to make this kind of ``check`` next. If not, this one must raise.
        """
        return roll_call().all_arrive(check, self._join)

    def leave(self) -> None:
        """Let the other ranks know that this one is about to raise. It is no collective."""
        if self.ranks.size > 1:
            roll_call().leave()

    def any_trial_raised(self, ranks: Ranks, *, here: bool) -> bool:
        """Return whether the trial raised, ``here`` or on a rank that it needs. Call it at each check of a trial."""
        return here

    def reshard(self) -> None:
        """Free whatever weights are gathered, so that the modules hold their shards."""

    def gradients_of(self, weights: Sequence[Tensor], *, in_fp32: bool) -> Gradients:
        """Return what keeps the gradients of one step."""
        return Gradients(list(weights), in_fp32=in_fp32)

    def weights_of(self, optimizer: Optimizer) -> list[Tensor]:
        """Return those that an update by ``optimizer`` writes to."""
        return parameters_of([optimizer])

    def backward_pass(self, *, counts: bool, sampled: bool) -> AbstractContextManager[None]:
        """Go around a backward pass, whose gradients a trial may want ``sampled``."""
        return nullcontext()

    def note_bad_gradients(self) -> None:
        """An attempt's backward pass has given some, on any rank."""

    def plain_weights(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return those that keep their gradient in ``.grad``, and do not hand it to the wrapper."""
        return weights

    def leave_overflow(self, fitting_scale: float) -> bool:
        """Return whether the wrapper sees to an overflow that this loss scale would cure."""
        return False

    def take_dropped_batches(self) -> int:
        """Return how many earlier batches have lost their gradients with the latest one's."""
        return 0

    def whole_gradients(self) -> Sequence[tuple[Tensor, Tensor]]:
        """Return the gradients that the wrapper holds outside ``.grad`` while it accumulates, each after its weight."""
        return ()

    def reduce_whole_gradients(self) -> None:
        """Move the held gradients to ``.grad``, if the backward pass that was left out would have. A collective."""

    def in_graph(self, weights: frozenset[int]) -> frozenset[int]:
        """Return the ``id`` of the graph's leaves that stand for ``weights``, of which each rank may name some."""
        return weights

    def keep_whole_gradients(self) -> Callable[[float], None]:
        """Copy the held gradients, and return a function that restores them, times a factor."""
        return lambda factor: None

    @contextmanager
    def replaying(self, *, backward: bool, abandoned: bool, alone: bool = False) -> Iterator[None]:
        """Run steps without the wrapper. A rank that falls out of step in them raises its own error.

        Args:
            backward: Whether backward passes will run, which some reducers count even when they are not expecting any.
            abandoned: Whether a forward pass through the wrapper was left without its backward pass, or raised.
            alone: Whether the other ranks take no part, so that the step has not touched what they have in common.
        """
        try:
            with self._without_wrapper(backward=backward, abandoned=abandoned and not alone, alone=alone):
                yield
        except OutOfStep as out_of_step:
            raise out_of_step.error from out_of_step.error.__cause__
        except BaseException:
            self.leave()
            raise

    def refusing_collectives(self) -> AbstractContextManager[Any]:
        """Raise ``CollectiveReached`` where a replay on this rank alone would need the others."""
        return NoCollectives()

    def rebuild(self, weights: Sequence[Tensor]) -> None:
        """Put the wrapper in working order again, on all ranks together."""

    def drop_unshared_pins(self) -> None:
        """At the end of a run, which is no collective, take off the pins with which the ranks could not train on."""

    def release(self) -> None:
        """Leave the wrapper fit for use without the guard. It is no collective: a rank may be on its way out."""

    def _without_wrapper(self, *, backward: bool, abandoned: bool, alone: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def _join(self, name: Any) -> None:
        """Make the collectives that another rank's wrapper has noted in the roll call under ``name``."""
