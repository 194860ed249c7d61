"""torchao's float8 training, which a CPU emulates. The outliers are simulated."""

import copy
import pickle

import pytest
import torch
from torch import nn

from amp_recipes import Guard, attach, cure, diagnose, load_pins, remove_pins, save_pins
from amp_recipes.numerics import finite
from amp_recipes.precision.pins.modes import pins_of
from tests.hosts.driver import assert_same_training
from tests.hosts.hugging_face import assert_equal, llama, make_trainer, texts, weights
from tests.hosts.lightning_driver import Lightning
from tests.hosts.plain_driver import PlainLoop
from tests.quantized import in_float8
from tests.toys import Apply

pytestmark = pytest.mark.cpu_only("torchao has no kernels for the simulated device")
BF16 = torch.bfloat16


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64, bias=False), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))


def batches(count=3, *, outlier=None):
    inputs = torch.randn(count, 64, 32, generator=torch.Generator().manual_seed(1))
    targets = inputs.roll(1, 2)
    if outlier:
        inputs[:, 0, 0] = outlier
    return [list(pair) for pair in zip(inputs, targets, strict=True)]


def error_of(model, x, true):
    with torch.no_grad():
        return float((model(x) - true).norm() / true.norm())


@pytest.mark.parametrize(
    ("host", "precision", "recipe", "outlier"),
    [
        (PlainLoop, "bf16-mixed", "tensorwise", None),
        (PlainLoop, "32-true", "tensorwise", 1e3),
        (Lightning, "bf16-mixed", "rowwise", 1e6),
    ],
)
def test_a_healthy_run_equals_the_unguarded_one(host, precision, recipe, outlier):
    guarded, unguarded = (
        host(in_float8(net(), recipe), precision=precision, options=options).train(batches(10, outlier=outlier))
        for options in ({}, None)
    )
    assert_same_training(guarded, unguarded)
    assert guarded.incidents == []


@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=pytest.mark.slow)])
def test_a_healthy_language_model_trains_as_without_the_guard(recipe, tmp_path, fp16_as_on_cuda):
    def trainer():
        return make_trainer(in_float8(llama(), recipe), texts(), tmp_path, fp16=False, bf16=True)

    (unguarded := trainer()).train()
    with attach(guarded := trainer()) as guard:
        guarded.train()
    assert guard.incidents == []
    assert_equal(weights(guarded.model), weights(unguarded.model))


@pytest.mark.parametrize(("host", "precision"), [(PlainLoop, "bf16-true"), (Lightning, "bf16-mixed")])
def test_only_the_spoilt_layer_leaves_float8_and_a_resumed_run_knows_it(host, precision, tmp_path):
    data = batches(4, outlier=1e6)
    run = host(in_float8(net()), precision=precision).train(data)
    assert (run.incidents, run.pins) == ([(0, "rounding", "0", "pinned")], {"0": "no_float8"})
    assert 'from_recipe_name("rowwise")' in run.guard.incidents[0].message
    assert run.guard.status.fp32_share == 0

    host(in_float8(net()), precision=precision).train(data[:2], save_to=tmp_path / "run")
    resumed = host(in_float8(net()), precision=precision).train(data[2:], resume_from=tmp_path / "run")
    assert_same_training(resumed, run)


def test_a_layer_that_overflows_half_precision_too_goes_to_fp32():
    run = PlainLoop(in_float8(net()), precision="16-mixed").train(batches(outlier=1e6))
    assert run.pins == {"0": "all"}
    assert run.guard.status.skipped_batches == 0


def test_a_layer_that_has_left_float8_goes_on_to_fp32_when_it_overflows():
    small = [[x / 100, y] for x, y in batches(2, outlier=1e6)]
    run = PlainLoop(in_float8(net()), precision="16-mixed").train(small + batches(1, outlier=1e6))
    assert [dict(incident.pins) for incident in run.guard.incidents] == [{"0": "no_float8"}, {"0": "all"}]


def test_the_pin_lasts_and_travels(tmp_path):
    x = batches(outlier=1e6)[0][0]
    true = net()(x).detach()
    model = in_float8(net())
    with torch.no_grad():
        cure(model, x)
    save_pins(model, tmp_path)
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), load_pins(in_float8(net()), tmp_path)):
        assert pins_of(same.bfloat16()) == {"0": "no_float8"}
        assert same[0].weight.dtype == BF16
        assert error_of(same, x.bfloat16(), true) < 0.06
    assert error_of(remove_pins(model), x, true) > 0.5


def test_rowwise_scaling_is_not_advised_where_it_fails_too():
    model = net()
    model[0].weight.data[:, 0] = 0
    x = batches()[0][0]
    x[:, 0] = 1e6
    in_float8(model, "rowwise")
    found = diagnose(model, lambda: model(x).square().mean())
    assert found.module == "0"
    assert "module_filter_fn" in found.message and "from_recipe_name" not in found.message


def test_a_spoilt_layer_that_changes_nothing_stays_in_float8():
    def loss(model, batch):
        return model(batch[0])[0].square().mean()  # only the row with the outlier counts

    run = PlainLoop(in_float8(nn.Sequential(net()[0], nn.Tanh(), Apply(lambda x: x + 1))), loss, "bf16-mixed")
    assert run.train(batches(outlier=1e6)).incidents == []


def test_a_compiled_model_is_audited_too():
    model = in_float8(net())
    compiled = torch.compile(model, backend="eager")
    x = batches(outlier=1e6)[0][0]
    with Guard(compiled, dtype=torch.float32) as guard, torch.no_grad():
        output = guard.evaluate(compiled, x)
    assert guard.fp32_modules == {"0": "no_float8"}
    assert error_of(lambda _: output, x, net()(x).detach()) < 0.06


def test_a_nan_is_followed_through_float8_to_where_it_arose():
    data = batches()
    data[1][0][3, 1] = torch.inf
    run = PlainLoop(in_float8(net()), precision="bf16-mixed").train(data)
    assert run.incidents == [(1, "data", "0", "skipped")]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_nan_in_a_float8_field_is_bad_data(dtype):
    def loss(model, batch):
        return model(batch[0].float()).square().mean()

    data = batches(4)
    data[1][0][3, 1] = data[2][0][5, 1] = torch.nan
    run = Lightning(net(), loss, "bf16-mixed").train([[x.to(dtype), y] for x, y in data])
    assert [(step, cause, action) for step, cause, _, action in run.incidents] == [
        (step, "data", "skipped") for step in (1, 2)
    ]
    assert "sample 3" in run.guard.incidents[0].message


def test_a_model_that_is_one_float8_layer_is_cured():
    layer = in_float8(net()[0])
    x = batches(outlier=1e6)[0][0]
    with Guard(layer, dtype=torch.float32) as guard, torch.no_grad():
        torch.testing.assert_close(guard.evaluate(layer, x), net()[0](x))


def test_torchaos_float8_tensor_is_checked():
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    def cast(*values):
        return hp_tensor_to_float8_dynamic(torch.tensor(values), torch.float8_e4m3fn, None)

    assert finite.is_finite(cast(1.0, 1e9))
    assert not finite.is_finite(cast(1.0, torch.inf))
