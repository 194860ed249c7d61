"""Code that is right without a guard gives the same with one."""

import copy
import functools
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from amp_recipes import diagnose
from tests.loop.loops import BF16, FP16, batches, guarded, mlp, overflowing_mlp, passes, sgd, train
from tests.toys import DEVICE, Apply, assert_same_state


@pytest.mark.parametrize("before_the_pin", [True, False])
def test_a_pinned_layer_loses_its_parametrization_and_keeps_its_pin(before_the_pin):
    model, data = overflowing_mlp(), batches(2)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if before_the_pin:
        list(map(parametrizations.weight_norm, layers))
    with guarded(model) as guard, torch.no_grad():
        with torch.enable_grad():
            train(guard, model, data)
        assert guard.fp32_modules
        if not before_the_pin:
            list(map(parametrizations.weight_norm, layers))
        with guard.autocast():
            expected = model(data[0][0])
        for layer in layers:
            parametrize.remove_parametrizations(layer, "weight")
        with guard.autocast():
            assert torch.equal(model(data[0][0]), expected)


def test_a_parametrized_layer_has_its_own_class_again_after_a_diagnosis():
    model, (x, _) = overflowing_mlp(), batches(1)[0]
    layers = [parametrizations.weight_norm(module) for module in list(model.modules()) if isinstance(module, nn.Linear)]
    classes = list(map(type, layers))
    assert diagnose(model, torch.autocast(DEVICE.type, FP16)(lambda: model(x).square().mean())).cause == "precision"
    assert list(map(type, layers)) == classes


@pytest.mark.cpu_only("the simulated device resizes the result of mse_loss")
@pytest.mark.parametrize("factor", [1.0, 1e4], ids=["audited", "traced"])
def test_an_out_argument_is_not_resized(factor):
    def product(x):
        out = torch.empty(len(table), len(table), dtype=table.dtype, device=DEVICE)
        return x + torch.mm(table * factor, table.T, out=out).float().mean()

    table = torch.randn(1024, 16, device=DEVICE).half()
    model = mlp(Apply(product))
    with warnings.catch_warnings(record=True) as caught, guarded(model) as guard:
        warnings.simplefilter("always")
        train(guard, model, batches(1))
    assert bool(guard.incidents) == (factor > 1)
    assert [warning for warning in caught if "resized" in str(warning.message)] == []


def test_an_op_that_writes_to_its_input_through_out_is_not_blamed_for_bad_data():
    model = nn.Sequential(Apply(lambda x: torch.tanh(x, out=x)), mlp())
    with guarded(model) as guard:
        train(guard, model, batches(2, nan_in=[1]))
    assert [(incident.cause, incident.action) for incident in guard.incidents] == [("data", "skipped")]


@pytest.mark.parametrize("way", ["unscale", "scaler", "bare", "closure"])
def test_clipping_by_value_after_a_skipped_batch_brings_neither_decay_nor_momentum(way):
    def run(data):
        model = mlp()
        optimizer = sgd(model)
        with guarded(model, FP16 if way == "unscale" else BF16) as guard:
            step = guard.protect(passes(guard, model))
            for batch in data:
                optimizer.zero_grad()
                if way == "closure":
                    optimizer.step(functools.partial(step, *batch))
                    continue
                step(*batch)
                if way == "unscale":
                    guard.scaler.unscale_(optimizer)
                for weight in model.parameters():
                    nn.utils.clip_grad_value_(weight, 0.01)
                optimizer.step() if way == "bare" else guard.scaler.step(optimizer)
                guard.scaler.update()
        return model

    assert_same_state(run(batches(4, nan_in=[0, 2])), run(batches(4, without=[0, 2])))


@pytest.mark.parametrize("bad", [0, 1])
def test_a_skipped_micro_batch_leaves_an_unused_weight_undecayed(bad):
    model = mlp()
    model.unused = nn.Parameter(torch.ones(2, device=DEVICE))
    optimizer = sgd(model)
    with guarded(model) as guard:
        for batch in batches(2, nan_in=[bad]):
            guard.run(passes(guard, model), *batch)
        guard.scaler.unscale_(optimizer)
        guard.scaler.step(optimizer)
        assert guard.updated
    assert model.unused.tolist() == [1, 1]


@torch.library.custom_op("amp_recipes_tests::square_matrix", mutates_args=())
def square_matrix(x: torch.Tensor) -> torch.Tensor:
    return (x @ x).float()


OTHER_PATHS = {
    "bilinear": lambda x: F.bilinear(x, x, x.new_ones(16, 16, 16) / 99),
    "affine_grid": lambda x: x + F.affine_grid(x[:1, :6].reshape(1, 2, 3), [1, 1, 4, 4], False)[..., 0].flatten(),
    "prod": lambda x: x + (1 + x / 7).prod(1, keepdim=True),
    "custom op": lambda x: x + square_matrix(x.detach()[:4, :4]).flatten(),
    "cdist": lambda x: x + torch.cdist(x.repeat(9, 1), x + 1).mean(),
}


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("name", OTHER_PATHS)
def test_an_op_that_a_dispatch_mode_would_change_gives_the_unguarded_bits(name, dtype):
    def without_guard(*_):  # and with torch's own autocast rules
        scaler = torch.amp.GradScaler(DEVICE.type, 1024.0, enabled=dtype == FP16)
        return nullcontext(SimpleNamespace(scaler=scaler, protect=lambda function: function))

    def run(make_guard):
        def step(x, y):
            with torch.autocast(DEVICE.type, dtype):
                loss = F.mse_loss(model(x), y)
            guard.scaler.scale(loss).backward()

        model = mlp(Apply(lambda x: OTHER_PATHS[name](x.float() / 3)))
        with make_guard(model, dtype) as guard:
            train(guard, model, batches(1), function=step)
        return {name: weight.grad for name, weight in model.named_parameters()}

    torch.testing.assert_close(run(guarded), run(without_guard), rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["data", "overflow"])
def test_the_calls_for_a_bad_batch_grow_no_faster_than_the_number_of_tensors(fault):
    factor = 1e6 if fault == "overflow" else 1.0

    class Gains(nn.ParameterList):
        def forward(self, x):
            return x * factor * torch.stack(list(self)).mean(0) / factor

        __call__ = nn.Module.__call__

    def calls_with(count):
        model = mlp(Gains(torch.ones(16) for _ in range(count))).half()
        data, calls = batches(2, nan_in=[1] if fault == "data" else [], dtype=FP16), []
        previous = sys.getprofile()
        with guarded(model, audit_every=0) as guard:
            sys.setprofile(lambda *_: calls.append(None))
            try:
                train(guard, model, data)
            finally:
                sys.setprofile(previous)
        assert guard.incidents
        return len(calls)

    assert calls_with(300) < 6 * calls_with(50)


def bare_decorator(function):
    return lambda *args: function(*args)


@pytest.mark.parametrize("decorate", [torch.enable_grad(), bare_decorator, functools.partial])
def test_each_function_under_one_decorator_is_searched_for_further_weights(decorate):
    model, outside = mlp(), nn.Parameter(torch.ones((), device=DEVICE))
    with guarded(model) as guard:

        def first(x):
            guard.scaler.scale(model(x).mean()).backward()

        def second(x):
            guard.scaler.scale(model(x).mean() * outside).backward()

        guard.run(decorate(first), batches(1)[0][0])
        with pytest.warns(UserWarning, match="weights outside"):
            guard.run(decorate(second), batches(1)[0][0])


def test_a_copy_of_a_watched_average_has_plain_parameters():
    net = mlp().bfloat16()
    model = nn.ModuleList([net, copy.deepcopy(net).requires_grad_(False)])
    with guarded(model, BF16) as guard:
        train(guard, net, batches(5, dtype=BF16))
        assert {type(weight) for weight in model.parameters()} != {nn.Parameter}  # the watch is on
        assert {type(weight) for weight in copy.deepcopy(model).parameters()} == {nn.Parameter}
