"""Modules whose attributes stay the same cost a healthy step next to nothing, and are restored all the same."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn

from amp_recipes import Guard
from tests.toys import DEVICE


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = {"default": {"scale": 1.0}}
        self.active = ["default"]
        self.calls = 0

    def forward(self, x):
        return x


def state_of(adapter):
    return repr((adapter.settings, adapter.active, adapter.calls, list(adapter.buffers()), hasattr(adapter, "new")))


CHANGES = {
    "a number": lambda adapter: setattr(adapter, "calls", adapter.calls + 1),
    "a new attribute": lambda adapter: setattr(adapter, "new", torch.ones(1)),
    "a new buffer": lambda adapter: adapter.register_buffer("seen", torch.ones(1)),
    "a list": lambda adapter: adapter.active.append("other"),
    "an inner dict": lambda adapter: adapter.settings["default"].update(scale=2.0),
    "a key": lambda adapter: adapter.settings.update(other=adapter.settings.pop("default")),
}


def guarded(adapters=1):
    model = nn.Sequential(nn.Linear(2, 1), *(Adapter() for _ in range(adapters))).to(DEVICE)
    guard = Guard(model, dtype=torch.bfloat16, audit_every=0)

    def step(value=1.0, inside=lambda: None):
        guard.run(lambda x: (inside(), model(x).sum().backward()), torch.full((2,), value, device=DEVICE))

    for _ in range(10):
        step()
    return model, guard, step


@pytest.mark.parametrize("change", CHANGES)
def test_a_first_change_in_a_step_that_is_skipped_is_undone(change):
    model, guard, step = guarded()
    before = state_of(model[1])
    with guard:
        step(torch.nan, lambda: CHANGES[change](model[1]))
    assert (guard.skipped, state_of(model[1])) == (True, before)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_outlasts_a_later_restore(change):
    model, guard, step = guarded()
    CHANGES[change](model[1])
    changed = state_of(model[1])
    with guard:
        step(torch.nan)
    assert (guard.skipped, state_of(model[1])) == (True, changed)


def test_a_tensor_that_a_module_lets_go_of_is_freed():
    model, guard, step = guarded()
    with guard:
        model[1].cache = torch.ones(1)
        for _ in range(40):
            step()
        held = weakref.ref(model[1].cache)
        model[1].cache = None
        gc.collect()
        assert held() is None


def python_calls(adapters):
    _, guard, step = guarded(adapters)
    calls = []
    with guard:
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
        try:
            step()
        finally:
            sys.setprofile(None)
    return sum("amp_recipes" in file for file in calls)


def test_further_settled_modules_add_no_python_call_to_a_healthy_step():
    assert python_calls(100) == python_calls(10) > 0


def library_module():
    """It is written here, but counts as a library's."""
    return type("Layer", (nn.Module,), {"__module__": "torch.utils", "forward": lambda self, x: x})()


def beside_a_library_module(each_step=lambda layer: None):
    layer = library_module()
    layer.calls, layer.cache = 0, None
    model = nn.Sequential(nn.Linear(2, 1), layer).to(DEVICE)
    guard = Guard(model, dtype=torch.bfloat16, audit_every=0)

    def step(value=1.0, inside=each_step):
        guard.run(lambda x: (inside(model[1]), model(x).sum().backward()), torch.full((2,), value, device=DEVICE))

    for _ in range(12):
        step()
    return layer, guard, step


def test_a_librarys_module_that_changes_in_every_step_is_restored_after_each_failure():
    layer, guard, step = beside_a_library_module(lambda layer: setattr(layer, "calls", layer.calls + 1))
    with guard:
        for value in (torch.nan, *[1.0] * 6, torch.nan):
            step(value)
    assert layer.calls == 12 + 6


def test_a_librarys_module_keeps_what_was_set_between_steps_but_not_a_failed_steps_nan():
    layer, guard, step = beside_a_library_module()
    with guard:
        step(torch.nan, lambda layer: setattr(layer, "cache", torch.tensor(torch.nan)))
        assert layer.cache is None
    layer, guard, step = beside_a_library_module()
    with guard:
        layer.eval().calls = 7
        step(torch.nan)
        assert (guard.skipped, layer.training, layer.calls) == (True, False, 7)


def test_a_mask_that_was_set_between_steps_is_not_taken_for_a_failed_steps_doing():
    layer, guard, step = beside_a_library_module()
    with guard:
        layer.cache = mask = torch.tensor([0, -torch.inf])
        step(torch.nan)
    assert layer.cache is mask
