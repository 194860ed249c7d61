"""What a launched program is told, on standard error, and what is kept in the launcher's folder."""

import logging
import os
import re
import sys
from collections import Counter
from contextlib import ExitStack

import torch.distributed as dist
from torch import nn
from typing_extensions import override

from amp_recipes.incident import Incident, Status
from amp_recipes.precision.pins.modes import pins_of
from amp_recipes.precision.pins.saving import save_pins
from amp_recipes.reporting.console import log
from amp_recipes.reporting.history import History
from amp_recipes.reporting.incident_log import FILE_NAME, IncidentLog
from amp_recipes.reporting.messages.phrases import as_text, counted
from amp_recipes.reporting.reporter import Reporter
from amp_recipes.reporting.summary import way_to_report


class ProcessReporter(Reporter):
    """One for all models. Every rank reports for itself, since each cures its own calls."""

    def __init__(self, stack: ExitStack, *, folder: str, only_incidents: bool, launch: str, save_batches: int) -> None:
        super().__init__(folder, rank=0, save_batches=save_batches, only_incidents=only_incidents)
        self.history.launch = launch
        self.folder = folder
        self.incidents: list[Incident] = []
        self._said: set[str] = set()
        self._names: Counter[str] = Counter()
        handler = _StandardError()
        handler.setFormatter(logging.Formatter("amp-recipes: %(message)s"))
        stack.callback(log.removeHandler, handler)
        stack.callback(setattr, log, "propagate", log.propagate)
        stack.callback(self.sum_up)
        log.addHandler(handler)
        log.propagate = False  # the program's own handlers may write to its standard output

    @override
    def incident(self, incident: Incident, status: Status) -> None:
        self.incidents.append(incident)
        log.disabled = False  # a program's dictConfig silences the loggers that it does not name
        super().incident(incident, status)

    @override
    def notice(self, text: str) -> None:
        log.disabled = False
        super().notice(text)

    @override
    def save_history(self) -> None:
        self.history.rank = rank() or self.history.rank  # the program makes its ranks, and may end them
        super().save_history()

    @override
    def close(self) -> None:
        """Each model's session calls this as it ends, and the others go on."""

    def keep(self, incidents: list[Incident], history: History | None) -> None:
        """Log the incidents that a Trainer's guard has shown already, and that guard's history."""
        if rank() != 0 or (self._only_incidents and not incidents):
            return
        self.incidents += incidents
        with self.surviving(FILE_NAME):
            for incident in incidents:
                IncidentLog(self.folder).append(incident)
            if history is not None and (incidents or history.last_step is not None):
                history.launch = self.history.launch
                history.save(self.folder)

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.notice(as_text(text))

    def place_for_pins(self, name: str) -> str:
        """Return a folder that no other model of this run has."""
        name = re.sub(r"\W+", "_", name)
        self._names[name] += 1
        parts = [name, str(self._names[name]) if self._names[name] > 1 else "", f"rank{rank()}" if rank() else ""]
        return os.path.join(self.folder, "-".join(filter(None, parts)))

    def save_pins(self, model: nn.Module, name: str, place: str) -> None:
        with self.surviving(place):
            if pins_of(model):
                save_pins(model, place)
                self.say_once(f"To apply the pins without the launcher: amp_recipes.load_pins({name}, {place!r})")

    def sum_up(self) -> None:
        self.end_history()
        if self.incidents:
            actions = Counter(incident.action.replace("_", " ") for incident in self.incidents)
            counts = ", ".join(f"{count} {action}" for action, count in actions.items())
            log_file = os.path.join(self.folder, FILE_NAME)
            self.notice(as_text(f"{counted(len(self.incidents), 'incident')} ({counts}), kept in {log_file}"))
            self.notice(way_to_report(self.folder))


class _StandardError(logging.Handler):
    """Follows ``sys.stderr``, which a notebook or a progress bar may replace."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
