"""Running out of memory, which is simulated here, in an audit or a replay is never a verdict."""

import logging

import pytest
import torch
from torch import nn

from amp_recipes import AmpGuard
from tests.toys import Apply, Toy, assert_same_state, fit, is_traced, mlp, regression, short_of_memory, summary


def short_in_backward(when):
    def layer(x):
        if when():  # asked now: backward may have a thread of its own
            x.register_hook(lambda _: short_of_memory(lambda: True).function(x))
        return x

    return Apply(layer)


@pytest.mark.parametrize("layer", [short_of_memory, short_in_backward])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_audit_gives_way_and_the_run_equals_the_unguarded_one(layer, accumulate, caplog):
    guarded, unguarded = (Toy(mlp(nn.BatchNorm1d(16), nn.Dropout(), layer(is_traced)), regression()) for _ in range(2))
    with caplog.at_level(logging.WARNING, "amp_recipes"):
        fit(guarded, guard := AmpGuard(audit_every=3), accumulate_grad_batches=accumulate)
    fit(unguarded, accumulate_grad_batches=accumulate)
    assert_same_state(guarded, unguarded)
    assert (guard.incidents, caplog.text.count("memory was short for the audit")) == ([], 2)


def test_a_step_that_does_not_fit_untraced_either_raises_as_without_the_guard():
    with pytest.raises(torch.OutOfMemoryError, match="simulated"):
        fit(Toy(mlp(short_of_memory(lambda: True)), regression()), guard := AmpGuard())
    assert guard.incidents == []


def test_a_diagnosis_without_memory_says_so_and_pins_nothing():
    batches, guard = regression(nan_in=[2]), AmpGuard()
    batches[4][0] *= 1e5
    fit(Toy(mlp(nn.LayerNorm(16), short_of_memory(lambda: guard.replaying)), batches), guard)
    assert summary(guard) == [(2, "data", None, "skipped"), (4, "unknown", None, "skipped")]
    assert all("Memory was short" in incident.message for incident in guard.incidents)
    assert guard.fp32_modules == {}


def test_a_model_that_does_not_fit_in_fp32_is_not_called_faulty_in_fp32():
    def fits_in_half_only(x):
        return short_of_memory(lambda: not torch.is_autocast_enabled(x.device.type))(x)

    batches = regression(nan_in=[1])
    batches[3][0].zero_()
    net = nn.Sequential(Apply(lambda x: x.float().abs().log()), *mlp(Apply(fits_in_half_only)))
    fit(Toy(net, batches), guard := AmpGuard())
    assert [(incident.step, incident.cause) for incident in guard.incidents] == [(1, "data"), (3, "unknown")]
    assert guard.fp32_modules == {}


def test_a_hidden_overflow_that_cannot_be_judged_is_not_pinned(caplog):
    def hides(x):
        short_of_memory(lambda: x.dtype == torch.float32)(x)
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True))

    with caplog.at_level(logging.WARNING, "amp_recipes"):
        fit(Toy(mlp(Apply(hides)), [[1000 * x, y] for x, y in regression()]), guard := AmpGuard())
    assert (guard.incidents, guard.fp32_modules) == ([], {})
    assert "memory was short for the audit" in caplog.text
