"""A validation, test or predict step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from typing_extensions import override

from amp_recipes.guard.step import GuardedStep
from amp_recipes.integrations.lightning.run import Run
from amp_recipes.numerics import torch_private
from amp_recipes.numerics.diagnosis.inspection import Inspection
from amp_recipes.numerics.diagnosis.outcome import Trial
from amp_recipes.numerics.gradients import Gradients
from amp_recipes.numerics.nested import tensors_in


class EvaluationStep(GuardedStep):
    """Its results are what it returns, what it logs, its metrics' states and its modules' outputs.

    Ranks may have unequal numbers of batches, so a rank is on its own, unless the step took part in a collective:
    then all ranks are in it, and must replay it together.
    """

    evaluating = True

    def __init__(self, run: Run, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        super().__init__(run, run.alone, arguments[0], Gradients([], in_fp32=False))
        self._method, self._further = method, arguments[1:]
        self.output: Any = None

    @override
    def attempt(self) -> bool:
        if self.recovering:
            self.roll_back()
        self.inspection = self.inspect()
        self.try_out(self._evaluate)
        if not self.failed:
            self.run.logs.send()
        return not self.failed

    @override
    def give_up(self) -> None:
        self.run.logs.send()

    @override
    def execute(self, trial: Trial, inspection: Inspection) -> None:
        output = self._call(inspection)
        inspection.forward(self._results(output))

    def _evaluate(self) -> None:
        several = self.run.ranks.size > 1 and not self.recovering
        before = torch_private.collectives_so_far() if several else 0
        try:
            self.output = self._call(self.inspection)
        finally:
            if several and torch_private.collectives_so_far() != before:
                self.ranks = self.run.ranks
        results = self._results(self.output)
        self.check_forward((), self.inspection.witnesses(results), results)

    def _call(self, inspection: Inspection) -> Any:
        # Without replays, a module's harmless NaN could not be told from a harmful one.
        with inspection.watching_outputs() if self.run.policy.replay else nullcontext():
            return self._method(*self.run.precision.step_arguments((self.argument, *self._further)))

    def _results(self, output: Any) -> list[Tensor]:
        returned = tensors_in(output)
        passed_on = {id(tensor) for tensor in tensors_in(self.batch)} if returned else set()  # targets may hold NaN
        return [tensor for tensor in returned if id(tensor) not in passed_on] + self.run.logs.values()
