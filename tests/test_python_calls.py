"""A healthy step's Python, counted exactly: the calls of this package's functions. Its time is a benchmark's matter."""

import statistics
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import amp_recipes
from amp_recipes import Guard
from tests.toys import DEVICE

PACKAGE = str(Path(amp_recipes.__file__).parent)
MOST_CALLS = 380


def norms(layers):
    return nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers)))


def lora(layers):
    """Only the first two layers have adapters."""
    peft = pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 4, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    base = transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=layers))
    return peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=r".*layer\.[01]\..*query"))


def calls_in_an_update(model):
    """Of two micro-batches. The usual update has no scan or other rare work."""
    model.to(DEVICE)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, 0.0)
    calls = Counter()

    def count(frame, event, _):
        calls[update] += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    with Guard(model, dtype=torch.bfloat16, audit_every=0) as guard:
        step = guard.protect(lambda x: (x * torch.cat([weight.flatten() for weight in weights])).sum().backward())
        for update in range(24):
            sys.setprofile(count if update > 18 else None)
            try:
                optimizer.zero_grad()
                step(torch.ones(1, device=DEVICE))
                step(torch.ones(1, device=DEVICE))
                guard.scaler.step(optimizer)
            finally:
                sys.setprofile(None)
    return statistics.median(calls.values())


@pytest.mark.simulated
@pytest.mark.parametrize(("build", "few", "many"), [(norms, 17, 40), (lora, 5, 12)])
def test_further_layers_add_no_call_to_a_healthy_micro_batch(build, few, many):
    calls = calls_in_an_update(build(few))
    assert calls == calls_in_an_update(build(many))
    assert 0 < calls / 2 <= MOST_CALLS
