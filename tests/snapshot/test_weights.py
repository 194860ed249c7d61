"""Large frozen models are looked at only now and then."""

import pytest
import torch
from torch import nn

from amp_recipes import Guard
from tests.toys import DEVICE


@pytest.fixture
def run():
    model = nn.ModuleDict({"head": nn.Linear(2, 1), "frozen": nn.ParameterList(torch.ones(2) for _ in range(70))})
    model.to(DEVICE).frozen.requires_grad_(False)
    with Guard(model, dtype=torch.bfloat16, audit_every=0) as guard:

        def step(value=1.0, moves=False):
            def forward_backward(x):
                if moves:
                    model.frozen[3].add_(1)
                model.head(x * model.frozen[5]).sum().backward()

            guard.run(forward_backward, torch.full((2,), value, device=DEVICE))

        for _ in range(34):
            step()
        yield model, step


def test_a_frozen_weight_that_steps_begin_to_write_late_is_restored(run):
    model, step = run
    for _ in range(20):
        step(moves=True)
    step(torch.nan, moves=True)
    assert model.frozen[3].tolist() == [21, 21]


def test_a_weight_that_is_unfrozen_keeps_no_gradient_of_a_skipped_batch(run):
    model, step = run
    model.frozen[5].requires_grad_(True)
    step()
    before = model.frozen[5].grad.clone()
    step(torch.nan)
    assert torch.equal(model.frozen[5].grad, before)


def test_a_first_write_is_not_repeated_for_an_overflow_of_the_loss_scale():
    model = nn.ModuleDict({"head": nn.Linear(2, 1), "frozen": nn.ParameterList(torch.ones(2) for _ in range(70))})
    model.to(DEVICE).frozen.requires_grad_(False)

    def forward_backward(x, moves):
        if moves:
            model.frozen[3].add_(1)
        with guard.autocast():
            loss = model.head(x).float().sum()
        guard.scaler.scale(loss * (1024 if moves else 1)).backward()

    with Guard(model, init_scale=128, audit_every=0) as guard:
        for index in range(21):
            model.zero_grad()
            guard.run(forward_backward, torch.ones(2, device=DEVICE), index == 20)
        assert (model.frozen[3].tolist(), guard.status.loss_scale) == ([2, 2], 64)
