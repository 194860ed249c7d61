"""The one way to an optimizer's update, in every host."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from amp_recipes.distributed.zero import Zero
from amp_recipes.engine.accumulation import Accumulation
from amp_recipes.engine.divergence_watch import DivergenceWatch
from amp_recipes.engine.explanations import below_minimum
from amp_recipes.engine.half_weights import HalfWeights
from amp_recipes.engine.readings import Readings
from amp_recipes.engine.weight_check import WeightCheck
from amp_recipes.precision.engine_scale import EngineScale
from amp_recipes.run.setup import Setup
from amp_recipes.torch_hooks import interrupts, private_deepspeed


class Updates:
    """A host steps its optimizer inside :meth:`applying`, and then calls :meth:`finish` and :meth:`count`."""

    def __init__(
        self,
        setup: Setup,
        *,
        weight_check: WeightCheck,
        readings: Readings,
        divergence: DivergenceWatch,
        half_weights: HalfWeights,
    ) -> None:
        self._setup = setup
        self._weight_check = weight_check
        self._readings = readings
        self._divergence = divergence
        self._half_weights = half_weights
        self.accumulation = Accumulation(setup)

    @contextmanager
    def applying(self, optimizer: Optimizer) -> Iterator[None]:
        """Make the update of half-precision weights in fp32, and hold the cap on the learning rate."""
        self._divergence.before_update()
        self.accumulation.end()
        with interrupts.deferred(), ExitStack() as stack:
            stack.enter_context(self._half_weights.updating(optimizer))
            self._cap_and_measure(stack, optimizer)
            yield

    def begin_direct_step(self, stack: ExitStack, optimizer: Optimizer) -> None:
        """In place of :meth:`applying`, for a step that is seen only through its hooks. It lasts as ``stack`` does."""
        self._divergence.before_update()
        self.accumulation.end()
        if not self._setup.precision.needs_masters(optimizer):
            stack.enter_context(self._half_weights.updating(optimizer))
        self._cap_and_measure(stack, optimizer)

    @contextmanager
    def by_engine(self, zero: Zero) -> Iterator[None]:
        """Go around an update of DeepSpeed's, in place of the other methods. It is left out if all batches were."""
        setup = self._setup
        engine = zero.engine
        scale = setup.precision.scale
        (optimizer,) = setup.host.optimizers
        with interrupts.deferred(), ExitStack() as stack:
            if zero.lacks_latest and not zero.batches:
                stack.enter_context(private_deepspeed.leaving_out_update(engine))
            elif zero.lacks_latest:
                private_deepspeed.reduce_gradients(engine, zero.weights_of(optimizer))
            before = scale.value if scale else 1.0
            at_minimum = isinstance(scale, EngineScale) and stack.enter_context(scale.without_minimum())
            yield
        zero.end_window()
        if engine.was_step_applied():
            self.finish(optimizer)
        if scale is not None:
            setup.journal.note_scale(scale)
            if at_minimum and scale.value < before:
                setup.journal.say(setup.host.step, below_minimum(before, scale.value))

    def finish(self, optimizer: Optimizer) -> None:
        """Begin the check of the new weights."""
        self._weight_check.after_update(optimizer, is_urgent=self._divergence.can_roll_back)
        self._divergence.note_update(optimizer)
        if self._divergence.can_roll_back:  # a read of its own, so that the run goes back between two steps
            self._weight_check.read_pending(self._setup.parallel.ranks, can_roll_back=True)

    def count(self, *, surely_finite: bool) -> bool:
        """Count an update towards the scale's growth. Return False if the scaler left it out after all."""
        scale = self._setup.precision.scale
        if scale is None:
            return True
        before = scale.value
        scale.count_update(surely_finite=surely_finite)
        self._setup.journal.note_scale(scale)
        return scale.value >= before

    def _cap_and_measure(self, stack: ExitStack, optimizer: Optimizer) -> None:
        cap = self._setup.record.rate_limit
        if cap.caps:
            stack.enter_context(cap.holding(optimizer, self._setup.host.optimizers))
        if self._readings.due:
            stack.enter_context(self._readings.update(optimizer))
