import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_recipes import keep_in_fp32
from tests.toys import mlp, overflowing_mlp

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def fp16():
    return torch.autocast("cpu", dtype=torch.float16)


class Parent(nn.Module):
    """Returns the dtypes in which it and its child multiply."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Child()])
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        return (x @ self.weight).dtype, self.layers[0](x)[0]


class Child(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        product = x @ self.weight
        return product.dtype, product


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize(
    ("pins", "dtypes"),
    [
        ({"": "own"}, (torch.float32, torch.float16)),
        ({"": "all"}, (torch.float32, torch.float32)),
        (["layers"], (torch.float16, torch.float32)),
        (["layers.*"], (torch.float16, torch.float32)),
    ],
)
def test_scopes(pins, dtypes, half_weights):
    if half_weights:
        assert keep_in_fp32(Parent().half(), pins)(X.half()) == dtypes
    else:
        with fp16():
            assert keep_in_fp32(Parent(), pins)(X) == dtypes


def test_pins_change_nothing_in_fp32():
    assert torch.equal(keep_in_fp32(mlp(), {"": "own", "0": "all"})(X), mlp()(X))


def test_the_users_own_fp32_region_holds_inside_an_own_pin():
    class Careful(Parent):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return self.layers[0](x)[0]

    with fp16():
        assert keep_in_fp32(Careful(), {"": "own"})(X) == torch.float32


def test_a_half_precision_model_is_served_without_autocast():
    exact = overflowing_mlp()(X)
    assert overflowing_mlp().half()(X.half()).isnan().any()
    torch.testing.assert_close(
        keep_in_fp32(overflowing_mlp().half(), ["0"])(X.half()).float(), exact, atol=5e-3, rtol=0
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_pins_and_runs_its_own_weights(duplicate):
    model = keep_in_fp32(overflowing_mlp(), ["0"])
    twin = duplicate(model)
    nn.init.zeros_(model[0].weight)
    with fp16():
        assert torch.equal(twin(X), keep_in_fp32(overflowing_mlp(), ["0"])(X))
    assert list(twin.state_dict()) == list(overflowing_mlp().state_dict())
    assert repr(twin) == repr(model)


def test_a_second_call_adds_to_the_first():
    with fp16():
        assert keep_in_fp32(keep_in_fp32(Parent(), {"": "own"}), ["layers.0"])(X) == (torch.float32, torch.float32)


def test_attention_is_pinned_with_the_projection_that_it_never_calls():
    attention = keep_in_fp32(nn.MultiheadAttention(4, 2).half(), {"": "own"})
    assert attention(*3 * [X.half()])[0].dtype == torch.float32


def test_a_pinned_module_can_fill_the_callers_dict():
    class Stage(nn.Module):
        def forward(self, features):
            features["next"] = features["first"] * 1e6

    features = {"first": X.half()}
    keep_in_fp32(Stage(), [""])(features)
    assert features["next"].isfinite().all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_child_of_an_own_pin_is_recomputed_as_it_ran(reentrant):
    class Checkpointing(nn.Module):
        def __init__(self, on):
            super().__init__()
            self.net, self.on = mlp(), on

        def forward(self, x):
            return checkpoint(self.net, x, use_reentrant=reentrant) if self.on else self.net(x)

    def gradient(on):
        model = keep_in_fp32(Checkpointing(on), {"": "own"})
        with fp16():
            loss = model(X.clone().requires_grad_()).sum()
        loss.backward()
        return model.net[0].weight.grad

    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.parametrize("pins", [["0"], {"": "own", "0": "all"}])
def test_a_pin_takes_effect_in_a_compiled_model_without_a_graph_break(pins):
    torch.compiler.reset()

    class Net(nn.Sequential):
        pass

    model = torch.compile(Net(*overflowing_mlp()), backend="aot_eager", fullgraph=True)
    with fp16():
        assert model(X).isnan().any()
        assert keep_in_fp32(model, pins)(X).isfinite().all()


def test_an_unknown_path_names_the_nearest_and_changes_nothing():
    model = Parent()
    with pytest.raises(ValueError, match=r"'layer\.0'.*nearest paths are 'layers\.0'"):
        keep_in_fp32(model, ["", "layer.0"])
    assert type(model) is Parent
