"""Ctrl-C at any moment leaves the state from before or after the batch."""

import copy
import signal
import sys
import time

import pytest
import torch
from torch import nn

from amp_recipes.torch_hooks import interrupts
from tests.loop.loops import FP16, adam, batches, guarded, mlp, passes

MOMENTS = 25


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def state_of(model):
    return {name: value.float().cpu() for name, value in copy.deepcopy(model.state_dict()).items()}


def is_same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def interrupted(part, moment):
    """Send SIGINT at that Python call of ``part``. Return the number of calls, and the state before and after."""
    model = mlp(nn.BatchNorm1d(16)).half()
    optimizer = adam(model)
    good, last = batches(2, nan_in=[1] if part == "recovery" else [], dtype=FP16)
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1
        if calls == moment:
            signal.raise_signal(signal.SIGINT)

    with guarded(model) as guard:
        function = passes(guard, model)

        def failing(x, y):
            loss = function(x, y)
            if part == "recovery" and not guard.replaying:
                sys.settrace(count)
            return loss

        guard.run(function, *good)
        before = state_of(model)
        try:
            if part == "recovery":
                guard.run(failing, *last)
            else:
                sys.settrace(count)
                guard.scaler.step(optimizer)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return calls, before, state_of(model)


@pytest.mark.parametrize("part", ["recovery", "update"])
def test_the_state_is_whole(part):
    calls, before, after = interrupted(part, None)
    for moment in [1, 2, 5, 10, 20, 40, 80, *range(100, calls, calls // MOMENTS)]:
        state = interrupted(part, moment)[2]
        assert is_same(state, before) or is_same(state, after), moment


def test_one_ctrl_c_waits_for_the_end_of_the_block_and_a_second_does_not():
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        reached.append("after the first")
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        reached.append("after the second")
    assert reached == ["after the first"]


def test_a_long_block_is_interrupted_all_the_same(monkeypatch):
    monkeypatch.setattr(interrupts, "LONGEST_WAIT", 0.01)
    reached_the_end = False
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        signal.raise_signal(signal.SIGINT)
        for _ in range(6000):
            time.sleep(0.01)
        reached_the_end = True
    assert not reached_the_end
