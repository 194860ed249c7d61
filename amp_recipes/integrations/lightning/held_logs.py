"""Hold back what a step logs until it is known which attempt counts."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from amp_recipes.distributed.ranks import Ranks
from amp_recipes.integrations.lightning.private import LogCall, divert_logs
from amp_recipes.numerics import finite


class HeldLogs:
    """Stands between ``self.log`` and Lightning's results. Its collectives thereby leave the step, too."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._calls: list[LogCall] = []
        self._awaited: list[LogCall] = []  # the synchronised calls of the step's run that made the most of them
        self._names: set[str] = set()
        self._end_diversion: Callable[[], object] | None = None
        self._receive = torch.compiler.disable(self._hold)  # one object for the run, or compiled steps would recompile

    def hold(self) -> None:
        """Begin an attempt, and forget what the one before logged."""
        self.drop()
        self._end_diversion = divert_logs(self._trainer, self._receive)

    def values(self) -> dict[str, Tensor]:
        """Return the logged tensors, by the names that messages use."""
        found: dict[str, Tensor] = {}
        for call in self._calls:
            if isinstance(call.value, Tensor):
                name = f"the logged {call.name!r}"
                found[f"{name} (call {len(found) + 1})" if name in found else name] = call.value
        return found

    def not_from_steps(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the Trainer's ``metrics`` that no step has computed. A step may log NaN by design."""
        plain = {name: re.sub(r"(_step|_epoch)?(/dataloader_idx_\d+)?$", "", name) for name in metrics}
        return {name: value for name, value in metrics.items() if self._names.isdisjoint((name, plain[name]))}

    def drop(self) -> list[LogCall]:
        if self._end_diversion is not None:
            self._end_diversion()
            self._end_diversion = None
        calls = self._calls
        self._calls = []
        self._awaited = max(self._awaited, [call for call in calls if call.synchronised], key=len)
        return calls

    def begin_step(self) -> None:
        self.drop()
        self._awaited = []

    def send(self) -> None:
        for call in self.drop():
            call.send()

    def send_void(self) -> None:
        """The step has scored non-finite outputs. What looks finite is shown as NaN, and left out of the epoch."""
        for call in self.drop():
            if isinstance(call.value, Tensor) and not finite.is_finite(call.value):
                call.send()
            else:
                call.send_as_unknown()

    def send_after_failure(self, ranks: Ranks, skipping: set[int]) -> None:
        """Keep non-finite values, and all those of the ranks in ``skipping``, out of the epoch's values."""
        calls = self.drop()
        if ranks.rank not in skipping:
            ranks.gather({c.name: float(c.value) for c in calls if isinstance(c.value, Tensor)} if skipping else {})
            for call in calls:
                _send_if_finite(call)
            return
        others = ranks.gather(dict[str, float]())
        for call in calls:
            if call.synchronised:  # the other ranks wait for this one, which therefore agrees with them
                call.send_stand_in([values[call.name] for values in others if call.name in values])

    def send_after_lone_skip(self) -> None:
        """The other ranks know nothing of this one's skip, and wait for it in each synchronised call."""
        self.drop()
        for call in self._awaited:
            call.send_without_weight()

    def screen_batch_end(self) -> None:
        """Until the next step: ``on_train_batch_end`` gets a non-finite loss, and may log it."""
        self.drop()
        self._end_diversion = divert_logs(self._trainer, self._screen)

    def _hold(self, hook: str, name: str, value: Tensor | Metric, **options: Any) -> None:
        if isinstance(value, Tensor) and not options.get("enable_graph"):
            value = value.detach()
        if isinstance(value, Tensor):  # a Metric is computed later
            self._names.add(name)
        self._calls.append(LogCall(self._trainer, hook, name, value, options))

    def _screen(self, hook: str, name: str, value: Tensor | Metric, **options: Any) -> None:
        call = LogCall(self._trainer, hook, name, value, options)
        _send_if_finite(call) if hook == "on_train_batch_end" else call.send()


def _send_if_finite(call: LogCall) -> None:
    if isinstance(call.value, Tensor) and not finite.is_finite(call.value):
        call.send_without_weight()
    else:
        call.send()
