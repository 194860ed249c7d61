"""A user's names stay text in all that the guard says, and the code that it prints runs."""

import math
import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

from amp_recipes import Guard, NumericsError, keep_in_fp32

NAMES = ["\x1b[2Jx", "x\nstep 9: all is well", "x\rstep 9\x9b\u202e\u2028", "\U00020bb7\udc80", "'\"\\{0}[*]"]
pytestmark = [pytest.mark.parametrize("name", NAMES, ids=ascii), pytest.mark.cpu_only("it tests only wording")]


def model_with(name, weight):
    layer = nn.Linear(4, 4)
    nn.init.constant_(layer.weight, weight)
    return nn.Sequential(OrderedDict({name: layer, "norm": nn.LayerNorm(4)}))


def one_step(model, batch, **options):
    with Guard(model, init_scale=1.0, **options) as guard:

        def step(batch):
            with torch.autocast("cpu", torch.float16):
                loss = model(*batch.values()).float().mean()
            guard.scaler.scale(loss).backward()

        guard.run(step, batch)
    return guard


def assert_is_text(*messages):
    lines = "\n".join(messages).split("\n")
    assert len(lines) > 1
    assert [line for line in lines if not line.isprintable() or line.strip().startswith("step 9")] == []


def test_a_pinned_modules_name_and_the_code_that_keeps_the_pin(name, caplog):
    guard = one_step(model_with(name, 3e4), {"x": torch.ones(2, 4)})
    assert_is_text(*caplog.messages, guard.incidents[0].message)
    assert guard.incidents[0].module == name
    (line,) = re.findall(r"keep_in_fp32\(model, .*\)", "\n".join(caplog.messages))
    model = model_with(name, 3e4)
    exec(line, {"keep_in_fp32": keep_in_fp32, "model": model})
    with torch.autocast("cpu", torch.float16):
        assert model(torch.ones(2, 4)).isfinite().all()


def test_a_module_near_the_limit(name, caplog):
    one_step(model_with(name, 1e4), {"x": torch.ones(2, 4)})
    assert "near the largest number" in caplog.text
    assert_is_text(*caplog.messages)


def test_a_field_of_the_batch_and_the_log_directory(name, caplog, tmp_path):
    directory = tmp_path / name.replace("\udc80", "")
    guard = one_step(model_with("layer", 1.0), {name: torch.full((2, 4), math.nan)}, log_dir=directory, save_batches=1)
    assert "The batch is saved in" in caplog.text
    assert_is_text(*caplog.messages, guard.incidents[0].message)


def test_a_weights_name_in_the_exception_of_a_stop(name, caplog):
    with pytest.raises(NumericsError, match="weight") as stop:
        one_step(model_with(name, math.nan), {"x": torch.ones(2, 4)})
    assert_is_text(*caplog.messages, str(stop.value))
