"""Lightning's sanity check evaluates a model whose statistics are untrained, so what it shows need never recur."""

from __future__ import annotations

from amp_recipes.engine.engine import Engine
from amp_recipes.engine.journal import Journal


class SanityCheck:
    """Its batches are cured like any others, but the cures end with it. Its incidents stay on record."""

    def __init__(self, engine: Engine, journal: Journal) -> None:
        self._engine = engine
        self._journal = journal
        self._pins = dict(journal.record.fp32_modules)
        self._fields = list(journal.record.fp32_fields)
        self._exempt = set(engine.state.exempt)
        self._reported = set(engine._audit.reported)

    def end(self, step: int) -> None:
        """A collective, if there were new pins, which the ranks have shared by now."""
        engine = self._engine
        record = self._journal.record
        engine.state.exempt.intersection_update(self._exempt)
        engine._audit.reported.intersection_update(self._reported)
        if (record.fp32_modules, record.fp32_fields) == (self._pins, self._fields):
            return
        engine.precision.keep_only(self._pins, self._fields)
        engine.pool_evaluation()  # DDP must learn of the weights that are in half precision again
        self._journal.say(step, "the sanity check is over, and its pins are off. Training pins what it needs.")
