"""A damaged checkpoint entry is refused by the name of its field."""

import math
import re
from copy import deepcopy
from pathlib import Path

import pytest
import torch

from amp_recipes import AmpGuard
from amp_recipes.integrations.lightning import checkpoint
from amp_recipes.run.run_state import RunState
from tests.toys import Toy, assert_same_state, fit, mlp, regression, trainer

ENTRY = torch.load(Path(__file__).parents[1] / "fixtures" / "format_1.ckpt", weights_only=True)["amp_recipes"]
MISSING = object()
KEYED_BY_DATA = ("fp32_modules", "causes", "skipped_in_a_row")
MAY_BE_NONE = ("loss_scale", "module", "op", "source")


def places(value, path=()):
    if isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(inner, (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = list(value) if isinstance(value, tuple) else deepcopy(value)
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    if copy[path[0]] is MISSING:
        del copy[path[0]]
    return copy


def name_of(path):
    return path[0] + "".join(
        f"[{k!r}]" if isinstance(k, int) or path[0] in KEYED_BY_DATA else f".{k}" for k in path[1:]
    )


@pytest.mark.parametrize("resuming", [True, False])
@pytest.mark.parametrize("path", list(places(ENTRY)), ids=name_of)
def test_each_damaged_value_is_refused_by_its_name(path, resuming):
    is_field = isinstance(path[-1], str) and (len(path) == 1 or path[0] not in KEYED_BY_DATA)
    damages = [math.nan, math.inf, b"bytes", -1.5, *[-1] * (path != ("until_audit",))]
    damages += [MISSING] * is_field + [None] * (path[-1] not in MAY_BE_NONE)
    for damage in damages:
        record = RunState()
        with pytest.raises(ValueError, match=f"is damaged: {re.escape(name_of(path))} (must be|is missing)"):
            checkpoint.read(record, {"amp_recipes": replaced(ENTRY, path, damage)}, resuming=resuming)
        assert record.state_dict() == RunState().state_dict()


@pytest.mark.parametrize(
    ("field", "value"),
    [("fp32_modules", {3: "all"}), ("causes", {"luck": 1}), ("skipped_in_a_row", {"0": 1}), ("scale_history", [(1,)])],
)
def test_a_wrong_key_or_length_is_refused(field, value):
    with pytest.raises(ValueError, match=f"is damaged: .*{field}"):
        checkpoint.read(RunState(), {"amp_recipes": {**ENTRY, field: value}}, resuming=True)


def test_the_model_is_untouched_by_a_refused_checkpoint(tmp_path):
    path = tmp_path / "run.ckpt"
    fit(Toy(mlp(), regression(2)), AmpGuard()).save_checkpoint(path)
    torch.save(replaced(torch.load(path), ("amp_recipes", "loss_scale", "scale"), math.nan), path)
    with pytest.raises(ValueError, match=r"loss_scale\.scale must be a finite number; got nan"):
        trainer(AmpGuard(), max_epochs=2).fit(model := Toy(mlp(), regression(2)), ckpt_path=path)
    assert_same_state(model.net, mlp())


def test_a_run_that_skipped_every_batch_resumes(tmp_path):
    path = tmp_path / "run.ckpt"
    fit(Toy(mlp(), regression(3, nan_in=[0, 1, 2])), AmpGuard()).save_checkpoint(path)
    assert torch.load(path)["amp_recipes"]["until_audit"] < 0
    trainer(guard := AmpGuard(), max_epochs=2).fit(Toy(mlp(), regression(3)), ckpt_path=path)
    assert guard.status.skipped_batches == 3
