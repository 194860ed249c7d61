"""What a rank has gathered by itself, and carries to the next check that the ranks make together."""

import math

from amp_recipes.run.setup import Setup


class Carried:
    """Sum each of :meth:`groups` over the ranks, and give the sums to :meth:`hear`.

    Attributes:
        has_news: Whether this rank has anything to share beside its incidents.
        heard_news: Whether any rank has.
        losses: The mean over the ranks, once for each batch that they took alone; ``norms`` likewise, of the gradients.
    """

    def __init__(self, setup: Setup) -> None:
        self._parallel = setup.parallel
        self._journal = setup.journal
        self._own_losses: list[float] = []
        self._own_norm = 0.0
        self.has_news = False
        self.heard_news = False
        self.losses: list[float] = []
        self.norms: list[float] = []

    def note_batch(self, loss: float, norm: float) -> None:
        """Of one that this rank has taken alone."""
        if math.isfinite(loss + norm):
            self._own_losses.append(loss)
            self._own_norm = max(self._own_norm, norm)

    def groups(self) -> list[list[float]]:
        if self._parallel.ranks.size == 1:
            return []
        needs_rebuild = self._parallel.needs_rebuild
        has_news = self.has_news or needs_rebuild or bool(self._journal.unshared)
        numbers = (has_news, needs_rebuild, sum(self._own_losses), len(self._own_losses), self._own_norm**2)
        return [[float(number)] for number in numbers]

    def hear(
        self, news: float = 0, rebuilds: float = 0, loss: float = 0, batches: float = 0, square: float = 0
    ) -> None:
        self.heard_news |= bool(news)
        if rebuilds:
            self._parallel.retire()
        if batches and math.isfinite(loss + square):
            size = self._parallel.ranks.size
            self.losses += [loss / batches] * math.ceil(batches / size)
            self.norms += [math.sqrt(square / size)] * math.ceil(batches / size)
        self._own_losses = []
        self._own_norm = 0.0

    def take_batches(self) -> tuple[list[float], list[float]]:
        """Return ``losses`` and ``norms``, and forget them."""
        heard = self.losses, self.norms
        self.losses = []
        self.norms = []
        return heard
