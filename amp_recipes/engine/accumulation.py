"""How many batches a host adds up for one update."""

from amp_recipes.run.setup import Setup

_SHORT_SUM = 32  # batches; a sum of so many in bf16 is off by under 1% as a rule, and it stalls at 256


class Accumulation:
    """`Updates` keeps it.

    Attributes:
        batches: Those that have left gradients since the last update.
        most: The most that any update has had.
    """

    def __init__(self, setup: Setup) -> None:
        self._precision = setup.precision
        self.batches = 0
        self.most = 1

    @property
    def sums_in_fp32(self) -> bool:
        """Whether half-precision gradients are accumulated in fp32, which takes more than their size again."""
        masters = self._precision.masters
        is_short = self._precision.scale is None and self.batches < _SHORT_SUM
        return masters is not None and not (masters.lean and is_short)

    def end(self) -> None:
        self.most = max(self.most, self.batches)
        self.batches = 0
