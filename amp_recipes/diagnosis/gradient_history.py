"""The recent gradient norms, by which a rescued batch is told from an outlier."""

from dataclasses import dataclass, field

_WINDOW = 32  # backward passes for the norms, and updates for the outliers
_MOST_OUTLIERS = 4096
_FEWEST = 3  # norms; a run with fewer is not established
_FAR = 4  # times the level
_ENOUGH = 16  # norms; fewer say less about their spread, so the limit is wider


@dataclass
class GradientHistory:
    """Rollbacks and resumes keep it. A change of the objective clears it.

    Attributes:
        norms: The unscaled gradient norm after each of the latest backward passes that counted.
        outliers: The numbers of the latest batches that were skipped as outliers.
    """

    norms: list[float] = field(default_factory=list)
    outliers: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._drops: dict[int, float] = {}  # by batch; they matter for one update, and so are not stored

    @property
    def is_established(self) -> bool:
        return len(self.norms) >= _FEWEST and self.level > 0

    @property
    def level(self) -> float:
        """The norm that nine in ten of the recent ones stay within. The largest may be a spike itself."""
        return sorted(self.norms)[-1 - len(self.norms) // 10]

    @property
    def limit(self) -> float:
        """The norm above which a gradient is far beyond the recent ones."""
        return self.level * _FAR * max(1.0, _ENOUGH / len(self.norms))

    def note(self, norms: list[float]) -> None:
        self.norms += norms
        del self.norms[:-_WINDOW]

    def note_outlier(self, batch: int) -> None:
        self.outliers.append(batch)
        del self.outliers[:-_MOST_OUTLIERS]

    def agree_on_outliers(self, by_rank: list[list[int]]) -> None:
        """Take in those that each rank has skipped by itself."""
        self.outliers = sorted(set().union(*by_rank))[-_MOST_OUTLIERS:]
        self._drops = {}

    def worst_drops(self, batch: int, drops: float, batches_an_update: int) -> float:
        """Note how many updates a GradScaler would drop for ``batch``, and return the most for one update's batches."""
        self._drops = {earlier: n for earlier, n in self._drops.items() if batch - earlier < batches_an_update}
        self._drops[batch] = drops
        return max(self._drops.values())

    def updates_skipped(self, batch: int, batches_an_update: int) -> int:
        """How many updates' worth of the batches shortly before ``batch`` were skipped as outliers."""
        return sum(batch - earlier <= _WINDOW * batches_an_update for earlier in self.outliers) // batches_an_update
