"""A sharded checkpoint takes the guard's state from rank zero alone, so each rank adds a file for its bf16 shards."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from amp_recipes._stored import FORMAT_VERSION
from amp_recipes.numerics.sharding import units_of
from amp_recipes.run.run_state import RunState
from amp_recipes.run.state_format import checked_version

_NAME = "amp_recipes_rank_{rank}.pt"


def write_remainders(record: RunState, model: nn.Module, folder: Any) -> None:
    remainders = record.masters.state_dict(model, ())["remainders"] if units_of(model) else {}
    if remainders and Path(folder).is_dir():
        state = {"format_version": FORMAT_VERSION, "remainders": remainders}
        torch.save(state, Path(folder, _NAME.format(rank=dist.get_rank())))


def read_remainders(record: RunState, model: nn.Module, folder: Any) -> None:
    if units_of(model) and (path := Path(folder, _NAME.format(rank=dist.get_rank()))).is_file():
        state = torch.load(path, weights_only=True)
        checked_version(state, str(path), "delete that file to resume from the bf16 values")
        record.masters.load_state_dict(model, state)
