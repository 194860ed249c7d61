import pytest
import torch
from torch import nn

from amp_recipes import diagnose
from tests.toys import Apply, assert_same_state, mlp, overflowing_mlp

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def step_of(model, x=X, finish=lambda out: out.float().square().mean()):
    def step():
        with torch.autocast("cpu", dtype=torch.float16):
            return finish(model(x))

    return step


def with_nan_weight():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    return model


def test_a_healthy_step_gives_none():
    model = mlp()
    assert diagnose(model, step_of(model)) is None


@pytest.mark.parametrize(
    ("make", "x", "expected"),
    [
        (overflowing_mlp, X, ("precision", "0", "forward")),
        (lambda: mlp(Apply(lambda x: x.masked_fill(x > 9, -1e9))), X, ("precision", "1", "forward")),
        (lambda: mlp(Apply(lambda x: x / (x * x).mean().sqrt())), 1000 * X, ("precision", "1", "forward")),
        (lambda: mlp(Apply(torch.log)), X, ("math", "1", "forward")),
        (lambda: mlp(Apply(lambda x: (0 * x).sqrt())), X, ("math", "1", "backward")),
        (mlp, X.log(), ("data", "0", "forward")),
        (with_nan_weight, X, ("state", "2", "forward")),
    ],
)
def test_each_cause_is_named(make, x, expected):
    model = make()
    incident = diagnose(model, step_of(model, x))
    assert (incident.cause, incident.module, incident.phase) == expected


def test_an_overflow_behind_an_argmax_is_found():
    model = overflowing_mlp()
    with torch.inference_mode():
        incident = diagnose(model, step_of(model, finish=lambda out: out.argmax(1)))
    assert 'keep_in_fp32(model, ["0"])' in incident.message


def test_a_half_precision_model_without_autocast_is_explained():
    model = overflowing_mlp().half()
    incident = diagnose(model, lambda: model(X.half()))
    assert (incident.cause, incident.module) == ("precision", "0")
    assert {weight.dtype for weight in model.parameters()} == {torch.float16}


def test_the_model_its_gradients_and_the_generator_are_left_as_they_were():
    def make():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), *overflowing_mlp())

    untouched, model = make(), make()
    model[0].weight.grad = gradient = torch.ones(4)
    random = torch.get_rng_state()
    assert diagnose(model, step_of(model)).module == "2"
    assert_same_state(model, untouched)
    assert [type(module) for module in model] == [type(module) for module in untouched]
    assert [weight.grad is None for weight in model.parameters()] == [False] + 7 * [True]
    assert model[0].weight.grad is gradient
    assert gradient.tolist() == 4 * [1]
    assert torch.equal(torch.get_rng_state(), random)


def test_a_shape_error_passes_through():
    model = mlp()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        diagnose(model, step_of(model, X.T))


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="lambda: model"):
        diagnose(lambda: None, mlp())


def test_the_fp32_reference_runs_without_tf32_and_the_setting_comes_back():
    seen = set()
    model = mlp(Apply(lambda x: seen.add(torch.get_float32_matmul_precision()) or x.log()))
    torch.set_float32_matmul_precision("medium")
    try:
        diagnose(model, step_of(model))
        assert (seen, torch.get_float32_matmul_precision()) == ({"medium", "highest"}, "medium")
    finally:
        torch.set_float32_matmul_precision("highest")
