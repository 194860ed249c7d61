"""The work of a validation, test or inference step, in any host."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from typing_extensions import override

from amp_recipes.engine import checks
from amp_recipes.engine.step import Step, Work
from amp_recipes.numerics.nested import named_tensors
from amp_recipes.snapshot.metrics import leaving_metrics_alone


class Evaluation(Work):
    """No loss vouches for it, so what it returns, its metrics' states and its modules' outputs are checked.

    Args:
        kind: Tells it from the stage's other evaluations, such as those of another data loader.
        further_results: Such as what ``function`` has logged, by name.

    Attributes:
        output: What the latest run returned.
        is_void: Whether the model's outputs were not finite, and there was no cure. A score of them means nothing, so
            the batch stays out of the model's metrics.
    """

    def __init__(
        self,
        stage: str,
        function: Callable[[], Any],
        inputs: Mapping[str, Any],
        kind: Hashable,
        further_results: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> None:
        self.stage = stage
        self.inputs = inputs
        self.kind = (stage, kind)
        self._function = function
        self._further_results = further_results
        self.output: Any = None
        self.is_void = False

    @override
    def run(self, step: Step) -> None:
        self.output = None  # that of the run before takes memory
        uncured = step.trial is None and step.ranks.rank in step.tolerated
        self.is_void = uncured and step.failure is not None and step.failure.inspection.has_bad_predictions()
        with (
            leaving_metrics_alone(step.state.tree.modules.values()) if self.is_void else nullcontext(),
            checks.watching_outputs(step),
        ):
            self.output = self._function()
        returned = dict(named_tensors(self.output, "the output"))
        passed_on = set(map(id, step.fields().values())) if returned else set()  # targets may hold NaN
        results = {name: tensor for name, tensor in returned.items() if id(tensor) not in passed_on}
        checks.check_results(step, {**results, **self._further_results()})
