"""What a Guard leaves in torch, in the model and in memory."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from amp_recipes import NumericsError, remove_pins
from amp_recipes.incident import UsageError
from amp_recipes.precision.pins.modes import pins_of
from tests.integrations.lightning import test_no_trace
from tests.loop.loops import FP16, FP32, adam, batches, guarded, mlp, no_false_alarm, overflowing_mlp, passes, train
from tests.toys import DEVICE, Apply, summary

pytestmark = no_false_alarm


def global_state():
    optimizers = vars(sys.modules[torch.optim.Optimizer.__module__])
    with torch.autocast(DEVICE.type, FP16):
        policy = torch.ones(1, device=DEVICE, dtype=FP16).exp().dtype  # fp32 by CUDA's rules alone
    hooks = {name: len(value) for name, value in optimizers.items() if name.endswith("_hooks")}
    return {**test_no_trace.global_state(), "optimizer hooks": hooks, "autocast's policy": policy}


def state_of(model):
    modules = [
        (type(m), set(vars(m)), [len(v) for k, v in vars(m).items() if "hooks" in k and v]) for m in model.modules()
    ]
    return modules, [(id(weight), weight.dtype, weight.shape) for weight in model.parameters()]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_the_search_finds_what_an_open_guard_has_changed():
    model = overflowing_mlp()
    before = global_state(), state_of(model)
    train(guard := guarded(model), model, batches())
    assert global_state() != before[0] and state_of(model) != before[1]
    guard.close()


@pytest.mark.parametrize("weights", [FP32, FP16])
@pytest.mark.parametrize("ending", [None, KeyError, KeyboardInterrupt, NumericsError])
def test_nothing_but_the_pins_stays_however_the_block_ends(ending, weights):
    def last(x, y):
        if guard.replaying and ending in (KeyError, KeyboardInterrupt):
            raise KeyboardInterrupt if ending is KeyboardInterrupt else KeyError
        passes(guard, model)(x, y)

    model, ended = overflowing_mlp().to(weights), None
    before = global_state(), state_of(model)
    try:
        with guarded(model) as guard:
            train(guard, model, batches(dtype=weights))
            train(guard, model, batches(1, dtype=weights, nan_in=[0]), function=last)
            if ending is NumericsError:  # found as the block ends
                train(guard, model, batches(1, dtype=weights), torch.optim.SGD(model.parameters(), torch.inf))
            elif ending:
                raise ending
    except (KeyError, KeyboardInterrupt, NumericsError) as error:
        ended = type(error)
    guard.close()
    assert (ended, guard.fp32_modules, guard.replaying) == (ending, {"0": "all"}, False)
    assert pins_of(model) == {"0": "all"}
    assert (global_state(), state_of(remove_pins(model))) == before
    assert {weight.grad.dtype for weight in model.parameters() if weight.grad is not None} <= {weights}


def test_nothing_stays_after_a_refusal():
    model = overflowing_mlp().half()
    before = global_state(), state_of(model)
    with pytest.raises(ValueError, match="no_such"):
        guarded(model, fp32_modules=["0", "no_such"])
    assert (global_state(), state_of(model)) == before


def test_two_guards_can_be_closed_in_the_order_in_which_they_were_made():
    before, models = global_state(), [overflowing_mlp(), overflowing_mlp()]
    guards = list(map(guarded, models))
    for guard, model in zip(guards, models, strict=True):
        train(guard, model, batches(1))
    guards[0].close()
    train(guards[1], models[1], batches(nan_in=[0]))
    guards[1].close()
    assert (global_state(), len(guards[1].incidents)) == (before, 2)


@pytest.mark.parametrize("weights", [FP32, FP16])
def test_a_second_guard_takes_the_model_over_from_the_first(weights):
    model = overflowing_mlp().to(weights)
    before = global_state(), state_of(model)
    train(first := guarded(model), model, batches(dtype=weights))
    with guarded(model) as second:
        train(second, model, batches(dtype=weights))
        with pytest.raises(UsageError, match="by a newer Guard"):
            train(first, model, batches(dtype=weights))
    assert (second.incidents, second.fp32_modules) == ([], {"0": "all"})
    assert (global_state(), state_of(remove_pins(model))) == before


def test_a_guard_that_is_never_closed_writes_its_log_and_goes_with_its_model(tmp_path):
    before, model = global_state(), overflowing_mlp()
    train(guarded(model, log_dir=tmp_path), model, batches())
    assert len((tmp_path / "incidents.jsonl").read_text().splitlines()) == 1
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert (alive(), global_state()) == (None, before)
    assert not any(before["optimizer hooks"].values())


@pytest.mark.parametrize("weights", [FP32, FP16])
def test_a_model_keeps_the_pins_of_a_guard_that_is_dropped_unclosed_and_can_take_another(weights):
    model = overflowing_mlp().to(weights)
    train(guarded(model), model, batches(dtype=weights))
    gc.collect()
    with guarded(model) as second:
        train(second, model, batches(dtype=weights, nan_in=[1]))
    assert summary(second) == [(1, "data", "0", "skipped")]


@pytest.mark.parametrize("weights", [FP32, FP16])
@pytest.mark.parametrize("fault", [None, "pinned", "skipped", "raises", "scale"])
def test_no_tensor_of_a_batch_outlives_it_without_pythons_collector(no_collector, fault, weights):
    def seen(tensor):
        tensors.append(weakref.ref(tensor))
        return tensor

    def forward_backward(x, y):
        with guard.autocast():
            loss = seen(F.mse_loss(model(x), y))
        torch.distributions.Normal(loss, 1.0, validate_args=fault == "raises")
        seen(guard.scaler.scale(loss)).backward()
        return loss

    def data():
        for index in range(3):
            x, y = batches(3, nan_in=[0, 2] * (fault in ("skipped", "raises")), dtype=weights)[index]
            yield seen(x.clone().mul_(1e4 if fault == "pinned" else 1)), seen(y.clone())

    tensors, model = [], mlp(Apply(lambda x: seen(x * 10)), nn.LayerNorm(16)).to(weights)
    guard = guarded(model, scale=2.0**30 if fault == "scale" else 1024.0)
    train(guard, model, data(), function=forward_backward)
    assert bool(guard.incidents or guard.status.skipped_batches) == bool(fault)
    assert [tensor() for tensor in tensors if tensor() is not None] == []
    seen(guard.evaluate(model, next(data())[0]))
    assert [tensor() for tensor in tensors if tensor() is not None] == []


def test_an_optimizer_that_the_loop_has_replaced_is_not_kept_alive():
    guard = guarded(model := mlp())
    train(guard, model, batches(), optimizer := adam(model))
    state = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    train(guard, model, batches(), optimizer := adam(model))
    gc.collect()
    assert state() is None
