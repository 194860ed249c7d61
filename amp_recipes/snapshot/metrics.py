"""Take a batch out of torchmetrics' metrics, by private names that `test_honest_metrics.py` covers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp_recipes.numerics import finite
from amp_recipes.numerics.nested import map_tensors
from amp_recipes.snapshot.saved_objects import SavedObjects
from amp_recipes.torch_hooks import private_tensors


@contextmanager
def leaving_metrics_alone(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what the block adds to the metrics among ``modules``, unless it shows as a non-finite total.

    A metric that is left with no batch at all computes to NaN, until its next update.
    """
    metrics: list[Any] = [module for module in modules if private_tensors.metric_state_names(module)]
    before = [(metric, metric.update_count, _keep(metric)) for metric in metrics]
    yield
    # All are judged first, since the metrics of a collection may share their states.
    with ExitStack() as undo:
        for metric, updates, saved in before:
            states = metric.metric_state.values()
            if metric.update_count == updates or not all(finite.is_finite(s) for s in states if isinstance(s, Tensor)):
                continue
            if not updates and not _is_distributed():
                undo.callback(setattr, metric, "_computed", _unknown_value(metric))
            elif not updates and any(isinstance(state, list) for state in states):
                continue  # computing is a collective here, and raises if every rank's list is empty
            undo.callback(saved.restore)


def _keep(metric: Any) -> SavedObjects:
    saved = SavedObjects()
    saved.keep_entries(vars(metric))
    for state in metric.metric_state.values():
        if isinstance(state, list):
            saved.keep_length(state)
        else:
            saved.keep(state)
    saved.seal()
    return saved


def _unknown_value(metric: Any) -> Any:
    """Return NaN, in the form of the metric's value."""
    with suppress(Exception):  # one batch may be too little for it
        return map_tensors(metric.compute(), lambda value: torch.full(value.shape, math.nan, device=value.device))
    return torch.tensor(math.nan, device=metric.device)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
