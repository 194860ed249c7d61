"""The share of a run's batches that never trained."""

from __future__ import annotations

from dataclasses import dataclass

from amp_recipes.reporting.messages.phrases import percent

LARGE_SHARE = 0.1
FEWEST_FOR_A_SHARE = 10  # so that one bad batch at the start is no alarm


@dataclass(frozen=True)
class Skips:
    """``skipped`` of ``total`` training batches. Both count each rank's batch as one."""

    skipped: int = 0
    total: int = 0

    @property
    def share(self) -> float:
        return self.skipped / self.total if self.total else 0.0

    @property
    def are_many(self) -> bool:
        return self.skipped >= FEWEST_FOR_A_SHARE and self.share >= LARGE_SHARE

    def __str__(self) -> str:
        batches = "batch" if self.total == 1 else "batches"
        were = "was" if self.skipped == 1 else "were"
        return f"{self.skipped} of {self.total} training {batches} ({percent(self.share)}) {were} skipped"
